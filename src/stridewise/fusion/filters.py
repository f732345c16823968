"""A step's weight and bias with a neighbour folded in. They are made in fp32, in the graph, so
they follow the parameters and pass gradients back to them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor


def over_copies(weight: Tensor, factors: Sequence[int], groups: int) -> Tensor:
    """The transposed filter that does on an image what `weight` does on its nearest upsampling."""
    taps = weight.shape[2:]
    flipped = weight.flip(list(range(2, weight.dim())))
    if flipped.requires_grad:  # its gradients are summed too
        flipped = flipped.float()
    longer = [n + factor - 1 for n, factor in zip(taps, factors, strict=True)]
    total = weight.new_zeros([*weight.shape[:2], *longer], dtype=torch.float32)
    # Neighbouring taps meet the two copies of one pixel. In place, the sum needs no temporaries.
    for starts in itertools.product(*map(range, factors)):
        window = total
        for dim, (start, count) in enumerate(zip(starts, taps, strict=True), 2):
            window = window.narrow(dim, start, count)
        window.add_(flipped)
    return torch.unflatten(total, 0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def shift_and_scale(
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    shift: Tensor | None,
    eps: float,
) -> Tensor:
    """A convolution's bias and the batch norm after it, as the table that an epilogue takes."""
    scale = (variance.float() + eps).rsqrt()
    scale = scale if weight is None else scale * weight
    total = (-mean.float() if bias is None else bias - mean.float()) * scale
    return torch.stack([total if shift is None else total + shift, scale], 1).float()


def table_of(bias: Tensor | None, scale: Tensor, shift: Tensor) -> Tensor:
    """The same table, for a scale and a shift that the program has computed."""
    scale, shift = scale.flatten().float(), shift.flatten().float()
    return torch.stack([shift if bias is None else shift + bias * scale, scale], 1)


def scaled(weight: Tensor, factor: float) -> Tensor:
    return weight.float() * factor


def input_channels(weight: Tensor, start: int, count: int) -> Tensor:
    return weight.narrow(1, start, count)
