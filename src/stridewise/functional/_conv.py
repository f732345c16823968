"""The six convolutions, with the arguments of `torch.nn.functional`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.core.tensors import fits
from stridewise.functional._eligibility import autocast, may_be_ours, recomputable
from stridewise.functional._epilogue import check_epilogue, finish
from stridewise.functional._fused_conv import fused_conv, stock_convolution
from stridewise.ops.conv.prepare import Geometry
from stridewise.ops.conv.shapes import output_shape

Size = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]  # an axis may have a pair: before, and after


def _plain(rank: int) -> Callable[..., Tensor]:
    name = f"conv{rank}d"

    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Size = 1,
        padding: Padding = 0,
        dilation: Size = 1,
        groups: int = 1,
        *,
        residual: Tensor | None = None,
        alpha: float = 1.0,
        activation: str | None = None,
    ) -> Tensor:
        def stock() -> Tensor:
            return getattr(torch, name)(input, weight, bias, stride, padding, dilation, groups)  # type: ignore[no-any-return]

        sizes = (stride, padding, dilation, 0)
        return _run(
            name, rank, stock, input, weight, bias, sizes, groups, residual, alpha, activation
        )

    return _named(conv, name)


def _transposed(rank: int) -> Callable[..., Tensor]:
    name = f"conv_transpose{rank}d"

    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Size = 1,
        padding: Padding = 0,
        output_padding: Size = 0,
        groups: int = 1,
        dilation: Size = 1,
        *,
        residual: Tensor | None = None,
        alpha: float = 1.0,
        activation: str | None = None,
    ) -> Tensor:
        def stock() -> Tensor:
            arguments = (stride, padding, output_padding, groups, dilation)
            return getattr(torch, name)(input, weight, bias, *arguments)  # type: ignore[no-any-return]

        sizes = (stride, padding, dilation, output_padding)
        return _run(
            name, rank, stock, input, weight, bias, sizes, groups, residual, alpha, activation
        )

    return _named(conv, name)


def _named(function: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = (
        f"`activation(torch.nn.functional.{name}(...) + alpha * residual)` in one kernel.\n\n"
        '`activation` is "relu", "leaky_relu" (slope 0.01), "silu", "gelu" or None.\n'
        "`padding` may have a pair (before, after) for an axis, as in `padding=[(2, 0)]`."
    )
    return recomputable("conv")(function)


def _run(
    name: str,
    rank: int,
    stock: Callable[[], Tensor],
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    sizes: tuple[Padding, ...],
    groups: int,
    residual: Tensor | None,
    alpha: float,
    activation: str | None,
) -> Tensor:
    check_epilogue(alpha, activation)
    if isinstance(sizes[1], tuple | list) and any(isinstance(p, tuple | list) for p in sizes[1]):
        stock = _stock_with_pairs(name, rank, x, w, bias, sizes, groups)
    if not may_be_ours(x, w, bias, residual):
        return finish(stock(), residual, alpha, activation)
    unbatched = x.dim() == rank + 1
    x = x.unsqueeze(0) if unbatched else x
    try:
        geometry = geometry_of(rank, w, "transpose" in name, sizes, groups)
        shape = output_shape(x.shape, w.shape, *geometry)
    except (ValueError, TypeError):
        return finish(stock(), residual, alpha, activation)  # which raises PyTorch's own error
    x, w, bias = autocast(x, w, bias)
    if any(t is not None and t.dtype != x.dtype for t in (w, bias)):
        return finish(stock(), residual, alpha, activation)

    if residual is None:
        alpha = 1.0
    if residual is None or (not isinstance(alpha, Tensor) and fits(residual, shape[unbatched:], x)):
        residual = residual if residual is None else residual.expand(shape)
        y = fused_conv(name, x, w, bias, geometry, residual, alpha, activation)
        return y.squeeze(0) if unbatched else y
    y = fused_conv(name, x, w, bias, geometry, None, 1.0, None)
    return finish(y.squeeze(0) if unbatched else y, residual, alpha, activation)


def geometry_of(
    rank: int, w: Tensor, transposed: bool, sizes: tuple[Padding, ...], groups: int
) -> Geometry:
    """`sizes` has the stride, padding, dilation and output padding, as the caller gave them.

    Raises `TypeError` for what only PyTorch's own op can judge.
    """

    def expanded(size: Any) -> tuple[int, ...]:
        values = tuple(size) if isinstance(size, tuple | list) else (size,)
        if w.dim() != rank + 2 or any(type(value) is not int for value in (*values, groups)):
            raise TypeError("a convolution's settings must be integers, and its weight of its rank")
        return values * rank if len(values) == 1 else values

    stride, dilation, extra = expanded(sizes[0]), expanded(sizes[2]), expanded(sizes[3])
    padding = 0 if sizes[1] == "valid" and not transposed else sizes[1]
    if padding == "same" and not transposed and max(stride) == 1:
        totals = [d * (n - 1) for d, n in zip(dilation, w.shape[2:], strict=True)]
        padding = [(total // 2, total - total // 2) for total in totals]
    sides: tuple[Any, ...] = (padding, padding)
    if isinstance(padding, tuple | list) and padding:
        pairs = [p if isinstance(p, tuple | list) else (p, p) for p in padding]
        if any(len(pair) != 2 for pair in pairs):
            raise ValueError(f"padding {padding} has a pair that is not (before, after)")
        sides = tuple(zip(*pairs, strict=True))
    before, after = map(expanded, sides)
    geometry = Geometry(stride, before, dilation, transposed, extra, groups)
    return geometry if before == after else geometry._replace(padding_after=after)


def _stock_with_pairs(
    name: str,
    rank: int,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    sizes: tuple[Padding, ...],
    groups: int,
) -> Callable[[], Tensor]:
    """PyTorch's op knows no such padding, so the errors are our own."""
    geometry = geometry_of(rank, w, "transpose" in name, sizes, groups)
    unbatched = x.dim() == rank + 1
    batch = x.unsqueeze(0) if unbatched else x
    output_shape(batch.shape, w.shape, *geometry)  # raises if they do not fit

    def stock() -> Tensor:
        y = stock_convolution(batch, w, bias, geometry)
        return y.squeeze(0) if unbatched else y

    return stock


conv1d, conv2d, conv3d = map(_plain, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))
