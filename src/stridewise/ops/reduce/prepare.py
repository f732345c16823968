"""Checks a reduction's tensors and lays out its results. Done once for each kind of call."""

from __future__ import annotations

from collections.abc import Sequence
from math import isnan, prod
from typing import Any

import torch
from torch import Tensor

from stridewise.core.errors import Unsupported
from stridewise.core.tensors import DTYPE_NAMES, require_float, view_of
from stridewise.core.view import View, make_view
from stridewise.ops.common.walks import INDEX_LIMIT
from stridewise.ops.reduce.arguments import OTHER, VALUE, Options, X, Y
from stridewise.ops.reduce.engine.problem import Problem, broadcast_strides, simplified
from stridewise.ops.reduce.family import family
from stridewise.runtime.dispatch.calls import Call
from stridewise.runtime.launch.plan import Result

_MAX_DIMENSIONS = 64  # PyTorch's own limit

# Ops that share a kernel and differ in their results: (kernel's op, has value, has second result).
_RESULTS = {
    "max": ("max", True, True),
    "min": ("min", True, True),
    "argmax": ("max", False, True),
    "argmin": ("min", False, True),
    "var_mean": ("var", True, True),
    "std_mean": ("std", True, True),
}


def _reduced(x: Tensor, dims: Sequence[int]) -> tuple[bool, ...]:
    """Marks the reduced dimensions. An empty `dims` means all of them."""
    require_float(x)
    if x.numel() == 0 or not 0 < x.dim() <= _MAX_DIMENSIONS:
        raise Unsupported("the tensor is empty, or has no or too many dimensions")
    wrapped = {dim % x.dim() for dim in dims if -x.dim() <= dim < x.dim()}
    if len(wrapped) < len(dims):
        raise Unsupported("invalid arguments: a dimension is repeated or out of range")
    return tuple([dim in wrapped or not dims for dim in range(x.dim())])


def _contiguous(shape: Sequence[int], dtype: torch.dtype, slot: int) -> Result:
    return Result(tuple(shape), broadcast_strides(shape, [True] * len(shape)), dtype, slot)


def reduction(
    x: Tensor,
    op: str,
    dims: Sequence[int],
    keepdim: bool,
    dtype: torch.dtype | None,
    order: Any,
    correction: Any,
) -> Call:
    reduced = _reduced(x, dims)
    count = prod([n for n, is_reduced in zip(x.shape, reduced, strict=True) if is_reduced])
    op, has_value, has_other = _RESULTS.get(op, (op, True, False))
    indexed = op in ("max", "min")
    if dtype not in (None, x.dtype, torch.float32):
        raise Unsupported(f"a reduction of {x.dtype} in {dtype} is not supported")
    if isinstance(order, complex) or isinstance(correction, complex) or isnan(order + correction):
        raise Unsupported("invalid arguments: a setting is not a real number")
    if count == 1 and order != 0:
        order = 1  # the norm of one element is its magnitude, even if its square would overflow
    if count <= correction:
        raise Unsupported("the variance has no degrees of freedom")
    if indexed and count >= INDEX_LIMIT:
        raise Unsupported("the indices do not fit in 32 bits")
    shape = [1 if s else n for n, s in zip(x.shape, reduced, strict=True) if keepdim or not s]
    strides = broadcast_strides(x.shape, [not is_reduced for is_reduced in reduced])
    operands: list[View | None] = [view_of(x, X), None, None, None]
    results = []
    for slot, wanted in ((VALUE, has_value), (OTHER, has_other)):
        if wanted:
            kind = torch.int64 if indexed and slot == OTHER else dtype or x.dtype
            operands[slot] = make_view(slot, DTYPE_NAMES.get(kind, "i64"), x.shape, strides)
            results.append(_contiguous(shape, kind, slot))
    problem = Problem(op, reduced, tuple(operands), Options(float(order), float(correction)))
    return Call(family, simplified(problem, keep_order=indexed and sum(reduced) > 1), results)


def softmax(x: Tensor, y: Tensor | None, op: str, dim: int, dtype: torch.dtype) -> Call:
    """The forward pass; or, given the output `y`, the backward pass, with `x` as its gradient."""
    reduced = _reduced(x, (dim,))
    if y is not None and (y.shape, y.dtype, y.device) != (x.shape, x.dtype, x.device):
        raise Unsupported("invalid arguments: the gradient is not like the output")
    widened = (torch.float16, torch.float32) if y is None else (torch.float32, torch.float16)
    if dtype != x.dtype and (x.dtype, dtype) != widened:
        raise Unsupported(f"invalid arguments: {x.dtype} cannot give {dtype}")
    result = _contiguous(x.shape, dtype, VALUE)
    written = make_view(VALUE, DTYPE_NAMES[dtype], x.shape, result.strides)
    operands = (view_of(x, X), None if y is None else view_of(y, Y), written, None)
    return Call(family, simplified(Problem(op, reduced, operands, Options())), [result])
