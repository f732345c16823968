"""The norms in PyTorch's elementary ops, in fp32 or wider."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from stridewise.ops.common.activations import ACTIVATIONS, finish
from stridewise.ops.norm.signature import NormArgs, NormGradArgs
from stridewise.runtime.launch.plan import Outputs


class _Normalised(NamedTuple):
    """With the channels of a group norm cut into [group, channel of it]."""

    values: Tensor
    mean: Tensor
    variance: Tensor
    rstd: Tensor
    dims: list[int]  # those that were reduced


def _parameter_shape(args: NormArgs | NormGradArgs) -> tuple[int, ...]:
    """The shape in which a weight or a bias broadcasts against the input."""
    x, norm = args.x, args.norm
    if norm.sizes is None:
        return (x.shape[1], *[1] * (x.dim() - 2))
    return (*norm.sizes, *[1] * (x.dim() - norm.dims_of(x).stop))


def _normalised(
    args: NormArgs | NormGradArgs, mean: Tensor | None, variance: Tensor | None
) -> _Normalised:
    """Only a frozen norm reads the given statistics. Any other computes them, also in its backward
    pass, so that a double backward sees how they depend on the input."""
    norm, x = args.norm, args.x.to(torch.promote_types(args.x.dtype, torch.float32))
    dims = [0, *range(2, x.dim())] if norm.sizes is None else list(norm.dims_of(x))
    if norm.groups is not None:
        x, dims = x.unflatten(1, (norm.groups, -1)), list(range(2, x.dim() + 1))
    if norm.frozen and mean is not None and variance is not None:
        mean, variance = (t.reshape(_parameter_shape(args)).to(x.dtype) for t in (mean, variance))
    elif norm.centred:
        variance, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
    else:
        variance, mean = x.square().mean(dims, keepdim=True), x.new_zeros(())
    rstd = (variance + float(args.eps)).rsqrt()
    return _Normalised((x - mean) * rstd, mean, variance, rstd, dims)


def _before_activation(args: NormArgs | NormGradArgs, normalised: Tensor) -> Tensor:
    y, shape = normalised.reshape(args.x.shape), _parameter_shape(args)
    y = y if args.weight is None else y * args.weight.reshape(shape)
    y = y if args.bias is None else y + args.bias.reshape(shape)
    return finish(y, args.residual, float(args.alpha))


def forward(args: NormArgs) -> Outputs:
    x, norm = args.x, args.norm
    values, mean, variance, rstd, dims = _normalised(args, args.running_mean, args.running_var)
    if args.running_mean is not None and args.running_var is not None and not norm.frozen:
        count = x.numel() // mean.numel()
        for old, new in (
            (args.running_mean, mean),
            (args.running_var, variance * count / (count - 1)),
        ):
            old.copy_(old.to(new.dtype).lerp(new.flatten(), float(args.momentum)))
    y = finish(_before_activation(args, values), activation=args.activation, slope=args.slope)
    if norm.sizes is None and not norm.frozen:
        mean, rstd = mean.squeeze(dims), rstd.squeeze(dims)
    if args.into is not None:
        args.into.copy_(y)
    return (
        y.to(x.dtype) if args.into is None else None,
        mean if args.saves_stats and norm.centred else None,
        rstd if args.saves_stats else None,
        x.clone() if args.saves_copy else None,
    )


def backward(args: NormGradArgs) -> Outputs:
    x, norm, shape = args.x, args.norm, _parameter_shape(args)
    values, _, _, rstd, dims = _normalised(args, args.mean, args.var_or_rstd)
    grad, (of_x, of_weight, of_bias, of_residual) = args.grad.to(values.dtype), args.wanted
    if args.activation:
        saved = args.residual if args.from_output else None
        before = _before_activation(args, values) if saved is None else saved.to(grad.dtype)
        grad = ACTIVATIONS[args.activation].backward(grad, before, args.slope)
    dx = weighted = (grad if args.weight is None else grad * args.weight.reshape(shape)).reshape(
        values.shape
    )
    if of_x and not norm.frozen:
        dx = dx - values * (weighted * values).mean(dims, keepdim=True)
        dx = dx - weighted.mean(dims, keepdim=True) if norm.centred else dx

    def summed(terms: Tensor) -> Tensor:
        return terms.sum_to_size(shape).reshape(norm.sizes or shape[:1]).to(args.parameter_dtype)

    return (
        (dx * rstd).reshape(x.shape).to(x.dtype) if of_x else None,
        summed(grad * values.reshape(x.shape)) if of_weight else None,
        summed(grad) if of_bias else None,
        (float(args.alpha) * grad).to(x.dtype) if of_residual else None,
    )
