"""Remembers what each kind of call launches. This is the path of every call, so it is kept short.

A device's entries are filed under their first tensor's size and strides, and tried in turn: for a
few, that is quicker than hashing the whole call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stridewise.runtime import entries, planner
from stridewise.runtime.entries import Step, Steps
from stridewise.runtime.family import NotNow, Unsupported
from stridewise.runtime.handle import handle_for, known_calls
from stridewise.runtime.plan import Result
from stridewise.runtime.settings import Choice

_NO_CALLS: dict[Any, Any] = {}
_MOST_ALIKE = 255  # kinds of call kept beside the newest of the same size


class Call(NamedTuple):
    family: Any  # a `Family`
    problem: Any
    results: Sequence[Result]  # to allocate
    # For each slot, which tensor fills it. By default they fill the first of `problem.operands`.
    slots: Sequence[int | None] | None = None


def run(
    op: str,
    choice: Choice,
    prepare: Callable[..., Any],
    tensors: Sequence[Any],
    options: tuple[Any, ...],
    mark: int = 0,
) -> Any:
    """The list of results, or the reason why the call is not ours.

    `prepare(*tensors, *options)` describes a new kind of call, as a `Call`, or as `Steps` that it
    has planned. Anything else that it returns is remembered, and given for each such call. `mark`
    files apart calls that would be many under one first tensor.
    """
    x, rest = tensors[0], (options, choice)
    key = (prepare, x.numel(), x.stride(), mark)
    for entry in known_calls.get(x.get_device(), _NO_CALLS).get(key, ()):
        if (made := entry(op, tensors, rest)) is not None:
            return made
    try:
        handle = handle_for(x.get_device())
    except Unsupported as reason:
        return str(reason)
    try:
        found = prepare(*tensors, *options)
        if type(found) is Call:
            family, problem, results, slots = found
            plan = planner.plan_for(handle, family, problem, choice)
            slots = slots or in_order(len(tensors), len(problem.operands))
            found = Steps(family.NAME, [Step(plan, results, slots)])
    except NotNow as reason:
        return str(reason)
    except Unsupported as reason:
        found = str(reason)
    entry = entries.make(tensors, rest, found)
    handle.calls.remember(key, (entry, *handle.calls.get(key, ())[:_MOST_ALIKE]))
    return entry(op, tensors, rest)


def in_order(tensors: int, slots: int) -> list[int | None]:
    return [*range(tensors), *[None] * (slots - tensors)]
