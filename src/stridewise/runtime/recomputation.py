"""Makes a checkpoint's recomputation run on the side that its forward pass ran on.

Below autograd the side does not matter. Above it, we save other tensors than stock, keep other
layouts and draw another dropout mask. So such a call notes that it was ours, and its recomputation
follows that note, whatever has been switched on or off since.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.runtime import settings, torch_api
from stridewise.runtime.settings import Snapshot
from stridewise.runtime.torch_api import CheckpointFrame

Notes = dict[Hashable, Snapshot]

_MAX_NOTES = 1 << 15  # far more calls than wait for their backward passes at one time

# The notes of calls that no frame of `torch.utils.checkpoint` accounts for.
_unframed: Notes = {}
_lock = threading.Lock()


def follow(
    op: str,
    arguments: Sequence[Any],
    now: Snapshot | None,
    ours: Callable[[], Any],
    random: bool = False,
) -> Any:
    """The result of `ours`, or NotImplemented if the call is stock's.

    Args:
        op: the call's name.
        arguments: the call's own, which start with a tensor.
        now: the settings that apply, or None if by them the call is stock's.
        ours: makes the call. It may give NotImplemented too.
        random: whether the call draws random numbers.
    """
    frame = torch_api.checkpoint_frame()
    place = frame and _place_in(frame, op)
    if not settings.is_users():
        return NotImplemented
    if frame is not None and frame.recomputation is not None:
        return _replay(frame.notes.get(place), ours)
    key = _key(op, arguments, random) if random or frame is None else None
    recomputing = key is not None and torch_api.is_in_backward()
    if recomputing:
        now = _unframed.get(key)
        result = _replay(now, ours)
    else:
        result = NotImplemented if now is None else ours()
    taken = None if result is NotImplemented else now
    if frame is not None and taken is not None:
        frame.notes[place] = taken
    if key is not None and not recomputing and _may_be_recomputed(taken is not None):
        _note(key, taken)
    return result


def _place_in(frame: CheckpointFrame, op: str) -> Hashable:
    """The same in both passes. Calls that save nothing share a position, and so are counted."""
    counter = ("calls", frame.recomputation, op, frame.position)
    frame.notes[counter] = frame.notes.get(counter, 0) + 1
    return op, frame.position, frame.notes[counter]


def _key(op: str, arguments: Sequence[Any], random: bool) -> Hashable:
    """A recomputation starts from the same generator state, which so identifies a random call.
    Any other call follows the last one like it."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    if not tensors or not all(map(torch_api.is_ordinary, tensors)):
        return None
    if random:
        return op, tensors[0].shape, tensors[0].device, torch_api.generator_state(tensors[0].device)
    traits = [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors]
    options = repr([argument for argument in arguments if not isinstance(argument, Tensor)])
    return op, *traits, options, torch.is_grad_enabled(), torch_api.attention_is_restricted()


def _may_be_recomputed(taken: bool) -> bool:
    """A checkpoint runs its forward pass under saved-tensor hooks, or inside an autograd function.
    A call of ours with no gradient is noted as well, for programs that recompute by hand."""
    if torch.is_inference_mode_enabled():
        return False
    if torch_api.saved_tensor_hooks(False) or torch_api.is_in_function_forward():
        return True
    return taken and not torch.is_grad_enabled()


def _note(key: Hashable, taken: Snapshot | None) -> None:
    with _lock:
        _unframed.pop(key, None)
        if taken is not None:
            _unframed[key] = taken
        if len(_unframed) > _MAX_NOTES:
            del _unframed[next(iter(_unframed))]


def _replay(then: Snapshot | None, ours: Callable[[], Any]) -> Any:
    if then is None:
        return NotImplemented
    with settings.replaying(then), torch_api.without_dispatch_modes():
        return ours()
