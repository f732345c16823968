"""What a rewritten graph calls. These are traced, so all that they do in PyTorch's own ops is
Inductor's to fuse. Each takes any strides, and a convolution or norm gives channels-last.

Inference takes no view of an operand: PyTorch 2.11 cannot trace that under `inference_mode`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.compiler import operators
from stridewise.core.tensors import unexpanded
from stridewise.functional._epilogue import FUSED_IN_TRAINING, activation_backward, finish
from stridewise.functional._fused_conv import stock_convolution
from stridewise.ops.conv.prepare import Geometry
from stridewise.ops.conv.stock import add_bias


def in_order(x: Tensor, order: list[int]) -> Tensor:
    """Dense, with its dimensions in that order, from the outermost."""
    target = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)
    return x if target.stride() == x.stride() else target.copy_(x)


def _last(tensor: Any, dtype: torch.dtype) -> Any:
    """Slices of a channels-last tensor are read in place."""
    if tensor is None:
        return None
    tensor = tensor.to(dtype)
    return tensor if tensor.stride(1) == 1 else in_order(tensor, [0, *range(2, tensor.dim()), 1])


def _copy_to_save(tensor: Tensor | None) -> Tensor | None:
    """Stock would not have saved this operand, so the program is free to overwrite it. If it does
    not, Inductor drops the copy."""
    return None if tensor is None else unexpanded(tensor).clone().expand(tensor.shape)


def _spread(made: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    left = iter(made)
    return [next(left) if is_wanted else None for is_wanted in wanted]


def _recording(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def convolution(
    *,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Sequence[Any],
    dtype: torch.dtype,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
    folded: bool = False,
    ours: bool = True,
) -> Tensor:
    """`folded` says that stock's convolution would have read a tensor made from `x`. If the forward
    pass is not `ours`, each gradient still may be."""
    x, weight, residual = (_last(t, dtype) for t in (x, weight, residual))
    geometry = Geometry(*geometry)
    if bias is not None and bias.dim() == 1:  # a folded batch norm's table stays in fp32
        bias = bias.to(dtype)
    if ours and not _recording(x, weight, bias, residual):
        return operators.convolution(x, weight, bias, residual, *geometry, alpha, activation)  # type: ignore[no-any-return]
    settings = (geometry, folded and _recording(x, weight), ours)
    if not ours:
        y = _Convolution.apply(x, weight, None, None, 1.0, None, settings)
        y = y if bias is None else add_bias(y, bias.clone())
        return finish(y, residual, alpha, activation)
    fused = activation if activation in FUSED_IN_TRAINING else None
    y = _Convolution.apply(x, weight, bias, residual, alpha, fused, settings)
    return finish(y, None, 1.0, None if fused else activation)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, *rest: Any) -> Any:
        bias, residual, alpha, activation, (geometry, folded, ours) = rest
        if ours:
            y = operators.convolution(x, w, bias, residual, *geometry, alpha, activation)
        else:
            y = stock_convolution(x, w, None, geometry)
        ctx.save_for_backward(
            _copy_to_save(x) if folded else x, w, _copy_to_save(y if activation else None)
        )
        ctx.settings = geometry, alpha, activation
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, w, y), (geometry, alpha, activation) = ctx.saved_tensors, ctx.settings
        grad = _last(activation_backward(grad, y, activation) if activation else grad, x.dtype)
        wanted = ctx.needs_input_grad[:3]
        made = operators.convolution_backward(grad, x, w, *geometry, wanted) if any(wanted) else ()
        passed = (grad if alpha == 1 else alpha * grad) if ctx.needs_input_grad[3] else None
        return *_spread(made, wanted), passed, None, None, None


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
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
) -> Tensor:
    """A group norm, or with no `groups` a batch norm that learns from the batch."""
    if any(t is not None and t.dtype != dtype for t in (weight, bias)):
        weight, bias = (t if t is None else t.float() for t in (weight, bias))
    settings = (groups, float(eps), float(momentum), alpha, activation)
    operands = (_last(x, dtype), weight, bias, _last(residual, dtype))
    if not _recording(*operands):
        return _normalise(operands, running, settings)[0]
    return _Norm.apply(*operands, running, settings)  # type: ignore[no-any-return]


def _normalise(operands: Sequence[Any], running: Sequence[Any], settings: Any) -> Sequence[Tensor]:
    operator = operators.updating_norm if running else operators.norm
    return operator(*operands, *running, *settings)  # type: ignore[no-any-return]


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Any, *rest: Any) -> Any:
        running, ctx.settings = rest
        y, *stats = _normalise((x, weight, bias, residual), running, ctx.settings)
        groups, *_, activation = ctx.settings
        others = _copy_to_save(bias), _copy_to_save(residual if activation else None)
        ctx.save_for_backward(_copy_to_save(x) if groups else x, weight, *others, *stats)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, (*_, alpha, activation) = ctx.saved_tensors, ctx.settings
        grad, wanted, passed = _last(grad, saved[0].dtype), list(ctx.needs_input_grad[:4]), None
        if wanted[3] and not activation:
            wanted[3], passed = False, grad if alpha == 1 else alpha * grad
        made = operators.norm_backward(*saved, grad, *ctx.settings, wanted) if any(wanted) else ()
        gradients = _spread(made, wanted)
        return *gradients[:3], gradients[3] if passed is None else passed, None, None


def frozen_norm(
    *, x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Sequence[Tensor], eps: float
) -> Tensor:
    """Unless it is folded into a convolution it is pointwise, and Inductor's."""
    return F.batch_norm(x, running[0], running[1], weight, bias, False, 0.0, eps)


def attention(
    *, q: Tensor, k: Tensor, v: Tensor, mask: Any, settings: Sequence[Any], dtype: torch.dtype
) -> Tensor:
    if mask is not None and mask.dtype != torch.bool and q.dtype != dtype:  # as autocast does
        mask = (unexpanded(mask) if 0 in mask.stride() else mask).to(dtype).expand(mask.shape)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if not _recording(q, k, v):
        return operators.attention(q, k, v, mask, *settings)[0]  # type: ignore[no-any-return]
    return _Attention.apply(q, k, v, mask, settings)  # type: ignore[no-any-return]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, settings: Any) -> Any:
        out, stats = operators.attention(q, k, v, mask, *settings)
        ctx.save_for_backward(q, k, v, _copy_to_save(mask), _copy_to_save(out), stats)
        ctx.settings = settings
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad if grad.stride(3) == 1 else grad.contiguous()
        return *operators.attention_backward(*ctx.saved_tensors, grad, *ctx.settings), None, None
