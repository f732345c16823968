"""A convolution's filter and bias with a neighbour folded in. They are made in fp32, in the graph,
so they follow the parameters and pass gradients back to them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def over_copies(weight: Tensor, factors: Sequence[int], groups: int) -> Tensor:
    """The transposed filter that does on an image what `weight` does on its nearest upsampling."""
    weight = weight.float().flip(list(range(2, weight.dim())))
    for later, factor in enumerate(reversed(factors)):
        if factor == 2:  # neighbouring taps meet the two copies of one pixel
            untouched = [0, 0] * later
            weight = F.pad(weight, [*untouched, 1, 0]) + F.pad(weight, [*untouched, 0, 1])
    return torch.unflatten(weight, 0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def norm_scale(variance: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    scale = (variance.float() + eps).rsqrt()
    return scale if weight is None else scale * weight


def scaled(weight: Tensor, scale: Tensor, transposed: bool, groups: int) -> Tensor:
    channels = (groups, 1, -1) if transposed else (groups, -1, 1)
    scale = scale.view(*channels, *[1] * (weight.dim() - 2))
    return (torch.unflatten(weight.clone(), 0, (groups, -1)) * scale).flatten(0, 1)


def shifted(bias: Tensor | None, mean: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    centred = (-mean.float() if bias is None else bias - mean.float()) * scale
    return centred if shift is None else centred + shift
