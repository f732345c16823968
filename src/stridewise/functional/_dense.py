"""A linear layer with its epilogue, under autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.tensors import fits
from stridewise.functional._eligibility import autocast, choice_for, may_be_ours, recomputable
from stridewise.functional._epilogue import (
    FUSED_IN_TRAINING,
    activation_backward,
    check_epilogue,
    finish,
)
from stridewise.ops.gemm.prepare import product
from stridewise.runtime import settings
from stridewise.runtime.dispatch import tracing
from stridewise.runtime.dispatch.calls import run


@recomputable("gemm")
def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
) -> Tensor:
    """`activation(torch.nn.functional.linear(...) + alpha * residual)` in one kernel.

    `activation` is "relu", "leaky_relu" (slope 0.01), "silu", "gelu" or None.
    """
    check_epilogue(alpha, activation)
    if not (may_be_ours(input, weight, bias, residual) and _is_layer(input, weight, bias)):
        return finish(torch.nn.functional.linear(input, weight, bias), residual, alpha, activation)
    x, w, bias = autocast(input, weight, bias)
    shape = (*x.shape[:-1], w.shape[0])
    if residual is not None and (isinstance(alpha, Tensor) or not fits(residual, shape, x)):
        return finish(linear(x, w, bias), residual, alpha, activation)
    alpha = 1.0 if residual is None else alpha
    tensors = (x, w, bias, residual)
    if not torch_api.is_recording(*tensors):
        return _forward(*tensors, alpha, activation)
    fused = activation if activation in FUSED_IN_TRAINING else None
    y = _FusedLinear.apply(*tensors, alpha, fused)
    return finish(y, None, 1, None if fused else activation)


def _is_layer(x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
    if not (x.dim() and x.numel() and w.dim() == 2 and w.numel() and x.shape[-1] == w.shape[1]):
        return False
    return bias is None or bias.shape == w.shape[:1]


def _as_matrices(*tensors: Tensor) -> list[Tensor] | None:
    """Views as one matrix each, or else as batches of matrices."""
    for kept in (1, 2):
        try:
            return [t.view(-1, *t.shape[-kept:]) for t in tensors]
        except RuntimeError:
            continue
    return None


def _forward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    alpha: float,
    activation: str | None,
) -> Tensor:
    shape = (*x.shape[:-1], w.shape[0])
    made: Tensor | str = "the leading dimensions cannot be walked as a batch of matrices"
    walked = (x,) if residual is None else (x, residual.expand(shape))
    if views := _as_matrices(*walked):
        left, added = views[0], None if residual is None else views[1]
        right = w.t().expand(*left.shape[:-2], -1, -1)
        made = _multiply("linear", left, right, bias, added, alpha, activation, shape)
    if not isinstance(made, str):
        return made
    if settings.active is None:  # or else the hook records it
        tracing.decline("linear", "gemm", made)
    y = finish(torch.nn.functional.linear(x, w, bias), residual, alpha, activation)
    return y.detach()  # `linear` may give a view, which a Function must not return


def _multiply(
    op: str,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
    shape: tuple[int, ...] | None = None,
) -> Tensor | str:
    tf32 = left.dtype is torch.float32 and torch_api.matmul_may_use_tf32()
    options = (left.dim(), 1, alpha, activation, tf32, shape)
    made = run(op, choice_for("gemm"), product, (left, right, bias, residual), options)
    return made if type(made) is str else made[0]


def _rows(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1])
    if tracing.open_traces and torch_api.are_plain(tensor) and rows.data_ptr() != tensor.data_ptr():
        tracing.decline("copy", "layout", "one stride cannot walk the rows", copies=1)
    return rows


def _gradient(left: Tensor, right: Tensor) -> Tensor:
    if torch.is_grad_enabled() or not torch_api.are_plain(left, right):
        return left @ right  # differentiable in its turn
    made = _multiply("linear_backward", left, right)
    if not isinstance(made, str):
        return made
    if settings.active is None:
        tracing.decline("linear_backward", "gemm", made)
    return left @ right


class _FusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        alpha: float,
        activation: str | None,
    ) -> Tensor:
        y = _forward(x, w, bias, residual, alpha, activation)
        ctx.save_for_backward(x, w, y if activation else None)
        ctx.settings = alpha, activation
        return y

    @staticmethod
    @torch_api.ignoring_subclasses
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, w, y), (alpha, activation) = ctx.saved_tensors, ctx.settings
        wanted = ctx.needs_input_grad
        if activation:
            grad = activation_backward(grad, y, activation)
        rows = _rows(grad)
        return (
            _gradient(rows, w).view(x.shape) if wanted[0] else None,
            _gradient(rows.t(), _rows(x)) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
            (grad if alpha == 1 else alpha * grad) if wanted[3] else None,
            None,
            None,
        )
