"""The tiles that the kernels may be compiled with, and what each costs.

`configs.json` maps a name in a generation's lineage, and then "solver.precision", to a list of tiles.
Those of "pointer.row" have one row, and serve every precision. One with no `cost` is judged by its
arithmetic and traffic. The others' costs follow those of the convolutions' like tiles.
"""

from __future__ import annotations

import functools
import json
from collections import ChainMap
from math import isqrt
from pathlib import Path
from typing import NamedTuple

from stridewise.core.view import cdiv
from stridewise.device.arch import TABLE_SEARCH_ORDER, Arch
from stridewise.ops.common.costs import Cost, untimed
from stridewise.ops.gemm.problem import GemmProblem
from stridewise.ops.gemm.product import Order, order_of


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int  # terms of the sum in one step
    warps: int
    stages: int
    blocks_per_sm: int = 1  # blocks that share a multiprocessor
    buffers: int = 0  # Hopper: for slices of the result on their way out


@functools.cache
def tiles_for(generation: str, solver: str, precision: str) -> tuple[tuple[Tile, Cost], ...]:
    tables = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    table = ChainMap(*[tables.get(name, {}) for name in TABLE_SEARCH_ORDER[generation]])
    rows = table.get(f"{solver}.{precision}")
    if rows is None and (solver, precision) == ("pointer", "tf32"):
        rows = table["pointer.fp32"]
    found = []
    for row in rows or ():
        tile = Tile(*row["tile"])
        cost = row.get("cost") or untimed(*tile[:3], precision, solver == "pointer")
        found.append((tile, Cost(*cost)))
    return tuple(found)


def counts(problem: GemmProblem, tile: Tile) -> tuple[int, int]:
    """The tiles in all matrices, and the steps in each."""
    batch, rows, columns, terms = problem.sizes
    return batch * cdiv(rows, tile.rows) * cdiv(columns, tile.columns), cdiv(terms, tile.depth)


def tile_order(problem: GemmProblem, arch: Arch, tile: Tile, num_splits: int) -> Order:
    """The tiles that run at once on a die make a square, which reads the least."""
    _, rows, columns, _ = problem.sizes
    height = max(
        2, isqrt(arch.num_sms // arch.num_xcds * tile.blocks_per_sm * tile.columns // tile.rows)
    )
    return order_of(cdiv(rows, tile.rows), cdiv(columns, tile.columns), num_splits, height)
