"""Hopper's Tensor Memory Accelerator (TMA): which tensors it can reach, and its descriptors."""

from __future__ import annotations

import functools
from math import gcd, prod

from stridewise.core.recipe import TensorMap
from stridewise.core.view import View

Dims = tuple[int, ...]  # a number for each dimension, innermost first

_WIDEST_SWIZZLE = 128  # bytes in one row of a box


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


def tensor_map(
    view: View, sizes: Dims, strides: Dims, outer_box: Dims, columns: int, tf32: bool = False
) -> TensorMap:
    """A descriptor for a tile of `columns` along the innermost dimension, whose rows are a box
    over the other dimensions."""
    swizzle = min(_WIDEST_SWIZZLE, columns * view.item_bytes)
    box, steps, rows = (swizzle // view.item_bytes, *outer_box), (1,) * len(sizes), prod(outer_box)
    shape = (sizes, strides, box, steps, rows, columns)
    return TensorMap(view.slot, view.dtype, *shape, swizzle, tf32)
