"""One reduction or norm to compute, described without tensors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import compress
from math import prod
from typing import NamedTuple

from stridewise.core.view import View


class Problem(NamedTuple):
    """Every operand has the first one's shape, with stride 0 where it does not vary."""

    op: str
    reduced: tuple[bool, ...]  # for each dimension
    operands: tuple[View | None, ...]  # by slot
    options: Hashable  # the family's own `Options`

    @property
    def x(self) -> View:
        assert self.operands[0] is not None
        return self.operands[0]

    @property
    def count(self) -> int:  # type: ignore[override]
        """The number of elements that are reduced into one result."""
        return prod(compress(self.x.shape, self.reduced))


def simplified(problem: Problem, keep_order: bool = False) -> Problem:
    """The same reduction with dimensions coalesced, in the order of the first operand's memory."""
    x, views = problem.x, [view for view in problem.operands if view]
    order = [dim for dim, size in enumerate(x.shape) if size > 1]
    if not keep_order:
        order.sort(key=lambda dim: (x.strides[dim] > 0, -x.strides[dim]))
    sizes: list[int] = []
    dims: list[int] = []  # the innermost of each merged run
    for dim in order:
        size = x.shape[dim]
        merges = dims and problem.reduced[dim] == problem.reduced[dims[-1]]
        if merges and all(v.strides[dims[-1]] == size * v.strides[dim] for v in views):
            sizes[-1], dims[-1] = sizes[-1] * size, dim
        else:
            sizes.append(size)
            dims.append(dim)

    def rebuilt(view: View) -> View:
        strides = tuple([view.strides[dim] for dim in dims])
        return View(view.slot, view.dtype, tuple(sizes), strides, view.aligned)

    reduced = tuple([problem.reduced[dim] for dim in dims])
    operands = tuple([view and rebuilt(view) for view in problem.operands])
    return problem._replace(reduced=reduced, operands=operands)


def broadcast_strides(
    sizes: Sequence[int], varies: Sequence[bool], stride: int = 1
) -> tuple[int, ...]:
    """The strides of a contiguous tensor that is broadcast along the dimensions not in `varies`."""
    strides = [0] * len(sizes)
    for dim in reversed(range(len(sizes))):
        if varies[dim]:
            strides[dim], stride = stride, stride * sizes[dim]
    return tuple(strides)


def describe(problem: Problem) -> str:
    """The reduced dimensions stand in brackets."""
    dims = zip(problem.x.shape, problem.reduced, strict=True)
    shape = "x".join(f"[{size}]" if reduced else str(size) for size, reduced in dims)
    return f"{problem.op} {problem.x.dtype} {shape or 1}"
