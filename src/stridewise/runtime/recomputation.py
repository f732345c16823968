"""Makes a checkpoint's recomputation run on the side that its forward pass ran on.

Below autograd the side does not matter. Above it, we save other tensors than stock, keep other
layouts and draw another dropout mask. So such a call notes that it was ours, and its recomputation
follows that note, whatever has been switched on or off since.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from stridewise.runtime import settings, torch_api
from stridewise.runtime.settings import Snapshot

Notes = dict[Hashable, Snapshot]

_MAX_NOTES = 1 << 15  # far more calls than wait for their backward passes at one time

# The notes of calls that no frame of `torch.utils.checkpoint` accounts for.
_unframed: Notes = {}
_lock = threading.Lock()


def follow(
    op: str, x: Tensor, now: Snapshot | None, ours: Callable[[], Any], random: bool = False
) -> Any:
    """The result of `ours`, or NotImplemented if the call is stock's.

    Args:
        op: the call's name.
        x: its first operand.
        now: the settings that apply, or None if by them the call is stock's.
        ours: makes the call. It may give NotImplemented too.
        random: whether the call draws random numbers.
    """
    if not settings.is_users():
        return NotImplemented
    frame = torch_api.checkpoint_frame()
    if frame is not None and frame.recomputing:
        return _replay(frame.notes.get((op, frame.position)), ours)
    key = _key(op, x, random) if random or frame is None else None
    recomputing = key is not None and torch_api.is_in_backward()
    if recomputing:
        now = _unframed.get(key)
        result = _replay(now, ours)
    else:
        result = NotImplemented if now is None else ours()
    taken = None if result is NotImplemented else now
    if frame is not None and taken is not None:
        frame.notes[op, frame.position] = taken
    if key is not None and not recomputing:
        _note(key, taken if _may_be_recomputed() else None)
    return result


def _key(op: str, x: Tensor, random: bool) -> Hashable:
    """A recomputation starts from the same generator state, which so identifies a random call.
    Any other call follows the last one like it."""
    if not torch_api.is_ordinary(x):
        return None
    return op, x.shape, x.dtype, x.device, torch_api.generator_state(x.device) if random else None


def _may_be_recomputed() -> bool:
    """A reentrant checkpoint runs its forward pass with no gradient, and any other under hooks."""
    if torch.is_inference_mode_enabled():
        return False
    return not torch.is_grad_enabled() or torch_api.saved_tensor_hooks(False) is not None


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
