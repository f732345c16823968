"""Describes the operands of `product_kernel.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stridewise.ops.shared.walks import Addressing, Walk
from stridewise.runtime.view import View

KERNEL = "stridewise.ops.gemm.product_kernel:product"

Index = Sequence[tuple[int, int]]  # the size and stride of each dimension, outermost first


class Walks(NamedTuple):
    """A tensor as a matrix."""

    rows: Walk
    columns: Walk
    FLAT: bool  # it has no vectors, and its columns are the closer in memory

    @property
    def lanes(self) -> int:
        return int(max(self.rows.LANES.value, self.columns.LANES.value))


def walk_of(view: View, index: Index) -> Walk:
    return Addressing(view).walk([size for size, _ in index], [stride for _, stride in index])


def walks_of(view: View, rows: Index, columns: Index) -> Walks:
    found = Walks(walk_of(view, rows), walk_of(view, columns), False)
    row_gap, column_gap = (
        min([stride for size, stride in index if size > 1], default=view.span)
        for index in (rows, columns)
    )
    return found._replace(FLAT=found.lanes == 1 and column_gap < row_gap)
