"""The reductions that we take over. Each function takes its op's arguments after the tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.eager.registry import override_backend
from stridewise.ops.reduce import prepare
from stridewise.ops.reduce.policy import MIN_ELEMENTS, TOO_SMALL
from stridewise.runtime import settings
from stridewise.runtime.dispatch import tracing
from stridewise.runtime.dispatch.calls import run
from stridewise.runtime.settings import Choice, choice_here

Stock = Callable[..., Any]
Dims = Sequence[int] | None
Made = Any  # the results, or why the call is not ours


def _plain(
    op: str,
    choice: Choice,
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    order: float = 2,
    correction: float = 0,
) -> Made:
    options = (op, tuple(dim or ()), keepdim, dtype, order, correction)
    return run(op, choice, prepare.reduction, (x,), options)


def _along_one(
    op: str, choice: Choice, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Made:
    return _plain(op, choice, x, None if dim is None else (dim,), keepdim)


def _variance(
    op: str,
    choice: Choice,
    x: Tensor,
    dim: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> Made:
    return _plain(op, choice, x, dim, keepdim, correction=1 if correction is None else correction)


def _vector_norm(
    op: str, choice: Choice, x: Tensor, order: float = 2, *args: Any, **kwargs: Any
) -> Made:
    return _plain(op, choice, x, *args, order=order, **kwargs)


def _logsumexp(op: str, choice: Choice, x: Tensor, dim: Dims, keepdim: bool = False) -> Made:
    return _plain(op, choice, x, dim, keepdim) if dim else "no dimension is named"


def _softmax(op: str, choice: Choice, x: Tensor, dim: int, half_to_float: bool) -> Made:
    if half_to_float and x.dtype != torch.float16:
        return "only float16 is widened here"
    dtype = torch.float32 if half_to_float else x.dtype
    return run(op, choice, prepare.softmax, (x, None), (op, dim, dtype))


def _softmax_backward(
    op: str, choice: Choice, grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype
) -> Made:
    return run(op, choice, prepare.softmax, (grad, y), (op, dim, dtype))


# ATen's name: our op, and what takes its arguments.
_OPS: dict[str, tuple[str, Callable[..., Made]]] = {
    "sum.dim_IntList": ("sum", _plain),
    "mean.dim": ("mean", _plain),
    "amax": ("amax", _plain),
    "amin": ("amin", _plain),
    "max": ("amax", _plain),
    "min": ("amin", _plain),
    "max.dim": ("max", _along_one),
    "min.dim": ("min", _along_one),
    "argmax": ("argmax", _along_one),
    "argmin": ("argmin", _along_one),
    **{f"{op}.correction": (op, _variance) for op in ("var", "std", "var_mean", "std_mean")},
    "linalg_vector_norm": ("vector_norm", _vector_norm),
    "logsumexp": ("logsumexp", _logsumexp),
    "_softmax": ("softmax", _softmax),
    "_log_softmax": ("log_softmax", _softmax),
    "_softmax_backward_data": ("softmax_backward", _softmax_backward),
    "_log_softmax_backward_data": ("log_softmax_backward", _softmax_backward),
}


def _kernel(op: str, ours: Callable[..., Made], stock: Stock) -> Stock:
    def kernel(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if choice := choice_here("reduce"):
            if choice.backend == "auto" and x.is_cuda and x.numel() < MIN_ELEMENTS:
                made: Made = TOO_SMALL
            else:
                made = ours(op, choice, x, *args, **kwargs)
            if type(made) is not str:
                return made[0] if len(made) == 1 else tuple(made)
            tracing.decline(op, "reduce", made)
        return stock(x, *args, **kwargs)

    return kernel


def install(active: settings.Settings) -> None:
    for name, (op, ours) in _OPS.items():
        override_backend(name, functools.partial(_kernel, op, ours))
