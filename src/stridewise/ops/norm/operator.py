"""Every norm as one operator, and its backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from stridewise.core.errors import require, require_valid
from stridewise.device.arch import Arch
from stridewise.ops.common.fused import residual_gradient
from stridewise.ops.norm import arguments as slots
from stridewise.ops.norm import fallback
from stridewise.ops.norm.arguments import BACKWARD, FORWARD, Options
from stridewise.ops.norm.family import family
from stridewise.ops.norm.operands import NormOperands
from stridewise.ops.norm.signature import Norm, NormArgs, NormGradArgs
from stridewise.runtime.dispatch import autograd
from stridewise.runtime.dispatch.autograd import Differentiable, Run
from stridewise.runtime.dispatch.operator import Call, Explicit, as_number
from stridewise.runtime.launch.plan import Outputs
from stridewise.runtime.settings import Choice


def _options(args: NormArgs | NormGradArgs, scaled: bool) -> Options:
    return Options(
        eps=as_number(args.eps),
        alpha=as_number(args.alpha) if scaled else 1.0,
        activation=args.activation,
        slope=args.slope,
        centred=args.norm.centred,
        frozen=args.norm.frozen,
    )


class Normalisation(Differentiable[NormArgs, NormGradArgs]):
    """Gives the result and, if they are asked for, the mean, the rstd and a copy of the input."""

    family = family
    inputs = ("x", "weight", "bias", "residual")
    scalars: ClassVar = {"eps": (), "momentum": (), "alpha": ()}
    fallback = staticmethod(fallback.forward)

    def describe(self, args: NormArgs, arch: Arch) -> Call:
        operands, mean, variance, norm = (
            NormOperands(args),
            args.running_mean,
            args.running_var,
            args.norm,
        )
        complete = (mean is None) == (variance is None) and not (norm.frozen and mean is None)
        require_valid(complete, "a running statistic is missing")
        operands.statistic(slots.MEAN, mean)
        operands.statistic(slots.VAR_OR_RSTD, variance)
        operands.statistic(slots.KNOWN_MEAN, args.known_mean)
        operands.statistic(slots.KNOWN_VARIANCE, args.known_variance)
        options = _options(args, args.residual is not None)
        if mean is not None and variance is not None and not norm.frozen:
            overlap = mean.numel() > 1 and 0 in (mean.stride(0), variance.stride(0))
            require(not overlap, "the running statistics overlap")
            require(args.x.numel() > mean.numel(), "there is one value a channel to learn from")
            operands.statistic(slots.NEW_MEAN, mean)
            operands.statistic(slots.NEW_VARIANCE, variance)
            options = options._replace(momentum=as_number(args.momentum))
        operands.activation(slots.Y, args.into)
        outputs = [
            operands.new_activation(slots.Y) if args.into is None else None,
            operands.new_statistic(slots.SAVED_MEAN) if args.saves_stats and norm.centred else None,
            operands.new_statistic(slots.SAVED_RSTD) if args.saves_stats else None,
            operands.new_activation(slots.X_COPY) if args.saves_copy else None,
        ]
        return Call(outputs, [operands.task(FORWARD, options)])

    def copy_of_input(self, outputs: Outputs) -> Tensor | None:
        return outputs[-1]

    def save(self, args: NormArgs, outputs: Outputs) -> NormGradArgs:
        y, mean, rstd, copy = outputs
        stats = (args.running_mean, args.running_var) if args.norm.frozen else (mean, rstd)
        return NormGradArgs(
            args.x if copy is None else copy,
            None,  # type: ignore[arg-type]
            args.weight,
            args.norm,
            *stats,
            wanted=(),
            eps=args.eps,
            bias_dtype=None if args.bias is None else args.bias.dtype,
            bias=args.bias if args.activation else None,
            residual=y if args.saves_output else args.residual if args.activation else None,
            from_output=args.saves_output,
            alpha=args.alpha,
            activation=args.activation,
            slope=args.slope,
        )

    def backward(
        self, saved: NormGradArgs, grad: Tensor, wanted: Sequence[bool], run: Run
    ) -> Outputs:
        *own, of_residual = wanted
        if saved.activation:
            return run(NORM_BACKWARD, saved._replace(grad=grad, wanted=tuple(wanted)))
        args = saved._replace(grad=grad, wanted=(*own, False))
        dx, dw, db, _ = run(NORM_BACKWARD, args) if any(own) else [None] * len(wanted)
        return dx, dw, db, residual_gradient(grad, saved.alpha, of_residual)


class NormBackward(Explicit[NormGradArgs]):
    family = family
    # A residual that is not scaled has launches of its own.
    scalars: ClassVar = {"eps": (), "alpha": (1,)}
    fallback = staticmethod(fallback.backward)

    def describe(self, args: NormGradArgs, arch: Arch) -> Call:
        operands, (of_x, of_weight, of_bias, of_residual) = NormOperands(args), args.wanted
        complete = args.var_or_rstd is not None and (args.mean is not None or not args.norm.centred)
        require(complete and any(args.wanted), "a statistic is missing, or no gradient is wanted")
        operands.statistic(slots.MEAN, args.mean)
        operands.statistic(slots.VAR_OR_RSTD, args.var_or_rstd)
        operands.activation(slots.GRAD, args.grad)
        outputs = [
            operands.new_activation(slots.DX) if of_x else None,
            operands.new_parameter(slots.D_WEIGHT, args.parameter_dtype) if of_weight else None,
            operands.new_parameter(slots.D_BIAS, args.parameter_dtype) if of_bias else None,
            operands.new_activation(slots.D_RESIDUAL) if of_residual else None,
        ]
        scaled = of_residual or args.residual is not None
        options = _options(args, scaled)._replace(from_output=args.from_output)
        shifts = {}
        if (sums := args.known_sums) is not None:
            is_batch_norm = (
                args.norm[1:] == Norm(args.norm.layout)[1:] and of_x and not args.activation
            )
            require(is_batch_norm and sums.is_contiguous(), "known sums serve a batch norm's input")
            for slot, row in zip((slots.KNOWN_MEAN, slots.KNOWN_VARIANCE), sums, strict=True):
                operands.statistic(slot, row)
                operands.tensors[slot], shifts[slot] = sums, row.data_ptr() - sums.data_ptr()
        return Call(outputs, [operands.task(BACKWARD, options)._replace(shifts=shifts)])


NORM, NORM_BACKWARD = Normalisation(NormArgs), NormBackward(NormGradArgs)


def normalise(op: str, args: NormArgs, choice: Choice) -> Tensor:
    """A norm above autograd. Raises `Unsupported` if it is not ours."""
    running = (args.running_mean, args.running_var)
    learnt = any(t is not None and t.requires_grad for t in running)
    require(not learnt, "the running statistics want a gradient")
    recording = NORM.is_recording(args)
    saves_stats, saves_copy = recording and not args.norm.frozen, recording and args.saves_copy
    args = args._replace(saves_stats=saves_stats, saves_copy=saves_copy)
    return autograd.attempt(NORM, op, args, choice)


def instance_norm(op: str, args: NormArgs, choice: Choice) -> Tensor:
    """As `normalise`. Each sample updates a copy of the running statistics, and the copies are then
    averaged."""
    x, mean, variance, frozen = args.x, args.running_mean, args.running_var, args.norm.frozen
    require_valid(x.dim() > 2, "the input has no pixels")
    args = args._replace(norm=args.norm._replace(groups=None if frozen else x.shape[1]))
    if mean is None or variance is None or (frozen and not torch.is_grad_enabled()):
        return normalise(op, args, choice)
    if frozen:  # a backward pass must not see a later update
        return normalise(
            op, args._replace(running_mean=mean.clone(), running_var=variance.clone()), choice
        )
    fits = mean.shape == variance.shape == x.shape[1:2]
    require_valid(fits, "the running statistics do not have one value a channel")
    means, variances = mean.detach().repeat(len(x)), variance.detach().repeat(len(x))
    y = normalise(op, args._replace(running_mean=means, running_var=variances), choice)
    for statistic, copies in ((mean, means), (variance, variances)):
        statistic.data.copy_(copies.view(len(x), -1).mean(0))
    return y
