"""Caches what each kind of call launches. Every call takes this path, so it is kept short.

A device's entries are filed under their first tensor's size and strides, and tried in turn: for a
few, that is quicker than hashing the whole call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from stridewise.core import notices
from stridewise.core.errors import NotNow, Unsupported
from stridewise.runtime import isolation
from stridewise.runtime.dispatch import entries, planner
from stridewise.runtime.dispatch.entries import Entry, Step, Steps
from stridewise.runtime.handle import Handle, handle_for, known_calls
from stridewise.runtime.launch.plan import Result
from stridewise.runtime.settings import Choice

_NO_CALLS: dict[Any, Any] = {}
_MAX_ALIKE = 255  # older entries kept under one key, besides the newest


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
    """The list of results, or the reason why the call falls back.

    `prepare(*tensors, *options)` describes a new kind of call, as a `Call`, or as `Steps` that it
    has planned. Any other value that it returns is cached, and returned for each such call. `mark`
    is added to the cache key, to spread out the many calls that may share a first tensor's shape.

    An error in our own code becomes a fallback too. Only a lack of memory for results is raised.
    """
    x, rest = tensors[0], (options, choice)
    key = (prepare, x.numel(), x.stride(), mark)
    for entry in known_calls.get(x.get_device(), _NO_CALLS).get(key, ()):
        if (results := entry(op, tensors, rest)) is not None:
            return results
    return _first_call(op, key, prepare, tensors, rest)


def _first_call(
    op: str, key: Any, prepare: Callable[..., Any], tensors: Sequence[Any], rest: Any
) -> Any:
    try:
        handle = handle_for(tensors[0].get_device())
        with planner.declining_on_failure(), isolation.isolated():
            answer = _planned(handle, prepare, tensors, *rest)
    except Unsupported as reason:
        return str(reason)
    # An entry's guards record this thread's modes, and its results belong to the program. So it is
    # made and run outside the isolation.
    try:
        return _remembered(handle, key, tensors, rest, answer)(op, tensors, rest)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        failure = notices.warn_of(error, "launching", planner.STOCK_TAKES_IT)
    with contextlib.suppress(Exception):  # making the entry may be what failed
        _remembered(handle, key, tensors, rest, failure)
    return failure


def _remembered(handle: Handle, key: Any, tensors: Sequence[Any], rest: Any, answer: Any) -> Entry:
    entry = entries.make(tensors, rest, answer)
    handle.calls.remember(key, (entry, *handle.calls.get(key, ())[:_MAX_ALIKE]))
    return entry


def _planned(
    handle: Handle,
    prepare: Callable[..., Any],
    tensors: Sequence[Any],
    options: tuple[Any, ...],
    choice: Choice,
) -> Any:
    """What to cache for this kind of call. Raises `NotNow` if nothing should be cached."""
    try:
        with planner.declining_on_failure():
            prepared = prepare(*tensors, *options)
            if type(prepared) is not Call:
                return prepared
            family, problem, results, slots = prepared
            plan = planner.plan_for(handle, family, problem, choice)
            slots = slots or in_order(len(tensors), len(problem.operands))
            return Steps(family.name, [Step(plan, results, slots)])
    except NotNow:
        raise
    except Unsupported as reason:
        return str(reason)


def in_order(tensors: int, slots: int) -> list[int | None]:
    return [*range(tensors), *[None] * (slots - tensors)]
