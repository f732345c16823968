"""One pass of a pooling or an interpolation, described without tensors."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, frexp, gcd
from typing import NamedTuple

from stridewise.core.view import View, cdiv

SOURCE, RESULT, INDICES = range(3)

# What is done along a dimension. Numbers, since Triton 3.6 takes no string inside a tuple.
SAME, WINDOW, ADAPTIVE, LINEAR, CUBIC = range(5)

REACH = {LINEAR: 1, CUBIC: 2}  # the inputs that an output reads on each side of its place

_ROUNDING = 2.0**-20  # bounds the relative error of a place that is worked out in fp32


class Map(NamedTuple):
    """Says which inputs each output reads along one dimension, and with what weights."""

    kind: int = SAME
    size: int = 1  # this and the next three are a WINDOW's
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    divides: bool = False  # whether a sum is divided by the window's length
    counts_padding: bool = False  # whether that length includes padding
    scale: float = 1.0  # output `o` is interpolated at (o + centre) * scale - centre
    centre: float = 0.0
    pitch: int = 0  # what a step along this dimension adds to the index of a maximum

    @property
    def extent(self) -> int:
        """From a WINDOW's first input to its last."""
        return (self.size - 1) * self.dilation + 1


class Problem(NamedTuple):
    """In the backward pass, the source is the output's gradient and the result is the input's."""

    op: str
    source: View
    result: View
    indices: View | None  # of the maxima; they have the output's shape
    maps: tuple[Map, ...]  # for each dimension
    maximum: bool = False  # or else a weighted sum
    backward: bool = False
    divisor: float = 1.0  # of every sum

    def sizes(self, dim: int) -> tuple[int, int]:
        """The counts of inputs and of outputs."""
        read, written = self.source.shape[dim], self.result.shape[dim]
        return (written, read) if self.backward else (read, written)

    def taps_along(self, dim: int) -> int:
        return max_taps(self.maps[dim], *self.sizes(dim), self.backward)


def max_taps(along: Map, inputs: int, outputs: int, backward: bool) -> int:
    """The most elements of the source that one result reads."""
    if along.kind == SAME:
        return 1
    if along.kind == WINDOW:
        return min(cdiv(along.extent, along.stride), outputs) if backward else along.size
    if along.kind == ADAPTIVE:
        read, written = (outputs, inputs) if backward else (inputs, outputs)
        return cdiv(read + written - gcd(read, written), written)
    if not backward:
        return 2 * REACH[along.kind]
    if not along.scale:
        return outputs
    return min(ceil(2 * REACH[along.kind] / along.scale + 2 * _margin(along, outputs)), outputs)


def first_reader(along: Map, outputs: int) -> tuple[float, float]:
    """(a, b), such that no output before ceil(a * i + b) interpolates from input i."""
    if along.kind not in REACH or not along.scale:
        return 0.0, 0.0
    start = (along.centre - REACH[along.kind]) / along.scale - along.centre
    return 1 / along.scale, start - _margin(along, outputs)


def _margin(along: Map, outputs: int) -> float:
    """How far rounding may move the ends of an input's window. A power of two rounds nothing."""
    return 0.0 if frexp(along.scale)[0] == 0.5 else (outputs + 2 / along.scale) * _ROUNDING


def coalesced(problem: Problem) -> Problem:
    """The same problem, with its dimensions in the order of the result's memory, and those that
    are not mapped merged. The first has size 1, so that a tile always has one to carry."""
    views = [view for view in (problem.source, problem.result, problem.indices) if view]
    result, maps = problem.result, problem.maps
    dims = [d for d, n in enumerate(result.shape) if n > 1 or maps[d].kind != SAME]
    mapped = [d for d in dims if maps[d].kind != SAME]

    def place(dim: int) -> tuple[int, int]:
        """A mapped dimension of size 1 has no stride, and goes just outside the next mapped one."""
        later = [d for d in mapped if d >= dim and result.strides[d]] if dim in mapped else [dim]
        return -(result.strides[later[0]] if later else 0), dim

    merged: list[tuple[Map, Sequence[tuple[int, int]]]] = []  # each view's size and stride
    for dim in sorted(dims, key=place):
        extents = [(view.shape[dim], view.strides[dim]) for view in views]
        if merged and maps[dim].kind == merged[-1][0].kind == SAME:
            pairs = list(zip(merged[-1][1], extents, strict=True))
            if all(outer == size * stride for (_, outer), (size, stride) in pairs):
                extents = [(count * size, stride) for (count, _), (size, stride) in pairs]
                merged.pop()
        merged.append((maps[dim], extents))
    merged[:0] = [(Map(), [(1, 0)] * len(views))] * (1 if merged else 2)
    rebuilt = [
        view._replace(
            shape=tuple([extents[i][0] for _, extents in merged]),
            strides=tuple([extents[i][1] for _, extents in merged]),
        )
        for i, view in enumerate(views)
    ]
    source, result, indices = rebuilt[0], rebuilt[1], problem.indices and rebuilt[2]
    maps = tuple([along for along, _ in merged])
    return problem._replace(source=source, result=result, indices=indices, maps=maps)


def describe(problem: Problem) -> str:
    shapes = (view.shape[1:] for view in (problem.source, problem.result))
    source, result = ("x".join(map(str, shape)) for shape in shapes)
    return f"{problem.op} {problem.source.dtype} {source} to {result}"
