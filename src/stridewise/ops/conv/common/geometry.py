"""The im2col addressing that fprop and dgrad share.

Along each axis, position `o` of a phase sums its taps `j`:

    result[o * phases + phase] = sum of source[o * step + origin + j * reach] * weight[tap j]

Fprop has one phase. Dgrad has `stride` phases. Each is a stride-1 convolution over just the taps
that land on it, so no product with an inserted zero is ever formed.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from math import gcd, prod
from typing import NamedTuple

from stridewise.core.view import View, cdiv
from stridewise.ops.common.walks import Divisor, Stride, divisor
from stridewise.ops.conv.problem import INPUT_GRAD, ConvProblem


class Axis(NamedTuple):
    """One spatial axis, as a kernel takes it."""

    size: int  # of the source
    stride: Stride | int  # of the source
    step: int
    origin: int
    reach: int
    taps: int  # in a phase; the first `Phasing.longer` phases have one more
    tap_stride: Stride | int  # between the filter's neighbouring taps


class Phasing(NamedTuple):
    """How a dgrad's axis falls into phases. `phases_kernel.py` is the device side.

    Phase number `i` starts at tap `i % period` and takes every `period`-th. Numbers past `period`
    are the positions that no tap reaches, where stride and dilation share a factor.
    """

    phases: Divisor
    period: Divisor
    dilation: int
    shift: int  # -padding, raised by whole strides (`Axis.origin` of them) to be no less than 0
    longer: int
    size: int  # of the result


class Im2col(NamedTuple):
    """A problem's axes, each tuple innermost first. The solver fills in their strides."""

    positions: tuple[int, ...]  # in one phase
    phases: tuple[int, ...]
    axes: tuple[Axis, ...]
    phasings: tuple[Phasing, ...] | None  # None when there is one phase


UNIT_AXIS = Axis(1, 0, 1, 0, 1, 1, 0)
UNIT_PHASING = Phasing(divisor(1), divisor(1), 1, 0, 0, 1)


class Across(NamedTuple):
    """The (at most) two axes that a kernel loops over, innermost first. A missing one has size
    1."""

    dims: tuple[int | None, ...]  # of the tensors
    positions: tuple[int, ...]
    phases: tuple[int, ...]
    taps: tuple[int, ...]  # the most in a phase
    axes: tuple[Axis, ...]
    phasings: tuple[Phasing, ...] | None
    mean_taps: float  # of both together, in a phase

    def of(self, values: Sequence[int], missing: int = 0) -> tuple[int, ...]:
        """The entries for these axes in a shape or in strides."""
        return tuple([missing if dim is None else values[dim] for dim in self.dims])


def across(problem: ConvProblem, dims: Iterable[int]) -> Across:
    im2col, last, entries = im2col_of(problem), len(problem.x.shape) - 1, []
    for dim in dims:
        i = last - dim
        axis, phasing = im2col.axes[i], im2col.phasings[i] if im2col.phasings else UNIT_PHASING
        taps = axis.taps + (phasing.longer > 0)
        entries.append((dim, im2col.positions[i], im2col.phases[i], taps, axis, phasing))
    unit = (None, 1, 1, 1, UNIT_AXIS, UNIT_PHASING)
    *fields, phasings = zip(*entries, *[unit] * (2 - len(entries)), strict=True)
    phases = prod(fields[2])
    taps = prod([problem.w.shape[dim] for dim, *_ in entries])
    return Across._make([*fields, phasings if phases > 1 else None, taps / phases])


def last_read(size: int, results: int, step: int, origin: int, taps: int, reach: int) -> int:
    """The length of the source's axis that wgrad may load.

    Where a tile overhangs y, it multiplies x by zeros. If it loaded elements of x that no output
    reads, a NaN among them would reach the gradient.
    """
    return min(size, max(1, (results - 1) * step + origin + max((taps - 1) * reach, 0) + 1))


def as_read(problem: ConvProblem) -> View:
    """x with each axis cut to its `last_read`."""
    x, im2col = problem.x, im2col_of(problem)
    pairs = zip(im2col.positions, im2col.axes, strict=True)
    read = [last_read(a.size, n, a.step, a.origin, a.taps, a.reach) for n, a in pairs]
    return x._replace(shape=(*x.shape[:2], *read[::-1]))


@functools.lru_cache(64)  # ranking and building both ask
def im2col_of(problem: ConvProblem) -> Im2col:
    """For wgrad, this describes how x is read, which is the same as in fprop."""
    backward = problem.direction == INPUT_GRAD
    phased = backward and max(problem.stride) > 1
    source, target = (problem.y, problem.x) if backward else (problem.x, problem.y)
    positions, phases, axes, phasings = [], [], [], []
    for i in reversed(range(len(problem.stride))):
        stride, padding, dilation = problem.stride[i], problem.padding[i], problem.dilation[i]
        taps, size = problem.w.shape[i + 2], target.shape[i + 2]
        if backward:
            period = stride // gcd(stride, dilation)
            origin = cdiv(padding, stride)
            motion = (1, origin, -dilation * period // stride, taps // period)
            if phased:
                shift = origin * stride - padding
                divisors = (divisor(stride), divisor(period))
                phasings.append(Phasing(*divisors, dilation, shift, taps % period, size))
        else:
            motion = (stride, -padding, dilation, taps)
        phases.append(stride if backward else 1)
        positions.append(cdiv(size, phases[-1]))
        axes.append(Axis(source.shape[i + 2], 0, *motion, 0))
    return Im2col(tuple(positions), tuple(phases), tuple(axes), tuple(phasings) or None)
