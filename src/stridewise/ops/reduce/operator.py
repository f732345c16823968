"""The reductions, and softmax with its backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from math import isnan, prod
from typing import NamedTuple

import torch
from torch import Tensor

from stridewise.core.errors import require, require_valid
from stridewise.core.tensors import Output, require_float, view_of
from stridewise.core.view import make_view
from stridewise.device.arch import Arch
from stridewise.ops.common.walks import INDEX_LIMIT
from stridewise.ops.reduce.arguments import OTHER, VALUE, Options, X, Y
from stridewise.ops.reduce.engine.problem import Problem, broadcast_strides, simplified
from stridewise.ops.reduce.family import family
from stridewise.ops.reduce.policy import MIN_ELEMENTS, TOO_SMALL
from stridewise.runtime.dispatch.operator import Call, Operator, Task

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


class ReductionArgs(NamedTuple):
    x: Tensor
    op: str
    dims: Sequence[int] = ()  # all of them, if none is named
    keepdim: bool = False
    dtype: torch.dtype | None = None
    order: float = 2  # of a vector norm
    correction: float = 0  # of a variance


class SoftmaxArgs(NamedTuple):
    x: Tensor  # in the backward pass, the output's gradient
    op: str
    dim: int
    dtype: torch.dtype  # of the result
    y: Tensor | None = None  # in the backward pass, the output


class Reduction(Operator[ReductionArgs]):
    family = family

    def refuse_early(self, args: ReductionArgs, arch: Arch, tuned: bool) -> None:
        require(args.x.numel() >= MIN_ELEMENTS, TOO_SMALL)

    def describe(self, args: ReductionArgs, arch: Arch) -> Call:
        x, order, correction = args.x, args.order, args.correction
        reduced, dtype = _reduced(x, args.dims), args.dtype or x.dtype
        count = prod([n for n, is_reduced in zip(x.shape, reduced, strict=True) if is_reduced])
        op, has_value, has_other = _RESULTS.get(args.op, (args.op, True, False))
        indexed = op in ("max", "min")
        require(
            dtype in (x.dtype, torch.float32),
            f"a reduction of {x.dtype} in {dtype} is not supported",
        )
        real = not isinstance(order + correction, complex) and not isnan(order + correction)
        require_valid(real, "a setting is not a real number")
        if count == 1 and order != 0:
            order = 1  # the norm of one element is its magnitude, even if its square would overflow
        require(count > correction, "the variance has no degrees of freedom")
        require(not indexed or count < INDEX_LIMIT, "the indices do not fit in 32 bits")
        shape = [
            1 if s else n for n, s in zip(x.shape, reduced, strict=True) if args.keepdim or not s
        ]
        strides = broadcast_strides(x.shape, [not is_reduced for is_reduced in reduced])
        results = {
            VALUE: Output(shape, dtype) if has_value else None,
            OTHER: Output(shape, torch.int64 if indexed else dtype) if has_other else None,
        }
        views = [
            make_view(s, r.view(s).dtype, x.shape, strides) if r else None
            for s, r in results.items()
        ]
        options = Options(float(order), float(correction))
        problem = Problem(op, reduced, (view_of(x, X), None, *views), options)
        problem = simplified(problem, keep_order=indexed and sum(reduced) > 1)
        return Call([r for r in results.values() if r], [Task(family, problem, {X: x, **results})])


class Softmax(Operator[SoftmaxArgs]):
    family = family

    def refuse_early(self, args: SoftmaxArgs, arch: Arch, tuned: bool) -> None:
        require(args.x.numel() >= MIN_ELEMENTS, TOO_SMALL)

    def describe(self, args: SoftmaxArgs, arch: Arch) -> Call:
        x, y, dtype, reduced = args.x, args.y, args.dtype, _reduced(args.x, (args.dim,))
        alike = y is None or (y.shape, y.dtype, y.device) == (x.shape, x.dtype, x.device)
        require_valid(alike, "the gradient is not like the output")
        widened = (torch.float16, torch.float32) if y is None else (torch.float32, torch.float16)
        require_valid(
            dtype == x.dtype or (x.dtype, dtype) == widened, f"{x.dtype} cannot give {dtype}"
        )
        result = Output(x.shape, dtype)
        views = (view_of(x, X), None if y is None else view_of(y, Y), result.view(VALUE), None)
        problem = simplified(Problem(args.op, reduced, views, Options()))
        return Call([result], [Task(family, problem, {X: x, Y: y, VALUE: result})])


REDUCTION, SOFTMAX = Reduction(ReductionArgs), Softmax(SoftmaxArgs)


def _reduced(x: Tensor, dims: Sequence[int]) -> tuple[bool, ...]:
    """Marks the reduced dimensions."""
    require_float(x)
    require(
        x.numel() and 0 < x.dim() <= _MAX_DIMENSIONS,
        "the tensor is empty, or has no or too many dimensions",
    )
    wrapped = {dim % x.dim() for dim in dims if -x.dim() <= dim < x.dim()}
    require_valid(len(wrapped) == len(dims), "a dimension is repeated or out of range")
    return tuple([dim in wrapped or not dims for dim in range(x.dim())])
