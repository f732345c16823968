"""One elementwise op to compute, described without tensors."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.recipe import Number
from stridewise.core.view import View

RESULT, FIRST = range(2)  # slots; a second input follows the first


class Problem(NamedTuple):
    """The views have one shape: the inputs are already broadcast."""

    # "copy", "neg", "add", "sub", "mul" or "div"; or an activation, whose second input, if it has
    # one, is its output's gradient.
    op: str
    views: tuple[View, ...]  # the result, then one input or two
    common: str  # the dtype to which the inputs and the result are rounded
    slope: Number = 0.0  # of a leaky ReLU
    gated: bool = False  # whether an activation's second input is a factor of its result instead

    @property
    def result(self) -> View:
        return self.views[RESULT]


def coalesced(problem: Problem) -> Problem:
    """The same problem in the fewest dimensions, in the order of the result's memory."""
    result = problem.result
    dims = [dim for dim, size in enumerate(result.shape) if size > 1]
    merged: list[tuple[int, list[int]]] = []  # a size, and each view's stride
    for dim in sorted(dims, key=lambda d: -result.strides[d]):
        size, strides = result.shape[dim], [view.strides[dim] for view in problem.views]
        if merged and merged[-1][1] == [size * stride for stride in strides]:
            size *= merged.pop()[0]
        merged.append((size, strides))
    shape, columns = zip(*merged or [(1, [0] * len(problem.views))], strict=True)
    pairs = zip(problem.views, zip(*columns, strict=True), strict=True)
    return problem._replace(views=tuple([v._replace(shape=shape, strides=s) for v, s in pairs]))


def describe(problem: Problem) -> str:
    dtypes = " ".join(view.dtype for view in problem.views)
    op = "gated " * problem.gated + problem.op
    return f"{op} {'x'.join(map(str, problem.result.shape))} {dtypes}"
