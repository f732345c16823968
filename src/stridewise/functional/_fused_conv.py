"""A convolution with its epilogue, under autograd."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from stridewise.core import torch_api
from stridewise.functional._eligibility import choice_for
from stridewise.functional._epilogue import (
    FUSED_IN_TRAINING,
    activation_backward,
    finish,
    in_layout_of,
)
from stridewise.ops.conv import calls
from stridewise.ops.conv.prepare import ALWAYS, Geometry
from stridewise.ops.conv.stock import add_bias
from stridewise.runtime import settings
from stridewise.runtime.dispatch import tracing


def fused_conv(
    op: str,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    residual: Tensor | None,
    alpha: float,
    activation: str | None,
) -> Tensor:
    """The residual has the output's shape and dtype."""
    tensors = (x, w, bias, residual)
    if not torch_api.is_recording(*tensors):
        return forward(op, x, w, bias, geometry, residual, alpha, activation)
    fused = activation if activation in FUSED_IN_TRAINING else None
    y = _FusedConv.apply(*tensors, op, geometry, alpha, fused)
    return finish(y, None, 1, None if fused else activation)


def _evened(x: Tensor, geometry: Geometry) -> tuple[Tensor, tuple[Any, ...], list[int]]:
    """For stock, which pads both ends alike: its input, its settings, and what is left to pad.

    A transposed convolution's padding crops its output, which happens afterwards.
    """
    if geometry.padding_after is None:
        return x, geometry[:6], []
    pairs = list(zip(geometry.padding, geometry.padding_after, strict=True))
    rest = [side - min(pair) for pair in pairs[::-1] for side in pair]
    even = geometry._replace(padding=[min(pair) for pair in pairs])[:6]
    return x if geometry.transposed else pad(x, rest), even, rest


def stock_convolution(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    x, even, rest = _evened(x, geometry)
    y = torch.convolution(x, w, bias, *even)
    return pad(y, [-side for side in rest]) if rest and geometry.transposed else y


def stock_backward(
    grad: Tensor, x: Tensor, w: Tensor, geometry: Geometry, mask: Sequence[bool]
) -> Sequence[Tensor | None]:
    x, even, rest = _evened(x, geometry)
    grad = pad(grad, rest) if rest and geometry.transposed else grad
    dx, *others = torch.ops.aten.convolution_backward(grad, x, w, grad.shape[1:2], *even, mask)
    cropped = rest and mask[0] and not geometry.transposed
    return pad(dx, [-side for side in rest]) if cropped else dx, *others


def forward(
    op: str,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    residual: Tensor | None,
    alpha: float,
    activation: str | None,
    keep: int = True,
) -> Tensor:
    y = calls.convolution(
        op, choice_for("conv"), x, w, bias, geometry, residual, alpha, activation, keep
    )
    if not isinstance(y, str):
        return y
    if settings.active is None or geometry.padding_after:  # or else the hook records it
        tracing.decline(op, "conv", y)
    if keep == ALWAYS and bias is not None and bias.dim() == 2:
        y = add_bias(stock_convolution(x, w, None, geometry), bias)
    else:
        y = stock_convolution(x, w, bias, geometry)
    return in_layout_of(x, finish(y, residual, alpha, activation))


class _FusedConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        op: str,
        geometry: Geometry,
        alpha: float,
        activation: str | None,
    ) -> Tensor:
        y = forward(op, x, w, bias, geometry, residual, alpha, activation)
        ctx.save_for_backward(x, w, y if activation else None)
        ctx.settings = geometry, alpha, activation
        return y

    @staticmethod
    @torch_api.ignoring_subclasses
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, w, y), (geometry, alpha, activation) = ctx.saved_tensors, ctx.settings
        if activation:
            grad = activation_backward(grad, y, activation)
        stock = functools.partial(stock_backward, grad, x, w, geometry)
        mask = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled() or not torch_api.are_plain(grad):
            gradients = stock(mask)  # differentiable in its turn
        else:
            gradients = calls.convolution_backward(
                choice_for("conv"), grad, x, w, geometry, mask, stock, keep=True
            )
        residual_grad = (grad if alpha == 1 else alpha * grad) if ctx.needs_input_grad[3] else None
        wanted = [g if asked else None for g, asked in zip(gradients, mask, strict=True)]
        return *wanted, residual_grad, None, None, None, None
