"""Finds a call's plan and runs it. Only this module falls back to stock, and traces why."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch

from stridewise.core import notices
from stridewise.core.errors import NotNow, Unsupported
from stridewise.runtime.dispatch import deferral, planner, planning, tracing
from stridewise.runtime.dispatch.deferral import Pending
from stridewise.runtime.dispatch.operator import A, Entry, Explicit
from stridewise.runtime.handle import Handle, handle_for
from stridewise.runtime.launch import plan as executor
from stridewise.runtime.launch.plan import (
    RUN_TIME,
    Arguments,
    Deferred,
    Fallback,
    Outputs,
    Plan,
    guards_of,
)
from stridewise.runtime.native import memos
from stridewise.runtime.report import spans
from stridewise.runtime.settings import Choice

_T = TypeVar("_T")
Stock = Callable[..., Outputs]

_CAPTURED_EARLY = (
    "a graph is being captured before our kernels are ready, so it will keep PyTorch's own. "
    "`enable(wait=True)` or `stridewise warm` avoids that."
)


def attempt(operator: Explicit[A], op: str, args: A, choice: Choice) -> Outputs:
    """Calls an operator directly. Raises `Unsupported` if the call is not ours."""
    kind = type(args)  # a memo may keep the function, which must not keep the tensors
    return run(operator.direct, op, args, choice, lambda *a: operator.fallback(kind(*a)))


@spans.spanned
def or_else(
    op: str,
    family: str,
    ours: Callable[[], _T | None],
    stock: Callable[[], _T],
    above_hooks: bool = True,
) -> _T:
    """The result of `ours`, or of `stock` if that raises `Unsupported` or gives None.

    The trace shows the reason. From `above_hooks`, stock's ops may reach the family's hooks, and
    then the trace shows what those did instead.
    """
    try:
        result, reason = ours(), ""
    except Unsupported as declined:
        result, reason = None, str(declined)
        if isinstance(declined, Pending):
            stock = deferral.standing_in()(stock)
    if result is not None:
        return result
    if not (reason and tracing.is_open()):
        return stock()
    if not above_hooks:
        tracing.record(op, family, None, reason)
        return stock()
    before = tracing.recorded_here(family)
    try:
        return stock()
    finally:
        if tracing.recorded_here(family) == before:
            tracing.record(op, family, None, reason)


@spans.spanned
def run(
    entry: Entry[A],
    op: str,
    arguments: Arguments,
    choice: Choice,
    stock: Stock | None = None,
) -> Outputs:
    """Raises `Unsupported` if the call is not ours, or if our own code fails on its first one.

    `stock` takes raw arguments, and computes any outputs that the plan leaves to it.
    """
    spans.note_shapes(arguments)
    if not entry.aten and (script := deferral.script_here()):
        with script.next_call():
            plan, outputs = _executed(entry, arguments, choice)
    else:
        plan, outputs = _executed(entry, arguments, choice)
    memos.note_plan(plan.native, arguments, outputs)
    family, partial_fallback = entry.operator.family.name, plan.partial_fallback
    if tracing.open_traces:
        tracing.record(op, family, plan.solver, None, plan.copies)
    again = functools.partial(executor.execute, plan)
    if partial_fallback is not None:
        assert stock is not None
        outputs = _traced_rest(op, family, partial_fallback, stock, outputs, arguments)
        again = functools.partial(_repeated, again, partial_fallback, stock)
    memos.note_step(memos.Step(again, arguments, outputs), partial_fallback is not None)
    if any(output.fill for output in plan.outputs):  # a checkpoint has to note each random call
        memos.abandon()
    return outputs


@spans.spanned
def _traced_rest(
    op: str, family: str, left: Fallback, stock: Stock, outputs: Outputs, arguments: Arguments
) -> Outputs:
    tracing.record(op, family, None, left.reason)
    spans.note_shapes(arguments)
    return _completed(left, stock, outputs, arguments)


def _completed(left: Fallback, stock: Stock, outputs: Outputs, arguments: Arguments) -> Outputs:
    """With the outputs that a plan has left to stock."""
    others = stock(*[left.stock_overrides.get(i, given) for i, given in enumerate(arguments)])
    return [theirs if ours is None else ours for ours, theirs in zip(outputs, others, strict=True)]


def _repeated(
    execute: Callable[[Arguments], Outputs], left: Fallback, stock: Stock, arguments: Arguments
) -> Outputs:
    return _completed(left, stock, execute(arguments), arguments)


def _new_plan(
    handle: Handle, guards: Hashable, entry: Entry[A], arguments: Arguments, choice: Choice
) -> Plan | Fallback:
    """Raises `NotNow` for a fallback that will not last."""
    plan: Plan | Fallback
    deferral.advance(handle)
    try:
        if isinstance(known := handle.plans.get(guards), Deferred):
            is_awaited = deferral.is_awaited(handle, known.needs) or deferral.is_standing_in()
            if is_awaited and not deferral.must_wait(bool(entry.aten)):
                raise Pending(*known.needs)
        plan = planning.make_plan(handle, entry, arguments, choice)
    except NotNow as reason:
        memos.abandon()
        if isinstance(reason, Pending):
            if handle.capturing():
                notices.tell_once(_CAPTURED_EARLY)
            handle.plans.put(guards, Deferred(reason.needs))
        raise
    except Unsupported as reason:
        plan = Fallback(str(reason))
    handle.plans.put(guards, plan)
    return plan


def _executed(entry: Entry[A], arguments: Arguments, choice: Choice) -> tuple[Plan, Outputs]:
    try:
        each = guards_of(arguments)
        for position in entry.run_time_scalars(arguments).values():
            each[position] = RUN_TIME
        guards = (entry, choice, entry.switches(), *each)
        handle = handle_for(arguments[0].get_device())
        plan = handle.plans.get(guards)
    except (RuntimeError, TypeError):  # such as a tensor with no strides, or a list of lists
        raise Unsupported("an argument is not a plain tensor or value") from None
    if is_new := plan is None or isinstance(plan, Deferred):
        plan = _new_plan(handle, guards, entry, arguments, choice)
    assert isinstance(plan, (Plan, Fallback))
    if isinstance(plan, Fallback):
        raise Unsupported(plan.reason)
    try:
        return plan, executor.execute(plan, arguments)
    except executor.NoWorkspace:
        memos.abandon()
        if choice.no_workspace:
            raise Unsupported("there is no memory for the workspace") from None
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError) or not is_new:
            raise
        plan = Fallback(str(notices.warn_of(error, "launching", planner.STOCK_TAKES_IT)))
        handle.plans.put(guards, plan)
        raise Unsupported(plan.reason) from error
    return _executed(entry, arguments, choice._replace(no_workspace=True))
