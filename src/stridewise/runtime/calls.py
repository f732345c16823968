"""Remembers what each kind of call launches. This is the path of every call, so it is kept short.

A device's known calls are filed under a cheap number. Each entry is (the call's description apart
from its tensors, a test of its tensors, what was planned): comparing is quicker than hashing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from stridewise.runtime import planner, tracing
from stridewise.runtime.family import NotNow, Unsupported
from stridewise.runtime.handle import Handle, handle_for, known_calls
from stridewise.runtime.plan import Result
from stridewise.runtime.settings import Choice
from stridewise.runtime.torch_api import tensor_guard

NO_CALLS: dict[Any, Any] = {}

_MOST_ALIKE = 255  # kinds of call kept beside the newest under the same number


class Call(NamedTuple):
    family: Any  # a `Family`
    problem: Any  # with a view, or None, for each slot in `operands`
    results: Sequence[Result]  # to allocate
    in_place: Sequence[tuple[int, int]] = ()  # (a result's slot, the slot that it overwrites)


def learn(
    number: Any, rest: Any, tensors: Sequence[Tensor], make: Callable[..., Any], *arguments: Any
) -> Any:
    """`make(handle, *arguments)` for a new kind of call, or the reason why the call is not ours."""
    try:
        handle = handle_for(tensors[0].get_device())
    except Unsupported as reason:
        return str(reason)
    try:
        found = make(handle, *arguments)
    except NotNow as reason:
        return str(reason)
    except Unsupported as reason:
        found = str(reason)
    alike = handle.calls.get(number, ())[:_MOST_ALIKE]
    handle.calls.remember(number, ((rest, tensor_guard(tensors), found), *alike))
    return found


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
    rest: list[Any] = [prepare, options, choice]
    given, addresses = [], []
    for t in tensors:
        if t is None:
            addresses.append(0)
            rest.append(None)
        else:
            given.append(t)
            addresses.append(address := t.data_ptr())
            rest.append(address & 15)
    x = tensors[0]
    for known, fits, found in known_calls.get(x.get_device(), NO_CALLS).get(x.numel(), ()):  # noqa: B007
        if known == rest and fits(*given):
            break
    else:
        found = learn(x.numel(), rest, given, _plan, choice, prepare, tensors, options)
    if type(found) is str:
        return found
    plan, results, unfilled, in_place, family = found
    addresses += unfilled
    for slot, overwritten in in_place:
        addresses[slot] = addresses[overwritten]
    made: list[Tensor] = plan.produce_all(results, addresses)
    if tracing.open_traces:
        tracing.record(op, family, plan.solver)
    return made


def _plan(
    handle: Handle,
    choice: Choice,
    prepare: Callable[..., Call],
    tensors: Sequence[Any],
    options: Sequence[Any],
) -> tuple[Any, ...]:
    family, problem, results, in_place = prepare(*tensors, *options)
    plan = planner.plan_for(handle, family, problem, choice)
    unfilled = [0] * (len(problem.operands) - len(tensors))
    return plan, [tuple(result) for result in results], unfilled, in_place, family.NAME
