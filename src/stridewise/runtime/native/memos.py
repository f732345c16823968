"""Records what Python does for a call, so that the core can repeat it for calls with like guards.

A memo has up to four parts, in this order: copies of arguments, one plan, an autograd node for
that plan, and a delegate, which is stock's kernel or another op. The code that does each notes it
here. Tensors are followed by identity, so a call in which an operand or a result comes from
anywhere else files no memo, and stays in Python.

Two things cannot be seen that way. Code that decides by anything outside `csrc/guards.h` and
`torch_switches.switches`, or that changes a tensor in place outside its plan, must call `abandon`.
"""

from __future__ import annotations

import enum
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from stridewise.core import notices
from stridewise.runtime.native import core
from stridewise.runtime.native.plans import NativePlan, as_bytes, listed, structs

_T = TypeVar("_T")
_UNDEFINED = -1
_NOTHING = object()


class _Part(enum.IntEnum):
    COPIES = 0
    PLAN = 1
    NODE = 2
    DELEGATE = 3


# A part that a memo lacks has a 0, or an empty list, for each of its members.
_ABSENT = {_Part.PLAN: [0] * 3, _Part.NODE: [0] * 4, _Part.DELEGATE: [0] * 3}


class _Recorder:
    """Each part is kept as the words of its members in `csrc/memo.h`."""

    def __init__(self, arguments: Sequence[Any], run_time: Mapping[str, int]) -> None:
        self.arguments, self.run_time = arguments, run_time
        self.values = [*arguments, *(arguments[0] if isinstance(arguments[0], list) else ())]
        self.copies: list[tuple[int, int]] = []
        self.words = dict(_ABSENT)
        self.reached, self.is_whole = _Part.COPIES, True
        self.plan: NativePlan | None = None  # kept alive until the core shares it
        self.passed: object = _NOTHING  # stock's result, if it has taken the whole call

    def index(self, tensor: object) -> int:
        for i, value in enumerate(self.values):
            if value is tensor:
                return i
        self.is_whole = False
        return _UNDEFINED

    def indices(self, tensors: Sequence[Tensor | None]) -> list[int]:
        return listed([_UNDEFINED if t is None else self.index(t) for t in tensors])

    def add(self, part: _Part, words: list[int], results: Sequence[object] = ()) -> None:
        self.is_whole &= part > self.reached
        self.words[part], self.reached = words, part
        self.values += results

    def file(self, result: Any) -> None:
        passes = result is self.passed
        returned = self.indices([] if passes else _each(result))
        parts = [word for part in self.words.values() for word in part]
        words = [passes, *structs(self.copies), *parts, *returned]
        if self.is_whole and core.library is not None:
            core.library.sw_file(as_bytes(words))


class Step(NamedTuple):
    """For `python_memos.py`: `function(given)` has given these results, and would again."""

    function: Callable[[Sequence[Any]], Any]
    given: Sequence[object]
    results: object


class _Thread(threading.local):
    recorder: _Recorder | None = None  # of the innermost hook, if the core wants its memo
    steps: list[Step | None] | None = None  # of that hook if there is no core; None spoils a memo


_here = _Thread()


def _each(result: Any) -> Sequence[Any]:
    return [result] if isinstance(result, Tensor) else result  # type: ignore[no-any-return]


def recording(
    serve: Callable[[], _T], arguments: Sequence[Any] | None, run_time: Mapping[str, int]
) -> _T:
    """Serves a hook's call. With its raw `arguments`, it also files the memo, if there is one."""
    outer = _here.recorder
    _here.recorder = recorder = None if arguments is None else _Recorder(arguments, run_time)
    try:
        result = serve()
    finally:
        _here.recorder = outer
    if recorder is not None:
        with notices.dispensable("filing a memo"):
            recorder.file(result)
    return result


def with_steps(serve: Callable[[], _T]) -> tuple[_T, list[Step | None]]:
    """Serves a hook's call where there is no core, and also gives the steps that it took."""
    outer, steps = _here.steps, list[Step | None]()
    _here.steps = steps
    try:
        return serve(), steps
    finally:
        _here.steps = outer


def note_step(step: Step, includes_last: bool = False) -> None:
    """With `includes_last`, the step has itself given the call to stock's kernel."""
    if (steps := _here.steps) is not None:
        steps[len(steps) - (includes_last and any(steps[-1:])) :] = [step]


def is_recording() -> bool:
    return _here.recorder is not None


def abandon() -> None:
    """The present call files no memo."""
    if _here.recorder:
        _here.recorder.is_whole = False
    if _here.steps is not None:
        _here.steps.append(None)


def copy_of(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A differentiable copy."""
    copy = tensor.to(dtype or tensor.dtype, copy=True)
    if recorder := _here.recorder:
        recorder.is_whole &= recorder.reached == _Part.COPIES
        recorder.copies.append((recorder.index(tensor), core.dtype_code(copy.dtype)))
        recorder.values.append(copy)
    return copy


def note_plan(
    plan: NativePlan | None, arguments: Sequence[Any], outputs: Sequence[Tensor | None]
) -> None:
    if (recorder := _here.recorder) is None:
        return None
    if plan is None:
        return abandon()
    # A scalar that the hook does not take at run time is guarded by its value.
    scalars = [
        (recorder.run_time.get(name, -1), *struct.unpack("q", struct.pack("d", arguments[i])))
        for name, i in plan.scalars.items()
    ]
    operands = recorder.indices([arguments[i] for i in plan.operands])
    recorder.plan, present = plan, [output for output in outputs if output is not None]
    return recorder.add(_Part.PLAN, [plan.handle, *operands, *structs(scalars)], present)


def note_node(
    site: int | None, inputs: Sequence[Tensor], saved: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    """The site gives the inputs' gradients, from the saved tensors and the outputs' gradients."""
    if recorder := _here.recorder:
        lists = [word for tensors in (inputs, saved, outputs) for word in recorder.indices(tensors)]
        recorder.is_whole &= site is not None
        recorder.add(_Part.NODE, [site or 0, *lists])


def note_delegate(op: str | None, given: Sequence[Any], result: object) -> None:
    """An op, or else stock's kernel, has been given the call's first arguments. Only a list of
    flags may differ from those."""
    if (recorder := _here.recorder) is None:
        return
    masks = []
    for position, (ours, theirs) in enumerate(zip(given, recorder.arguments, strict=False)):
        if isinstance(ours, list) and isinstance(theirs, list) and ours != theirs:
            recorder.is_whole &= all(type(flag) is bool for flag in ours)
            masks.append([position, *listed(ours)])
        elif ours is not theirs:
            recorder.is_whole &= isinstance(ours, list) and isinstance(theirs, list)
    if op is None and not masks and recorder.reached == _Part.COPIES:
        recorder.passed = result
    count, handle = (len(given), core.op_named(op)) if op else (len(recorder.arguments), 0)
    recorder.add(_Part.DELEGATE, [count, handle, *structs(masks)], _each(result))
