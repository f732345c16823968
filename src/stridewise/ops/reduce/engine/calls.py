"""Runs a problem of the engine on tensors. This is the path of every call, so it is kept short."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from stridewise.ops.reduce.engine.problem import Problem
from stridewise.runtime import planner, tracing
from stridewise.runtime.family import NotNow, Unsupported
from stridewise.runtime.handle import handle_for, known_calls
from stridewise.runtime.plan import Result
from stridewise.runtime.settings import Choice

_NONE: dict[Any, Any] = {}


class Call(NamedTuple):
    family: Any  # a `Family`
    problem: Problem
    results: Sequence[Result]  # to allocate
    in_place: Sequence[tuple[int, int]] = ()  # (a result's slot, the slot that it overwrites)


def run(
    op: str,
    choice: Choice,
    prepare: Callable[..., Call],
    tensors: Sequence[Any],
    options: tuple[Any, ...],
) -> list[Tensor] | str:
    """The results, or the reason why the call is not ours.

    `tensors` fill the first slots. `prepare(*tensors, *options)` describes a new kind of call.
    """
    key: list[Any] = [prepare, choice, options]
    addresses = []
    for t in tensors:
        if t is None:
            addresses.append(0)
            key.append(None)
        else:
            addresses.append(address := t.data_ptr())
            key += (t.shape, t.stride(), t.dtype, t.get_device(), address & 15)
    known = known_calls.get(key[6], _NONE).get(frozen := tuple(key))
    if known is None:
        known = _plan(frozen, key[6], choice, prepare, (*tensors, *options))
    if type(known) is str:
        return known
    plan, results, unfilled, in_place, family = known
    addresses += unfilled
    for slot, overwritten in in_place:
        addresses[slot] = addresses[overwritten]
    made: list[Tensor] = plan.produce_all(results, addresses)
    if tracing.open_traces:
        tracing.record(op, family, plan.solver)
    return made


def _plan(
    key: Any, device: int, choice: Choice, prepare: Callable[..., Call], arguments: Sequence[Any]
) -> Any:
    try:
        handle = handle_for(device)
    except Unsupported as reason:
        return str(reason)
    try:
        family, problem, results, in_place = prepare(*arguments)
        plan = planner.plan_for(handle, family, problem, choice)
    except NotNow as reason:
        return str(reason)
    except Unsupported as reason:
        return handle.calls.remember(key, str(reason))
    unfilled = [0] * (len(problem.operands) - len(arguments) + len(key[2]))
    found = (plan, [tuple(result) for result in results], unfilled, in_place, family.NAME)
    return handle.calls.remember(key, found)
