"""Cuts a problem into strips."""

from __future__ import annotations

import functools
from math import gcd, prod
from typing import NamedTuple

from stridewise.core.recipe import Const
from stridewise.core.view import View, cdiv
from stridewise.ops.common.walks import INDEX_LIMIT, Addressing, divisor
from stridewise.ops.conv.common.geometry import Across, across, last_read
from stridewise.ops.conv.common.strips.arguments import Filter, Frame, Strides, Strip
from stridewise.ops.conv.problem import INPUT_GRAD, ConvProblem
from stridewise.ops.layout.repack import pixels_inner

_LONGEST, _MAX_ROWS, _MAX_PRODUCTS = 32, 72, 400  # beyond these, a step is too long to unroll
_BATCH = 0

# Whether strips lie along the innermost axis: in a tie, only if it has the most taps, or never.
INNERMOST, OUTER, NEVER = "innermost", "outer", "never"


class Counts(NamedTuple):
    """How many strips there are each way. The first varies fastest."""

    first: int  # along the first axis across
    spacing: int  # interleaved strips, for a dilation
    along: int
    second: int
    samples: int


class Cut(NamedTuple):
    across: Across
    along: int  # the tensors' dimension
    strip: Strip
    counts: Counts
    result_size: int
    flipped: bool  # a strip takes the taps backwards
    rows: int  # source rows that a strip loads
    products: int  # products of a row and a tap, in a strip

    @property
    def strips(self) -> int:
        return prod(self.counts)

    @property
    def span(self) -> int:
        """The run of results that a strip covers, with those that it is interleaved with."""
        return self.strip.LENGTH.number * self.counts.spacing

    def sliding(self, segments: int) -> Cut:
        """Joins stride-1 strips of length 1 into `segments` long ones, for the sliding kernel."""
        length = cdiv(self.counts.along, segments)
        counts = self.counts._replace(along=cdiv(self.counts.along, length))
        return self._replace(strip=self.strip._replace(LENGTH=length, ROWS=Const(1)), counts=counts)  # type: ignore[arg-type]

    def piece(self, taps: int) -> Cut:
        """The same strips over only `taps` of their taps. The strips must have no phases."""
        rows = self.strip.ROWS.number - (self.strip.TAPS.number - taps) * self.strip.REACH.number
        strip = self.strip._replace(TAPS=Const(taps), ROWS=Const(rows))
        products = strip.LENGTH.number * taps
        return self._replace(strip=strip, rows=min(rows, products), products=products)

    def frame(self, vector_width: int = 1, scalar_rows: bool = False) -> Frame:
        first, spacing, along, second, _ = self.counts
        divisors = tuple(map(divisor, (first // vector_width, spacing, along, second)))
        runs = self.strips // vector_width
        return Frame(runs, divisors, self.result_size, Const(vector_width), scalar_rows)

    def frame_for(self, target: View) -> Frame:
        vector_width = self.vector_width(target)
        return self.frame(vector_width, vector_width == 1 and pixels_inner(target))

    def arguments(self, target: View | None = None) -> dict[str, object]:
        """The arguments that describe the strips to an fprop or dgrad kernel. Given the `target`,
        it moves vectors of neighbouring strips."""
        across = {"axes": self.across.axes, "phasings": self.across.phasings}
        frame = self.frame_for(target) if target else self.frame()
        return {"frame": frame, "strip": self.strip, **across}

    def vector_width(self, target: View) -> int:
        """How many neighbouring strips one vector of the target holds."""
        first = self.across.dims[0]
        if first is None or self.across.phasings or target.strides[first] != 1:
            return 1
        return gcd(self.counts.first, target.vector_width)

    def strides(self, view: View, promises: bool = True) -> Strides:
        strides = [*self.across.of(view.strides), view.strides[self.along], *view.strides[:2]]
        if self.along == _BATCH:
            strides[3] = 0
        return Strides._make(map(Addressing(view, promises).stride, strides))

    def filter(self, view: View, group_stride: int, promises: bool = True) -> Filter:
        """`view` is one group's weights, as [result channels, source channels, ...]."""
        along = 0 if self.along == _BATCH else view.strides[self.along]
        start = along * (self.strip.TAPS.number - 1) * self.flipped
        taps = (*self.across.of(view.strides), -along if self.flipped else along, start)
        strides = (*taps, group_stride, *view.strides[:2])
        return Filter._make(map(Addressing(view).stride, strides) if promises else strides)


def _along(problem: ConvProblem, innermost: str) -> int:
    """The axis with the most taps, but not one along which a vector may lie."""
    rank = len(problem.w.shape)
    dims = [*range(rank - 2, 1, -1)]
    if not (innermost == NEVER or pixels_inner(problem.x) or pixels_inner(problem.y)):
        dims.insert(0 if innermost == INNERMOST else len(dims), rank - 1)
    return max(dims, key=lambda dim: problem.w.shape[dim], default=_BATCH)


@functools.lru_cache(256)
def cut(problem: ConvProblem, length: int, innermost: str = OUTER) -> Cut | None:
    """Cuts into strips of about `length`. Returns None if they need too much unrolled code, or
    64-bit indices."""
    along, target = _along(problem, innermost), problem.target
    taps, stride, padding, dilation = 1, 1, 0, 1
    if along != _BATCH:
        settings = (problem.stride, problem.padding, problem.dilation)
        taps, (stride, padding, dilation) = problem.w.shape[along], (s[along - 2] for s in settings)
    step, phases = stride, 1
    if problem.direction == INPUT_GRAD:
        step, phases, padding, dilation = 1, stride, -padding, -dilation
    flipped, reach, spacing = dilation < 0, abs(dilation) if taps > 1 else 1, 1
    origin, shift = divmod(min(0, (taps - 1) * dilation) - padding, phases)
    if stride == 1:
        reach, spacing = 1, reach
    length = cdiv(length, phases) * phases
    rows = ((length - 1) * step + (taps - 1) * reach + shift) // phases + 1
    if rows > _MAX_ROWS or length * taps > _MAX_PRODUCTS * phases or length > _LONGEST:
        return None

    others = across(problem, [dim for dim in range(len(target.shape) - 1, 1, -1) if dim != along])
    size, result_size = problem.source.shape[along], target.shape[along]
    if problem.is_wgrad and along != _BATCH:
        size = last_read(size, result_size, step, -padding, taps, dilation)
    first, second = others.positions
    samples = 1 if along == _BATCH else target.shape[0]
    counts = Counts(first, spacing, cdiv(result_size, length * spacing), second, samples)
    farthest = max(*problem.x.shape, *problem.y.shape) * max(problem.stride) + rows * spacing
    if prod(counts) >= INDEX_LIMIT // 2 or farthest + max(map(abs, problem.padding)) >= 1 << 28:
        return None
    constants = map(Const, (length, rows, taps, step, reach, shift, phases))
    strip = Strip(size, origin, Const(1) if spacing == 1 else spacing, *constants)
    products = cdiv(length * taps, phases)
    return Cut(others, along, strip, counts, result_size, flipped, min(rows, products), products)
