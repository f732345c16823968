"""A convolution with its epilogue, under autograd."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from stridewise.functional.epilogue import (
    FUSED_IN_TRAINING,
    activation_backward,
    finish,
    in_layout_of,
)
from stridewise.ops.conv import calls
from stridewise.ops.conv.prepare import Geometry
from stridewise.ops.families import selection
from stridewise.runtime import settings, torch_api, tracing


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
    if not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)):
        return _forward(op, x, w, bias, geometry, residual, alpha, activation)
    fused = activation if activation in FUSED_IN_TRAINING else None
    y = _FusedConv.apply(*tensors, op, geometry, alpha, fused)
    return finish(y, None, 1, None if fused else activation)


def _choice() -> settings.Choice:
    return settings.choices.get("conv") or selection.choice("conv")


def _forward(
    op: str,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    residual: Tensor | None,
    alpha: float,
    activation: str | None,
) -> Tensor:
    y = calls.convolution(
        op, _choice(), x, w, bias, geometry, residual, alpha, activation, keep=True
    )
    if not isinstance(y, str):
        return y
    if settings.active is None:  # or else the hook records it
        tracing.decline(op, "conv", y)
    y = torch.convolution(x, w, bias, *geometry)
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
        y = _forward(op, x, w, bias, geometry, residual, alpha, activation)
        ctx.save_for_backward(x, w, y if activation else None)
        ctx.settings = geometry, alpha, activation
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, w, y), (geometry, alpha, activation) = ctx.saved_tensors, ctx.settings
        if activation:
            grad = activation_backward(grad, y, activation)
        stock = functools.partial(
            torch.ops.aten.convolution_backward, grad, x, w, grad.shape[1:2], *geometry
        )
        mask = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled() or not torch_api.are_plain(grad):
            gradients = stock(mask)  # differentiable in its turn
        else:
            gradients = calls.convolution_backward(
                _choice(), grad, x, w, geometry, mask, stock, keep=True
            )
        residual_grad = (grad if alpha == 1 else alpha * grad) if ctx.needs_input_grad[3] else None
        wanted = [g if asked else None for g, asked in zip(gradients, mask, strict=True)]
        return *wanted, residual_grad, None, None, None, None
