"""The named arguments of a norm and of its backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stridewise.core.recipe import Number
from stridewise.ops.common.epilogue import LEAKY_SLOPE

RMS_EPS = torch.finfo(torch.float32).eps  # PyTorch's default: that of the accumulator's dtype


class Norm(NamedTuple):
    """What a norm reduces over. With neither `groups` nor `sizes` it is a batch norm."""

    layout: str  # of its results: a rule of `ops/common/layouts.py`
    groups: int | None = None
    sizes: Sequence[int] | None = None  # of a layer or RMS norm's dimensions,
    first: int | None = None  # and where they start, if they are not the last
    centred: bool = True  # whether the mean is subtracted; False for an RMS norm
    frozen: bool = False  # whether the running statistics are used, as in eval mode

    def dims_of(self, x: Tensor) -> range:
        """The dimensions that a layer or RMS norm reduces."""
        count = len(self.sizes or ())
        first = x.dim() - count if self.first is None else self.first % x.dim()
        return range(first, first + count)


class NormArgs(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    norm: Norm
    eps: Number
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    momentum: Number = 0.0
    residual: Tensor | None = None
    alpha: Number = 1.0
    activation: str | None = None
    slope: float = LEAKY_SLOPE
    saves_stats: bool = False  # whether to give the mean and the rstd that were used
    # Whether to give a copy of x, for the backward pass to read. It is for the calls in which stock
    # saves a copy, so that the program may overwrite the input.
    saves_copy: bool = False
    known_mean: Tensor | None = None  # of x, if a convolution has fused the statistics
    known_variance: Tensor | None = None
    # Whether the backward pass reads the result in place of the residual, as stock's ReLU does. The
    # activation must be one that `shows_its_slope`.
    saves_output: bool = False
    into: Tensor | None = None  # in inference, a part of a larger tensor that takes the result


class NormGradArgs(NamedTuple):
    x: Tensor
    grad: Tensor
    weight: Tensor | None
    norm: Norm
    mean: Tensor | None
    var_or_rstd: Tensor | None  # the running variance if the norm is frozen
    wanted: Sequence[bool]  # of the gradients of x, the weight, the bias and the residual
    eps: Number = 0.0
    bias_dtype: torch.dtype | None = None
    bias: Tensor | None = None  # only an activation's derivative reads this and the residual
    residual: Tensor | None = None
    alpha: Number = 1.0
    activation: str | None = None
    slope: float = LEAKY_SLOPE
    from_output: bool = False  # whether `residual` holds the forward pass's result
    # Of a batch norm, if a convolution has fused them: the weight's and the bias's gradients.
    known_sums: Tensor | None = None

    @property
    def parameter_dtype(self) -> torch.dtype:
        return (self.bias_dtype or torch.float32) if self.weight is None else self.weight.dtype
