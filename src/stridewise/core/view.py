"""A tensor described without its data."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from math import gcd, prod
from operator import mul
from typing import NamedTuple

from stridewise.core.dtypes import TABLE

FLOATS = tuple([name for name, dtype in TABLE.items() if dtype.precision])
ITEM_BYTES = {name: dtype.item_bytes for name, dtype in TABLE.items()}
VECTOR_BYTES = 16  # the widest load or store of one thread
PERIOD = 8  # a kernel is specialised on what its sizes and strides divide by, up to this


class View(NamedTuple):
    """The shape and strides of an operand; `slot` says which address it takes at run time.

    Dimensions of size 1 have stride 0, so that PyTorch's ambiguous strides compare equal.
    """

    slot: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = True  # the address is a multiple of VECTOR_BYTES

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def precision(self) -> str:
        return TABLE[self.dtype].precision

    @property
    def vector_width(self) -> int:
        """The number of elements in the widest access."""
        return VECTOR_BYTES // ITEM_BYTES[self.dtype]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def span(self) -> int:
        """The number of elements from the first to the last, gaps included."""
        _, _, shape, strides, _ = self
        return 0 if 0 in shape else 1 + sum(map(mul, shape, strides)) - sum(strides)

    def swapped(self) -> View:
        """The same memory with the first two dimensions exchanged."""
        (a, b, *sizes), (p, q, *strides) = self.shape, self.strides
        return View(self.slot, self.dtype, (b, a, *sizes), (q, p, *strides), self.aligned)


def make_view(
    slot: int, dtype: str, shape: Sequence[int], strides: Sequence[int], aligned: bool = True
) -> View:
    used = tuple([s if n > 1 else 0 for n, s in zip(shape, strides, strict=True)])
    return View(slot, dtype, tuple(shape), used, aligned)


def dense_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    """The strides of a fresh [N, C, ...] tensor in either layout."""
    order = list(range(len(shape) - 1, -1, -1))
    if channels_last:
        order.insert(0, order.pop(-2))
    strides, stride = [0] * len(shape), 1
    for dim in order:
        strides[dim] = stride
        stride *= shape[dim] if channels_last else max(shape[dim], 1)
    return tuple(strides)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << (n - 1).bit_length()


def resized(view: View, shape: Sequence[int]) -> View:
    """A view of another shape that is laid out alike.

    The strides keep their order. A dense stride stays dense. A padded stride stays padded, with
    the same remainder modulo the vector width. An expanded dimension stays expanded. A dimension
    of size 1 that grows goes outermost.
    """
    strides, old_reach, reach = [0] * len(shape), 1, 1
    for dim in sorted(range(len(shape)), key=lambda d: (view.shape[d] == 1, view.strides[d], -d)):
        old = view.strides[dim]
        if view.shape[dim] == 1:
            strides[dim] = reach
        elif old:
            gap = 0 if old == old_reach else 1 + (old - reach - 1) % view.vector_width
            strides[dim], old_reach = reach + gap, old * view.shape[dim]
        reach = max(reach, strides[dim] * shape[dim])
    return make_view(view.slot, view.dtype, shape, strides, view.aligned)


def alike(size: int, minimum: int) -> int:
    """The first size from `minimum` up that has the same gcd with PERIOD as `size`. 1 stays 1.

    Products of such sizes keep their gcd too, and so do dense strides in any dimension order.
    """
    if size == 1:
        return 1
    return next(n for n in count(max(minimum, 2)) if gcd(n, PERIOD) == gcd(size, PERIOD))
