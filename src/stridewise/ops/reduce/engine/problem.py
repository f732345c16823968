"""One reduction or norm to compute, described without tensors."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from stridewise.core.view import View


class Problem(NamedTuple):
    """Every operand has the first one's shape, with stride 0 where it does not vary."""

    op: str
    summed: tuple[bool, ...]  # for each dimension
    operands: tuple[View | None, ...]  # by slot
    numbers: Any  # the family's own

    @property
    def x(self) -> View:
        assert self.operands[0] is not None
        return self.operands[0]

    @property
    def count(self) -> int:  # type: ignore[override]
        """The terms of one sum."""
        return prod([n for n, summed in zip(self.x.shape, self.summed, strict=True) if summed])


def simplified(problem: Problem, keep_order: bool = False) -> Problem:
    """The same sums over the fewest dimensions, in the order of the first operand's memory."""
    x, views = problem.x, [view for view in problem.operands if view]
    order = [dim for dim, size in enumerate(x.shape) if size > 1]
    if not keep_order:
        order.sort(key=lambda dim: (x.strides[dim] > 0, -x.strides[dim]))
    sizes: list[int] = []
    dims: list[int] = []  # the innermost of each merged run
    for dim in order:
        size = x.shape[dim]
        joins = dims and problem.summed[dim] == problem.summed[dims[-1]]
        if joins and all(v.strides[dims[-1]] == size * v.strides[dim] for v in views):
            sizes[-1], dims[-1] = sizes[-1] * size, dim
        else:
            sizes.append(size)
            dims.append(dim)

    def rebuilt(view: View) -> View:
        strides = tuple([view.strides[dim] for dim in dims])
        return View(view.slot, view.dtype, tuple(sizes), strides, view.aligned)

    summed = tuple([problem.summed[dim] for dim in dims])
    operands = tuple([view and rebuilt(view) for view in problem.operands])
    return problem._replace(summed=summed, operands=operands)


def spread(sizes: Sequence[int], varies: Sequence[bool], stride: int = 1) -> tuple[int, ...]:
    """The strides of a contiguous tensor that has only some of the dimensions."""
    strides = [0] * len(sizes)
    for dim in reversed(range(len(sizes))):
        if varies[dim]:
            strides[dim], stride = stride, stride * sizes[dim]
    return tuple(strides)


def describe(problem: Problem) -> str:
    """The summed dimensions stand in brackets."""
    dims = zip(problem.x.shape, problem.summed, strict=True)
    shape = "x".join(f"[{size}]" if summed else str(size) for size, summed in dims)
    return f"{problem.op} {problem.x.dtype} {shape or 1}"
