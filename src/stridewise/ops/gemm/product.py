"""Describes the operands of `product_kernel.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stridewise.core.recipe import Int
from stridewise.core.view import View
from stridewise.ops.common.walks import Addressing, Divisor, Walk, divisor

KERNEL = "stridewise.ops.gemm.product_kernel:stridewise_gemm"

Index = Sequence[tuple[int, int]]  # the size and stride of each dimension, outermost first


class Walks(NamedTuple):
    """A tensor as a matrix."""

    rows: Walk
    columns: Walk
    FLAT: bool  # it has no vectors, and its columns are the closer in memory

    @property
    def vector_width(self) -> int:
        return int(max(self.rows.VEC.value, self.columns.VEC.value))


class Order(NamedTuple):
    """Tiles go down the columns of one band of rows after another, so that those that run at once
    share their operands in L2. Then come the parts of the sum, and the batch."""

    tiles: Divisor  # in one matrix
    num_splits: Divisor
    band: Divisor  # tiles in a band
    height: Divisor  # its rows of tiles
    last_height: Divisor
    whole_bands: int


class Batch(NamedTuple):
    """The strides from one matrix to the next, and the factor of every sum."""

    left: Int
    right: Int
    result: Int
    residual: Int
    scale: float


def order_of(rows: int, columns: int, num_splits: int, height: int = 1) -> Order:
    height = min(height, rows)
    counts = (rows * columns, num_splits, height * columns, height, rows % height or height)
    return Order(*map(divisor, counts), rows // height)  # type: ignore[call-arg, arg-type]


def walk_of(view: View, index: Index) -> Walk:
    return Addressing(view).walk([size for size, _ in index], [stride for _, stride in index])


def walks_of(view: View, rows: Index, columns: Index) -> Walks:
    found = Walks(walk_of(view, rows), walk_of(view, columns), False)
    row_gap, column_gap = (
        min([stride for size, stride in index if size > 1], default=view.span)
        for index in (rows, columns)
    )
    return found._replace(FLAT=found.vector_width == 1 and column_gap < row_gap)
