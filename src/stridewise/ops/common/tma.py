"""Which tensors Hopper's Tensor Memory Accelerator (TMA) can load and store."""

from __future__ import annotations

import functools
from math import gcd

from stridewise.core.view import View

WIDEST_SWIZZLE = 128  # bytes in one row of a box


@functools.lru_cache(256)
def addressable(view: View, inner: int) -> bool:
    """Whether TMA can reach the tensor with dimension `inner` as its contiguous one."""
    if not view.aligned or view.strides[inner] != 1 or max(view.shape) >= 1 << 30:
        return False
    others = list(view.strides)
    del others[inner]
    expanded = others.count(0) > view.shape.count(1)
    return not expanded and max(others) < 1 << 38 and gcd(*others) % view.vector_width == 0


def writable(view: View, inner: int) -> bool:
    """TMA stores whole vectors, so it would write past a row that ends within one."""
    return addressable(view, inner) and view.shape[inner] % view.vector_width == 0
