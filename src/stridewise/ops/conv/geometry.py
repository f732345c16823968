"""A convolution's arguments after its tensors, and the shape of its output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Ints = Sequence[int]
Size = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]  # an axis may have a pair: before, and after


class Settings(NamedTuple):
    """As a program gives them to `conv2d` and its like."""

    rank: int
    stride: Size
    padding: Padding
    dilation: Size
    groups: int
    transposed: bool = False
    output_padding: Size = 0


class Geometry(NamedTuple):
    """As `aten::convolution` takes them."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int
    padding_after: Sequence[int] | None = None  # if it is not `padding`; ATen has no such argument

    def for_aten(self) -> tuple[Ints, Ints, Ints, bool, Ints, int]:
        return self[:-1]


def geometry_of(w: Tensor, given: Settings) -> Geometry:
    """Raises `TypeError` for what only PyTorch's own op can judge."""

    def expanded(size: object) -> tuple[int, ...]:
        values = tuple(size) if isinstance(size, tuple | list) else (size,)
        if w.dim() != given.rank + 2 or any(
            type(value) is not int for value in (*values, given.groups)
        ):
            raise TypeError("a convolution's settings must be integers, and its weight of its rank")
        return values * given.rank if len(values) == 1 else values

    stride = expanded(given.stride)
    dilation = expanded(given.dilation)
    transposed = given.transposed
    padding = 0 if given.padding == "valid" and not transposed else given.padding
    if padding == "same" and not transposed and max(stride) == 1:
        totals = [d * (n - 1) for d, n in zip(dilation, w.shape[2:], strict=True)]
        padding = [(total // 2, total - total // 2) for total in totals]
    sides: tuple[object, ...] = (padding, padding)
    if isinstance(padding, tuple | list) and padding:
        pairs = [p if isinstance(p, tuple | list) else (p, p) for p in padding]
        if any(len(pair) != 2 for pair in pairs):
            raise ValueError(f"padding {padding} has a pair that is not (before, after)")
        sides = tuple(zip(*pairs, strict=True))
    before, after = map(expanded, sides)
    geometry = Geometry(
        stride, before, dilation, transposed, expanded(given.output_padding), given.groups
    )
    return geometry if before == after else geometry._replace(padding_after=after)


def output_shape(x: Ints, w: Ints, geometry: Geometry) -> tuple[int, ...]:
    """Raises `ValueError` for arguments that make no convolution."""
    stride, padding, dilation, transposed, output_padding, groups, padding_after = geometry
    rank = len(w) - 2
    if not 1 <= rank <= 3 or len(x) != len(w):
        raise ValueError("input and weight must both have 3, 4 or 5 dimensions")
    after = padding if padding_after is None else padding_after
    if any(len(values) != rank for values in (stride, padding, after, dilation, output_padding)):
        raise ValueError("a setting has the wrong number of values")
    if min(*stride, *dilation, groups) < 1 or min(*padding, *after, *output_padding) < 0:
        raise ValueError("a setting is out of range")
    if 0 in w or 0 in x[1:]:
        raise ValueError("a dimension other than the batch is empty")
    if w[0] % groups or x[1] != (w[0] if transposed else w[1] * groups):
        raise ValueError("the channels of input and weight do not match")
    sizes = []
    totals = map(sum, zip(padding, after, strict=True))
    for n, taps, s, p, d, extra in zip(
        x[2:], w[2:], stride, totals, dilation, output_padding, strict=True
    ):
        window = d * (taps - 1) + 1
        if transposed and extra >= max(s, d):
            raise ValueError("the output padding is too large")
        sizes.append((n - 1) * s - p + window + extra if transposed else (n + p - window) // s + 1)
    if any(n < 1 for n in sizes):  # `min` would tie a compiled graph to the order of its sizes
        raise ValueError("the output would be empty")
    return (x[0], w[1] * groups if transposed else w[0], *sizes)
