"""Makes a checkpoint's recomputation run on the side, ours or stock, of its forward pass.

Below autograd the side does not matter. Above it, we save other tensors than stock, keep other
layouts and draw another dropout mask. So such a call notes that it was ours, and its recomputation
follows that note, whatever has been switched on or off since.

A reentrant checkpoint saves nothing in its forward pass, so there only the mask and the layout must
be the same. The layout matters because any dropout that follows draws its mask in memory order.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from stridewise.core import torch_api, torch_switches
from stridewise.core.torch_api import CheckpointFrame
from stridewise.runtime import settings
from stridewise.runtime.dispatch import deferral
from stridewise.runtime.dispatch.deferral import Script
from stridewise.runtime.settings import Snapshot

Notes = dict[Hashable, Snapshot | None]
_T = TypeVar("_T")

_MAX_NOTES = 1 << 15  # far more calls than wait for their backward passes at one time

# The notes of calls that no frame of `torch.utils.checkpoint` accounts for.
_unframed: Notes = {}
_lock = threading.Lock()
# The sequence number of the first autograd node whose forward pass can have noted a kept layout.
_first_kept_at: int | None = None


def follow(
    op: str,
    arguments: Sequence[Any],
    now: Snapshot | None,
    ours: Callable[[], _T | None],
    random: bool = False,
    may_keep: bool = False,
) -> _T | None:
    """The result of `ours`, or None if the call is stock's.

    Args:
        op: the call's name.
        arguments: the call's own, which start with a tensor.
        now: the settings that apply, or None if they leave the call to stock.
        ours: makes the call. It may give None too, or raise `Unsupported`.
        random: whether the call draws random numbers.
        may_keep: whether `keep_channels_last` can change the layout of its result.
    """
    frame = torch_api.checkpoint_frame()
    place = frame and _place_in(frame, op)
    if not settings.is_users():
        return None
    if frame is not None and frame.recomputation is not None:
        then, script = cast(
            "tuple[Snapshot | None, Script | None]", frame.notes.get(place, (None, None))
        )
        with deferral.following(Script(script)):
            return _replay(then, ours)
    if frame is not None:
        ours = deferral.following(script := Script())(ours)
    hooked, in_backward = torch_api.saved_tensor_hooks(False), torch_api.is_in_backward()
    key = _key(op, arguments, random) if random or (hooked and frame is None) else None
    recomputing = key is not None and in_backward
    if may_keep and not in_backward:
        _note_layout(op, arguments[0], now)
    result = None
    try:
        if recomputing:
            result = _replay(now := _unframed.get(key), ours)
        elif (
            may_keep and in_backward and (then := _with_noted_layout(op, arguments[0], now)) != now
        ):
            result = _replay(now := then, ours)  # in a reentrant or an outer checkpoint
        elif now is not None:
            result = ours()
    finally:
        taken = None if result is None else now
        # An attempt that has saved tensors before giving up has to do so again.
        if frame is not None and (taken or _has_saved_since(frame)):
            frame.notes[place] = now, script
        if key is not None and not recomputing and _may_be_recomputed(taken is not None):
            _note(key, taken)
    return result


def _has_saved_since(frame: CheckpointFrame) -> bool:
    return (torch_api.checkpoint_frame() or frame).position != frame.position


def _place_in(frame: CheckpointFrame, op: str) -> Hashable:
    """A call's key in both passes. Calls that save nothing share a position, so each is counted."""
    counter = ("calls", frame.recomputation, op, frame.position)
    count = frame.notes.get(counter)
    frame.notes[counter] = count + 1 if isinstance(count, int) else 1
    return op, frame.position, frame.notes[counter]


def _key(op: str, arguments: Sequence[object], random: bool) -> Hashable:
    """The key of a call's note. A random call is identified by the generator's state, which a
    recomputation restores. Any other call shares the note of the last call with like arguments."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    if not tensors or not all(map(torch_api.is_ordinary, tensors)):
        return None
    if random:
        return op, tensors[0].shape, tensors[0].device, torch_api.generator_state(tensors[0].device)
    traits = [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors]
    options = repr([argument for argument in arguments if not isinstance(argument, Tensor)])
    return op, *traits, options, torch.is_grad_enabled(), torch_switches.attention_is_restricted()


def _layout_keys(op: str, x: Tensor) -> list[Hashable]:
    """Keys with and without the generator's state, since a checkpoint may not restore it."""
    if not torch_api.is_ordinary(x):
        return []
    like = ("layout", op, x.shape, x.stride(), x.device)
    return [(*like, torch_api.generator_state(x.device)), like]


def _note_layout(op: str, x: Tensor, now: Snapshot | None) -> None:
    global _first_kept_at
    keeping = now if now is not None and now.keeping else None
    if (keeping or _unframed) and _may_be_recomputed(False):
        if keeping and _first_kept_at is None:
            # A running autograd function has its number already.
            _first_kept_at = torch_api.next_node_number() - torch_api.is_in_function_forward()
        for key in _layout_keys(op, x):
            _note(key, keeping)


def _with_noted_layout(op: str, x: Tensor, now: Snapshot | None) -> Snapshot | None:
    keys = _layout_keys(op, x) if _first_kept_at is not None and not settings.is_excluded() else []
    if torch_api.backward_node_number() < (_first_kept_at or 0):
        # This forward pass made no note, so the key without a state could only find another call's.
        del keys[1:]
    then = next((_unframed.get(key) for key in keys if key in _unframed), None)
    return then or (now and now._replace(keeping=False))


def may_keep_layouts() -> bool:
    """Whether a pass of a reentrant checkpoint may keep channels-last. It stays true after the
    setting is switched off, since a recomputation may still follow an earlier note."""
    return _first_kept_at is not None or settings.keeping_here()


def _may_be_recomputed(taken: bool) -> bool:
    """A checkpoint runs its forward pass under saved-tensor hooks, or inside an autograd function.
    A call of ours with no gradient is noted as well, for programs that recompute by hand."""
    if torch_api.saved_tensor_hooks(False) or torch_api.is_in_function_forward():
        return True
    return taken and not torch.is_grad_enabled()


def _note(key: Hashable, taken: Snapshot | None) -> None:
    with _lock:
        _unframed.pop(key, None)  # so that it becomes the newest
        if taken is not None or _unframed:
            _unframed[key] = taken
        if len(_unframed) > _MAX_NOTES:
            del _unframed[next(iter(_unframed))]


def _replay(then: Snapshot | None, ours: Callable[[], _T | None]) -> _T | None:
    if then is None:
        return None
    with settings.replaying(then), torch_api.without_dispatch_modes():
        return ours()
