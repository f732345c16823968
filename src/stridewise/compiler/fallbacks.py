"""Our operators in PyTorch's own ops, for a call that the planner refuses after compilation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.functional._epilogue import finish
from stridewise.ops.common.epilogue import LEAKY_SLOPE

_aten = torch.ops.aten
_DERIVATIVES: dict[str | None, Callable[[Tensor, Tensor], Tensor]] = {
    None: lambda grad, _: grad,
    "relu": lambda grad, x: _aten.threshold_backward(grad, x, 0),
    "leaky_relu": lambda grad, x: _aten.leaky_relu_backward(grad, x, LEAKY_SLOPE, False),
    "silu": _aten.silu_backward,
    "gelu": _aten.gelu_backward,
}


def dense_gradients(stock: Callable[..., Sequence[Any]], wanted: Sequence[bool]) -> list[Any]:
    return [g if g is None else _dense(g, g.dtype) for g in stock(wanted)]


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)


def _grouped(x: Tensor, groups: int | None) -> tuple[Tensor, list[int]]:
    """In fp32, as [batch, group, channel of it, pixel], with the dimensions that a norm sums."""
    wide = x.float().flatten(2).unflatten(1, (groups or x.shape[1], -1))
    return wide, [2, 3] if groups else [2, 3, 0]


def _affine(normal: Tensor, shape: Sequence[int], weight: Any, bias: Any) -> Tensor:
    y = normal.flatten(1, 2)
    y = y if weight is None else y * weight[:, None]
    return (y if bias is None else y + bias[:, None]).reshape(shape)


def norm(*arguments: Any) -> tuple[Tensor, ...]:
    x, weight, bias, residual, *running, groups, eps, momentum, alpha, activation = arguments
    wide, dims = _grouped(x, groups)
    variance, mean = torch.var_mean(wide, dims, correction=0, keepdim=True)
    if running[0] is not None:
        count = x.numel() // x.shape[1]
        for statistic, new in zip(running, (mean, variance * count / (count - 1)), strict=True):
            statistic.copy_(statistic.float().lerp(new.flatten(), momentum))
    rstd = (variance + eps).rsqrt()
    y = finish(_affine((wide - mean) * rstd, x.shape, weight, bias), residual, alpha, activation)
    return _dense(y, x.dtype), *[_dense(t.squeeze(dims), t.dtype) for t in (mean, rstd)]


def norm_backward(*arguments: Any) -> list[Tensor]:
    x, weight, bias, residual, mean, rstd, grad, groups, _, _, alpha, activation, wanted = arguments
    (wide, dims), mean, rstd = _grouped(x, groups), mean[..., None, None], rstd[..., None, None]
    normal = (wide - mean) * rstd
    before = finish(_affine(normal, x.shape, weight, bias), residual, alpha, None)
    grad = _DERIVATIVES[activation](grad.float(), before)
    each = _grouped(grad, groups)[0]
    scaled = _grouped(_affine(each, x.shape, weight, None), groups)[0]
    dx = scaled - scaled.mean(dims, True) - normal * (scaled * normal).mean(dims, True)
    sums = [terms.sum((0, 3)).flatten() for terms in (each * normal, each)]
    made = zip(
        ((dx * rstd).reshape(x.shape), *sums, alpha * grad), (x, weight, bias, x), strict=True
    )
    return [_dense(g, t.dtype) for (g, t), is_wanted in zip(made, wanted, strict=True) if is_wanted]
