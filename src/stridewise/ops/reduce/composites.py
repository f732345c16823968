"""Softmax under `keep_channels_last=True`. Only an op above autograd may change its layout."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.tensors import is_channels_last
from stridewise.runtime.dispatch import hooks
from stridewise.runtime.settings import keeping_here


class _Unviewed(torch.autograd.Function):
    """The same memory, without autograd's limits on views."""

    @staticmethod
    def forward(ctx: Any, view: Tensor) -> Tensor:
        return view.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


_unviewed = torch_api.direct_apply(_Unviewed)


def _softmax(
    backend: Callable[..., Tensor], x: Tensor, dim: int, dtype: torch.dtype | None = None
) -> Tensor | None:
    """With its channels moved last, the tensor is contiguous to whoever takes the call."""
    if not (keeping_here() and is_channels_last(x) and -x.dim() <= dim < x.dim()):
        return None
    order = [0, *range(2, x.dim()), 1]
    widens = x.is_cuda and (x.dtype, dtype) == (torch.float16, torch.float32)
    moved = (x if widens or dtype is None else x.to(dtype)).permute(order)
    y = backend(moved, order.index(dim % x.dim()), widens).movedim(-1, 1)
    return _unviewed(y) if y.requires_grad else y.detach()  # type: ignore[no-any-return]


def install() -> None:
    for op in ("softmax", "log_softmax"):
        backend = getattr(torch.ops.aten, f"_{op}").default
        hooks.override_composite(f"{op}.int", "reduce", functools.partial(_softmax, backend))
