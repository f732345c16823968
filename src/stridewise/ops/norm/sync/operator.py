"""The passes as one operator, and its ATen entry points."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from stridewise.core.errors import require, require_valid
from stridewise.core.recipe import Number
from stridewise.core.tensors import Output, view_of
from stridewise.core.view import View
from stridewise.device.arch import Arch
from stridewise.ops.common.layouts import CONTIGUOUS, PRESERVED
from stridewise.ops.norm import arguments as slots
from stridewise.ops.norm.arguments import Options
from stridewise.ops.norm.operands import NormOperands
from stridewise.ops.norm.signature import Norm, NormArgs
from stridewise.ops.norm.sync import formulas as sync
from stridewise.ops.norm.sync.family import family
from stridewise.ops.reduce.engine.problem import Problem
from stridewise.runtime.dispatch.operator import Call, Operator, Task, as_number

Optional = Tensor | None


class SyncArgs(NamedTuple):
    x: Tensor
    op: str
    eps: Number = 1.0  # of STATS
    weight: Optional = None
    bias: Optional = None
    mean: Optional = None
    rstd: Optional = None
    grad: Optional = None
    wanted: Sequence[bool] = ()  # of SUMS: the sums, and the weight's and the bias's gradients
    sum_dy: Optional = None  # this and the next two are GRADIENT's
    sum_dy_xmu: Optional = None
    counts: Optional = None


def _is_last(x: Tensor) -> bool:
    return x.movedim(1, -1).is_contiguous()


class SyncPass(Operator[SyncArgs]):
    family = family
    scalars: ClassVar = {"eps": (0,)}

    def describe(self, args: SyncArgs, arch: Arch) -> Call:
        x, grad = args.x, args.grad
        require(x.dim() > 1 and (x.is_contiguous() or _is_last(x)), "the input is not dense")
        require(float(args.eps) > 0, "stock gives a constant channel an rstd of 0 if eps is 0")
        layout = PRESERVED if grad is None or _is_last(grad) else CONTIGUOUS
        operands = NormOperands(NormArgs(x, args.weight, args.bias, Norm(layout), 0.0))
        operands.activation(slots.GRAD, grad)
        given = {slots.MEAN: args.mean, slots.VAR_OR_RSTD: args.rstd}
        for slot, values in (
            given | {sync.ALL_DY: args.sum_dy, sync.ALL_DY_XMU: args.sum_dy_xmu}
        ).items():
            require(values is None or values.dtype == torch.float32, "a statistic is not fp32")
            operands.statistic(slot, values)
        outputs: list[Output | None]
        tasks = []
        if args.op == sync.STATS:
            outputs = [
                operands.new_statistic(slot) for slot in (slots.SAVED_MEAN, slots.SAVED_RSTD)
            ]
        elif args.op == sync.SUMS:
            outputs = _sums(operands, args)
        else:
            outputs = [operands.new_activation(slots.Y)]
        if args.counts is not None:
            tasks.append(_counting(args.counts, x, operands.new_scalar(sync.ALL_COUNT)))
        task = operands.task(args.op, Options(as_number(args.eps)))
        return Call(outputs, [*tasks, task._replace(family=family)])


def _sums(operands: NormOperands, args: SyncArgs) -> list[Output | None]:
    of_input, *of_parameters = args.wanted
    require(args.weight is not None or not any(of_parameters), "there is no weight")
    require(any(args.wanted), "no result is wanted")
    dtype = torch.float32 if args.weight is None else args.weight.dtype
    sums = [operands.new_statistic(s) if of_input else None for s in (sync.SUM_DY, sync.SUM_DY_XMU)]
    each = zip((slots.D_WEIGHT, slots.D_BIAS), of_parameters, strict=True)
    return sums + [operands.new_parameter(slot, dtype) if wanted else None for slot, wanted in each]


def _counting(counts: Tensor, x: Tensor, total: Output) -> Task:
    fits = (counts.dtype, counts.device) == (torch.int32, x.device) and counts.is_contiguous()
    require_valid(fits and counts.numel(), "the ranks' counts are malformed")
    views: list[View | None] = [None] * slots.SLOTS
    shape = (counts.numel(),)
    views[slots.X] = view_of(counts, slots.X)._replace(shape=shape, strides=(1,))
    views[sync.OWN_COUNT] = View(sync.OWN_COUNT, "fp32", shape, (0,))
    problem = Problem(sync.COUNT, (True,), tuple(views), Options(1.0))
    return Task(family, problem, {slots.X: counts, sync.OWN_COUNT: total})


SYNC_PASS = SyncPass(SyncArgs)


@SYNC_PASS.aten("batch_norm_stats")
def _stats(x: Tensor, eps: Number) -> SyncArgs:
    return SyncArgs(x, sync.STATS, eps)


@SYNC_PASS.aten("batch_norm_elemt")
def _output(x: Tensor, w: Optional, b: Optional, mean: Tensor, rstd: Tensor, _: float) -> SyncArgs:
    return SyncArgs(x, sync.OUTPUT, weight=w, bias=b, mean=mean, rstd=rstd)


@SYNC_PASS.aten("batch_norm_backward_reduce")
def _reduce(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, w: Optional, *wanted: bool
) -> SyncArgs:
    return SyncArgs(x, sync.SUMS, weight=w, mean=mean, rstd=rstd, grad=grad, wanted=wanted)


@SYNC_PASS.aten("batch_norm_backward_elemt")
def _gradient(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, w: Optional, *sums: Tensor
) -> SyncArgs:
    sum_dy, sum_dy_xmu, counts = sums
    args = _reduce(grad, x, mean, rstd, w)._replace(op=sync.GRADIENT)
    return args._replace(sum_dy=sum_dy, sum_dy_xmu=sum_dy_xmu, counts=counts)
