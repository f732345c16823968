"""The loss, which is its own backward pass. There `x` is the loss's gradient, and `input_shape` is
given. Only that pass has a fallback: a forward pass that is not ours stays with stock's node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stridewise.core.errors import require, require_valid
from stridewise.core.tensors import Output, optional_view, require_alike
from stridewise.core.view import dense_strides
from stridewise.device.arch import Arch
from stridewise.ops.common.walks import INDEX_LIMIT
from stridewise.ops.reduce.nll import problem as slots
from stridewise.ops.reduce.nll.family import family, shares
from stridewise.ops.reduce.nll.problem import REDUCTIONS, NllProblem
from stridewise.runtime.dispatch.autograd import Differentiable, Run
from stridewise.runtime.dispatch.operator import Call, Task
from stridewise.runtime.launch.plan import Outputs


class NllArgs(NamedTuple):
    x: Tensor
    target: Tensor
    weight: Tensor | None = None
    reduction: int = REDUCTIONS.index("mean")
    ignore_index: int = -100
    channels_last: bool = False  # the layout of the input's gradient
    input_shape: Sequence[int] | None = None
    total_weight: Tensor | None = None


class NllLoss(Differentiable[NllArgs, NllArgs]):
    """Its forward pass gives the loss and the sum of the targets' weights."""

    family = family
    inputs = ("x",)
    switches = staticmethod(torch.are_deterministic_algorithms_enabled)

    def describe(self, args: NllArgs, arch: Arch) -> Call:
        x, target, weight, backward = args.x, args.target, args.weight, args.input_shape is not None
        shape = tuple(x.shape if args.input_shape is None else args.input_shape)
        require_alike(x, weight, args.total_weight)
        fits = (
            len(shape) > 2 and target.shape == (shape[0], *shape[2:]) and target.device == x.device
        )
        require_valid(fits and (weight is None or weight.shape == shape[1:2]), "the shapes differ")
        require(target.dtype == torch.int64, "the targets are not int64")
        require(min(shape) > 0, "a tensor is empty")
        require(max(target.numel(), shape[1]) < INDEX_LIMIT, "the positions do not fit in 32 bits")
        require_valid(args.reduction in range(len(REDUCTIONS)), "the reduction is unknown")
        reduction = REDUCTIONS[args.reduction]
        if x.dtype == torch.float16 and reduction == "mean":
            fits = weight is None and target.numel() <= torch.finfo(x.dtype).max
            require(fits, "the total weight, which the backward pass reads, may overflow fp16")
        loss_shape = target.shape if reduction == "none" else ()
        operands: dict[int, Tensor | Output | None] = {slots.TARGET: target, slots.WEIGHT: weight}
        if backward:
            fits = x.shape == loss_shape and args.total_weight is not None
            require_valid(fits and not args.total_weight.dim(), "the gradient has the wrong shape")  # type: ignore[union-attr]
            outputs = [Output(shape, x.dtype, dense_strides(shape, args.channels_last))]
            operands |= {
                slots.MAP: outputs[0],
                slots.LOSS: x,
                slots.TOTAL_WEIGHT: args.total_weight,
            }
        else:
            outputs = [Output(loss_shape, x.dtype), Output((), x.dtype)]
            operands |= {slots.MAP: x, slots.LOSS: outputs[0], slots.TOTAL_WEIGHT: outputs[1]}
        views = [optional_view(operands[slot], slot) for slot in sorted(operands)]
        problem = NllProblem(*views, reduction, args.ignore_index, backward)  # type: ignore[arg-type, call-arg]
        return Call(outputs, [Task(family, problem, operands)])

    def save(self, args: NllArgs, outputs: Outputs) -> NllArgs:
        return args._replace(x=None, input_shape=args.x.shape, total_weight=outputs[1])  # type: ignore[arg-type]

    def backward(self, saved: NllArgs, grad: Tensor, wanted: Sequence[bool], run: Run) -> Outputs:
        return run(self, saved._replace(x=grad))

    def fallback(self, args: NllArgs) -> Outputs:
        is_mean = REDUCTIONS[args.reduction] == "mean"
        grad = args.x / args.total_weight if is_mean else args.x  # type: ignore[operator]
        classes, weights = shares(args.target, args.weight, args.ignore_index)
        values = (-grad * weights).where(args.target != args.ignore_index, 0).unsqueeze(1)
        return [grad.new_zeros(tuple(args.input_shape or ())).scatter(1, classes, values)]


NLL_LOSS = NllLoss(NllArgs)
