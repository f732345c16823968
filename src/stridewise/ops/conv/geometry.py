"""A convolution's arguments after its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Ints = Sequence[int]
Size = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]  # an axis may have a pair: before, and after


class Settings(NamedTuple):
    """As a program gives them to `conv2d` and its like."""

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


def geometry_of(rank: int, w: Tensor, given: Settings) -> Geometry:
    """Raises `TypeError` for what only PyTorch's own op can judge."""

    def expanded(size: object) -> tuple[int, ...]:
        values = tuple(size) if isinstance(size, tuple | list) else (size,)
        if w.dim() != rank + 2 or any(type(value) is not int for value in (*values, given.groups)):
            raise TypeError("a convolution's settings must be integers, and its weight of its rank")
        return values * rank if len(values) == 1 else values

    stride, dilation, transposed = (
        expanded(given.stride),
        expanded(given.dilation),
        given.transposed,
    )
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
