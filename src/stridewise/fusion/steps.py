"""The steps of a rewritten graph, each as its meaning in PyTorch's own ops.

The compile backend and `fuse` replace these by calls of our operators where that is faster. A step
takes any strides, and its result may have any. A graph holds named tuples as plain ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.ops.attention.signature import Options
from stridewise.ops.common.activations import finish
from stridewise.ops.common.epilogue import LEAKY_SLOPE
from stridewise.ops.conv.geometry import Geometry
from stridewise.ops.conv.stock import add_bias, stock_convolution
from stridewise.ops.pool.operator import POOL, PoolArgs, Window

Ints = Sequence[int]
PlainGeometry = tuple[Ints, Ints, Ints, bool, Ints, int, Ints | None]
PlainOptions = tuple[float, bool, float | None, bool, bool]
PlainWindow = tuple[Ints, Ints, Ints, Ints, bool, bool, int | None]


def convolution(
    *,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: PlainGeometry,
    dtype: torch.dtype,
    folded: bool = False,
    **epilogue: Any,
) -> Tensor:
    """A bias with two dimensions is a folded batch norm's table. `folded` says that stock's
    convolution would have read a tensor made from `x`. The epilogue is as `finish` takes it."""
    x, weight = x.to(dtype), weight.to(dtype)
    if bias is not None and bias.dim() == 2:
        y = add_bias(stock_convolution(x, weight, None, Geometry(*geometry)), bias)
    else:
        y = stock_convolution(
            x, weight, bias if bias is None else bias.to(dtype), Geometry(*geometry)
        )
    return finish(y, **epilogue)


def linear(*, x: Tensor, weight: Tensor, bias: Tensor | None, **epilogue: Any) -> Tensor:
    return finish(F.linear(x, weight, bias), **epilogue)


def norm(
    *,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int | None,
    eps: float,
    dtype: torch.dtype,
    running: Sequence[Tensor] = (),
    momentum: float = 0.0,
    **epilogue: Any,
) -> Tensor:
    """A group norm, or with no `groups` a batch norm that learns from the batch."""
    if groups:
        wide = next((t.dtype for t in (weight, bias) if t is not None), dtype)
        y = F.group_norm(x.to(wide), groups, weight, bias, eps)
    else:
        mean, variance = running or (None, None)
        y = F.batch_norm(x, mean, variance, weight, bias, True, momentum, eps)
    return finish(y.to(dtype), **epilogue)


def frozen_norm(
    *,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Sequence[Tensor],
    eps: float,
    **epilogue: Any,
) -> Tensor:
    return finish(
        F.batch_norm(x, running[0], running[1], weight, bias, False, 0.0, eps), **epilogue
    )


def rms_norm(
    *, x: Tensor, weight: Tensor | None, dim: int, eps: float, dtype: torch.dtype, **epilogue: Any
) -> Tensor:
    y = x.float() * (x.float().square().mean(dim, keepdim=True) + eps).rsqrt()
    if weight is not None:
        y = y * weight.reshape(-1, *[1] * (x.dim() - 1 - dim))
    return finish(y.to(dtype), **epilogue)


def gated(*, x: Tensor, gate: Tensor, activation: str, slope: float = LEAKY_SLOPE) -> Tensor:
    return x * finish(gate, activation=activation, slope=slope)


def attention(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: PlainOptions,
    dtype: torch.dtype,
) -> Tensor:
    given = Options(*options)
    return F.scaled_dot_product_attention(
        q, k, v, mask, 0.0, given.causal, scale=given.scale, enable_gqa=given.grouped
    )


def interpolate(
    *,
    x: Tensor,
    size: int | Ints | None,
    scale_factor: float | Sequence[float] | None,
    mode: str,
    align_corners: bool,
    dtype: torch.dtype,
) -> Tensor:
    return F.interpolate(x.to(dtype), size, scale_factor, mode, align_corners)


def pool(*, x: Tensor, maximum: bool, window: PlainWindow, output_size: Ints) -> Tensor:
    y, *_ = POOL.fallback(PoolArgs(x, x.dim() - 2, maximum, Window(*window), output_size))
    assert y is not None
    return y


NORMS = (norm, frozen_norm, rms_norm)
WITH_EPILOGUE = (convolution, linear, *NORMS)
ALL = (*WITH_EPILOGUE, gated, attention, interpolate, pool)
