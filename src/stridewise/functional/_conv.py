"""The six convolutions, with the arguments of `torch.nn.functional`."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from stridewise.functional._eligibility import autocast, dispatched, may_be_ours
from stridewise.functional._epilogue import ACTIVATION_DOC, Activation, EpilogueArgs, epilogue_of
from stridewise.ops.common.layouts import KEPT
from stridewise.ops.conv.geometry import Padding, Settings, Size, geometry_of, output_shape
from stridewise.ops.conv.operator import CONVOLUTION, ConvArgs
from stridewise.ops.conv.stock import stock_convolution
from stridewise.ops.families import choice_for
from stridewise.runtime.dispatch import autograd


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
        activation: Activation = None,
    ) -> Tensor:
        given = Settings(rank, stride, padding, dilation, groups)
        return _run(name, input, weight, bias, given, epilogue_of(residual, alpha, activation))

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
        activation: Activation = None,
    ) -> Tensor:
        given = Settings(rank, stride, padding, dilation, groups, True, output_padding)
        return _run(name, input, weight, bias, given, epilogue_of(residual, alpha, activation))

    return _named(conv, name)


def _named(function: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = (
        f"`activation(torch.nn.functional.{name}(...) + alpha * residual)` in one kernel.\n\n"
        f"{ACTIVATION_DOC}\n"
        "`padding` may have a pair (before, after) for an axis, as in `padding=[(2, 0)]`."
    )
    return dispatched("conv")(function)


def _run(
    name: str, x: Tensor, w: Tensor, bias: Tensor | None, given: Settings, epilogue: EpilogueArgs
) -> Tensor:
    def stock() -> Tensor:
        return epilogue.after(_stock(name, x, w, bias, given))

    if not may_be_ours(x, w, bias, epilogue.residual):
        return stock()
    unbatched = x.dim() == given.rank + 1
    batch = x.unsqueeze(0) if unbatched else x
    try:
        geometry = geometry_of(w, given)
        shape = output_shape(batch.shape, w.shape, geometry)
    except (ValueError, TypeError):
        return stock()  # which raises the error
    args = ConvArgs(*autocast(batch, w, bias), geometry, KEPT)
    if any(t is not None and t.dtype != args.x.dtype for t in (args.w, args.bias)):
        return stock()
    run = functools.partial(
        autograd.call, CONVOLUTION, name, "convolution_backward", choice_for("conv")
    )
    y = epilogue.fused_into(run, args, shape)
    keeps_batch = any(isinstance(t, Tensor) and t.dim() > x.dim() for t in epilogue)
    return y.squeeze(0) if unbatched and not keeps_batch else y


def _stock(name: str, x: Tensor, w: Tensor, bias: Tensor | None, given: Settings) -> Tensor:
    rank, stride, padding, dilation, groups, transposed, extra = given
    if not (
        isinstance(padding, tuple | list) and any(isinstance(p, tuple | list) for p in padding)
    ):
        rest = (extra, groups, dilation) if transposed else (dilation, groups)
        return getattr(torch, name)(x, w, bias, stride, padding, *rest)  # type: ignore[no-any-return]
    # PyTorch's op knows no such padding, so the errors are our own.
    geometry, unbatched = geometry_of(w, given), x.dim() == rank + 1
    batch = x.unsqueeze(0) if unbatched else x
    output_shape(batch.shape, w.shape, geometry)
    y = stock_convolution(batch, w, bias, geometry)
    return y.squeeze(0) if unbatched else y


conv1d, conv2d, conv3d = map(_plain, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))
