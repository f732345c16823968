"""Describes the operands of `gemm_kernel.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stridewise.core.recipe import Int, Number
from stridewise.core.view import View
from stridewise.ops.common.walks import Addressing, Divisor, Walk, divisor

KERNEL = "stridewise.ops.gemm.gemm_kernel:stridewise_gemm"

Index = Sequence[tuple[int, int]]  # the size and stride of each dimension, outermost first


class Walks(NamedTuple):
    """A tensor as a matrix."""

    rows: Walk
    columns: Walk
    FLAT: bool  # no access is vectorised, and the column stride is the smaller one

    @property
    def vector_width(self) -> int:
        return max(self.rows.VEC.number, self.columns.VEC.number)


class Order(NamedTuple):
    """Grouped tile order: tiles go column by column through `group_m` rows of tiles at a time, so
    that those that run at once share A and B in L2. The split-K index is next, then the batch."""

    tiles: Divisor  # in one matrix
    splits: Divisor
    group: Divisor  # tiles in one group
    group_m: Divisor  # rows of tiles in one group
    last_group_m: Divisor
    whole_groups: int


class Batch(NamedTuple):
    """The strides from one matrix to the next, and the scale of A @ B."""

    a: Int
    b: Int
    result: Int
    residual: Int
    scale: Number


def order_of(tiles_m: int, tiles_n: int, num_splits: int, group_m: int = 1) -> Order:
    group_m = min(group_m, tiles_m)
    last_group_m = tiles_m % group_m or group_m
    counts = (tiles_m * tiles_n, num_splits, group_m * tiles_n, group_m, last_group_m)
    return Order._make([*map(divisor, counts), tiles_m // group_m])


def walk_of(view: View, index: Index) -> Walk:
    return Addressing(view).walk([size for size, _ in index], [stride for _, stride in index])


def walks_of(view: View, rows: Index, columns: Index) -> Walks:
    walks = Walks(walk_of(view, rows), walk_of(view, columns), False)
    row_gap, column_gap = (
        min([stride for size, stride in index if size > 1], default=view.span)
        for index in (rows, columns)
    )
    return walks._replace(FLAT=walks.vector_width == 1 and column_gap < row_gap)
