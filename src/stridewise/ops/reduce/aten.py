"""The reductions' ATen entry points. Each reader takes our op's name before ATen's arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.errors import require
from stridewise.core.tensors import is_channels_last
from stridewise.ops.reduce.nll import aten as nll
from stridewise.ops.reduce.operator import REDUCTION, SOFTMAX, ReductionArgs, SoftmaxArgs
from stridewise.runtime.dispatch import hooks
from stridewise.runtime.settings import Settings, keeping_here

Dims = Sequence[int] | None


def _plain(
    op: str, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> ReductionArgs:
    require(dim or op != "logsumexp", "no dimension is named")
    return ReductionArgs(x, op, dim or (), keepdim, dtype)


def _along_one(op: str, x: Tensor, dim: int | None, keepdim: bool) -> ReductionArgs:
    return _plain(op, x, None if dim is None else (dim,), keepdim)


def _variance(
    op: str, x: Tensor, dim: Dims, correction: float | None, keepdim: bool
) -> ReductionArgs:
    return _plain(op, x, dim, keepdim)._replace(correction=1 if correction is None else correction)


def _vector_norm(
    op: str, x: Tensor, order: float, dim: Dims, keepdim: bool, dtype: torch.dtype | None
) -> ReductionArgs:
    return _plain(op, x, dim, keepdim, dtype)._replace(order=order)


def _softmax(op: str, x: Tensor, dim: int, half_to_float: bool) -> SoftmaxArgs:
    require(not half_to_float or x.dtype == torch.float16, "only float16 is widened here")
    return SoftmaxArgs(x, op, dim, torch.float32 if half_to_float else x.dtype)


def _softmax_backward(
    op: str, grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype
) -> SoftmaxArgs:
    return SoftmaxArgs(grad, op, dim, dtype, y)


# By ATen's name: our op, and its reader.
_REDUCTIONS: dict[str, tuple[str, Callable[..., ReductionArgs]]] = {
    "sum.dim_IntList": ("sum", _plain),
    "mean.dim": ("mean", _plain),
    **{op: (op, _plain) for op in ("amax", "amin", "logsumexp")},
    **{op: (f"a{op}", _plain) for op in ("max", "min")},
    **{f"{op}.dim": (op, _along_one) for op in ("max", "min")},
    **{op: (op, _along_one) for op in ("argmax", "argmin")},
    **{f"{op}.correction": (op, _variance) for op in ("var", "std", "var_mean", "std_mean")},
    "linalg_vector_norm": ("vector_norm", _vector_norm),
}
for name, (op, read) in _REDUCTIONS.items():
    REDUCTION.aten(name, op=op, needs_core=True)(functools.partial(read, op))
for op in ("softmax", "log_softmax"):
    SOFTMAX.aten(f"_{op}", op=op, needs_core=True)(functools.partial(_softmax, op))
    op = f"{op}_backward"
    SOFTMAX.aten(f"_{op}_data", op=op, needs_core=True)(functools.partial(_softmax_backward, op))


class _Unviewed(torch.autograd.Function):
    """The same memory, without autograd's limits on views."""

    @staticmethod
    def forward(ctx: Any, view: Tensor) -> Tensor:
        return view.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


_unviewed = torch_api.direct_apply(_Unviewed)


def _kept_softmax(
    backend: Callable[..., Tensor], x: Tensor, dim: int, dtype: torch.dtype | None = None
) -> Tensor | None:
    """Keeps channels-last, as only an op above autograd may. With its channels moved last, the
    tensor is contiguous to whoever takes the call."""
    if not (keeping_here() and is_channels_last(x) and -x.dim() <= dim < x.dim()):
        return None
    order = [0, *range(2, x.dim()), 1]
    widens = x.is_cuda and (x.dtype, dtype) == (torch.float16, torch.float32)
    moved = (x if widens or dtype is None else x.to(dtype)).permute(order)
    y = backend(moved, order.index(dim % x.dim()), widens).movedim(-1, 1)
    return _unviewed(y) if y.requires_grad else y.detach()  # type: ignore[no-any-return]


def install(active: Settings, ours: bool) -> None:
    if ours:
        hooks.install(REDUCTION, SOFTMAX)
        nll.install(active)
    if active.keep_channels_last:
        for op in ("softmax", "log_softmax"):
            backend = getattr(torch.ops.aten, f"_{op}").default
            hooks.override_composite(
                f"{op}.int", "reduce", functools.partial(_kept_softmax, backend)
            )
