"""A convolution's input gradient, joined with the start of the backward pass of the batch norm,
residual and ReLU before it."""

from __future__ import annotations

from typing import NamedTuple, cast

import torch
from torch import Tensor

from stridewise.core.errors import require
from stridewise.core.tensors import Output, require_alike, view_of
from stridewise.device.arch import Arch
from stridewise.ops.common.layouts import CHANNELS_LAST
from stridewise.ops.conv import problem as slots
from stridewise.ops.conv.family import family
from stridewise.ops.conv.geometry import Geometry
from stridewise.ops.conv.operator import CONVOLUTION_BACKWARD, ConvGradArgs
from stridewise.ops.conv.problem import ConvProblem, NormBefore
from stridewise.ops.conv.stock import masked_with_sums
from stridewise.runtime.dispatch.operator import Call, Explicit, Task
from stridewise.runtime.launch.plan import Outputs


class IntoNormArgs(NamedTuple):
    grad: Tensor
    x: Tensor  # the convolution's input, which is the activation's output
    w: Tensor
    geometry: Geometry
    addend: Tensor | None  # another gradient of x
    norm_input: Tensor
    mean: Tensor
    rstd: Tensor
    slope: float  # of the activation, which is 0 for a ReLU

    @property
    def plain(self) -> ConvGradArgs:
        wanted = (True, False, False)
        return ConvGradArgs(
            self.grad, self.x, self.w, self.geometry, wanted, CHANNELS_LAST, self.addend
        )


class IntoNorm(Explicit[IntoNormArgs]):
    """Gives the gradient of the activation's input, and those of the norm's weight and bias as one
    fp32 [2, channels]."""

    family = family
    switches = staticmethod(CONVOLUTION_BACKWARD.switches)

    def describe(self, args: IntoNormArgs, arch: Arch) -> Call:
        (grad, *_), tasks, *_ = CONVOLUTION_BACKWARD.describe(args.plain, arch)
        require(grad and tasks and not args.geometry.transposed, "it is empty or transposed")
        problem, channels = cast(ConvProblem, tasks[0].problem), args.x.shape[1]
        require_alike(args.x, args.norm_input)
        given = {
            slots.NORM_INPUT: args.norm_input,
            slots.NORM_OUTPUT: args.x,
            slots.MEAN: args.mean,
            slots.VARIANCE: args.rstd,
        }
        views = [view_of(tensor, slot) for slot, tensor in given.items()]
        like_result = (problem.result.shape, problem.result.strides, True)
        fits = all((view.shape, view.strides, view.aligned) == like_result for view in views[:2])
        fits &= all(
            t.shape == (channels,) and t.is_contiguous() and t.dtype == torch.float32
            for t in (args.mean, args.rstd)
        )
        require(fits, "the norm's operands are not laid out as the gradient")
        sums = Output((2, channels), torch.float32)
        problem = problem._replace(
            norm=NormBefore(views[0], views[1], views[2], views[3], args.slope)
        )
        return Call(
            [grad, sums],
            [Task(family, problem, {**tasks[0].operands, **given, slots.NORM_SUMS: sums})],
        )

    def fallback(self, args: IntoNormArgs) -> Outputs:
        grad, *_ = CONVOLUTION_BACKWARD.fallback(args.plain)
        assert grad is not None
        return masked_with_sums(grad, args.x, args.norm_input, args.mean, args.rstd, args.slope)


INTO_NORM = IntoNorm(IntoNormArgs)
