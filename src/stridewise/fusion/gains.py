"""Asks the planner what a step would gain. Nothing is compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from stridewise.core.errors import Unsupported
from stridewise.core.family import Candidate
from stridewise.ops.common.epilogue import PLAIN
from stridewise.ops.conv.common.moments import reading_time
from stridewise.ops.conv.into_norm import INTO_NORM, IntoNormArgs
from stridewise.ops.conv.operator import CONVOLUTION, CONVOLUTION_BACKWARD, ConvArgs, ConvGradArgs
from stridewise.ops.conv.problem import ConvProblem
from stridewise.ops.families import choice_for
from stridewise.runtime.dispatch import planner
from stridewise.runtime.dispatch.operator import A, Operator, Task
from stridewise.runtime.handle import Handle


def _chosen(task: Task, handle: Handle) -> Candidate:
    choice = choice_for(task.family.name)._replace(tune=False)
    return planner.choose(handle, task.family, task.problem, choice)


def is_ours(operator: Operator[A], args: A, handle: Handle) -> bool:
    try:
        return all(_chosen(task, handle) for task in operator.describe(args, handle.arch).tasks)
    except Unsupported:
        return False


def is_faster_fused(
    operator: Operator[A],
    args: A,
    handle: Handle,
    passes_saved: int,
    unfuse: Callable[[ConvProblem], ConvProblem],
) -> bool:
    """Whether a convolution's problem is faster as it is than after `unfuse`, with so many more
    passes over its result."""
    try:
        (task,) = operator.describe(args, handle.arch).tasks
        fused, problem = _chosen(task, handle), unfuse(cast(ConvProblem, task.problem))
        (plain,) = task.family.candidates(problem, handle.arch, only_best=True)
    except Unsupported:
        return False
    return fused.microseconds < plain.microseconds + passes_saved * reading_time(
        problem, handle.arch
    )


def moments_pay(args: ConvArgs, handle: Handle) -> bool:
    return is_faster_fused(CONVOLUTION, args, handle, 1, lambda p: p._replace(moments=None))


def addend_pays(args: ConvGradArgs, handle: Handle) -> bool:
    """A separate addition would read two tensors like the result, and write one."""
    return is_faster_fused(
        CONVOLUTION_BACKWARD, args, handle, 3, lambda p: p._replace(epilogue=PLAIN)
    )


def norm_sums_pay(args: IntoNormArgs, handle: Handle) -> bool:
    """The norm's first pass would read three tensors like the result, and write one."""
    return is_faster_fused(INTO_NORM, args, handle, 4, lambda p: p._replace(norm=None))
