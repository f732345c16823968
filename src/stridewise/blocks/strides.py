"""Corrects the strides of fake results where they are not stock's.

Even the stride of a dimension of size 1 can decide the layout of a later result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stridewise.core.view import dense_strides
from stridewise.fusion import fakes
from stridewise.ops.norm.stock import group_norm_format
from stridewise.ops.pointwise.strides import result_strides

_VIEWS = ("view", "reshape", "flatten", "unflatten")
_ARITHMETIC = ("add", "sub", "mul", "div")


def _like(x: object) -> Tensor:
    if not isinstance(x, Tensor):
        return torch.empty((), device="meta")
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def with_stocks_strides(
    result: Any, name: str, func: Callable[..., Tensor], args: Any, kwargs: Any
) -> Any:
    """Of a call of `func`, which has this name, on fake tensors."""
    if not (isinstance(result, Tensor) and args and result.numel()) or result is args[0]:
        return result
    strides = result.stride()
    if name == "group_norm" and result.dim() in (4, 5):
        strides = dense_strides(result.shape, group_norm_format(args[0]) != torch.contiguous_format)
    elif name in _VIEWS and 1 in result.shape:
        strides = func(_like(args[0]), *args[1:], **kwargs).stride()
    elif name in _ARITHMETIC and 1 in result.shape and len(args) == 2 and "out" not in kwargs:
        strides = tuple(result_strides([*map(_like, args)], result.shape))
    return (
        result
        if strides == result.stride()
        else fakes.on_fakes(torch.as_strided, result, result.shape, strides)
    )
