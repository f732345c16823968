"""The tiles that the kernels may be compiled with, and what each costs.

`configs.json` maps a name in `TABLE_SEARCH_ORDER`, and then "solver.precision", to a list of tiles.
The "pointer.row" tiles are for GEMV: they have block_m = 1 and serve every precision. A `cost`
follows that of a similar convolution tile. A tile without one is judged by its flops and traffic.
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
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    blocks_per_sm: int = 1
    store_buffers: int = 0  # Hopper: shared-memory buffers for the epilogue's TMA stores


@functools.cache
def tiles_for(generation: str, solver: str, precision: str) -> tuple[tuple[Tile, Cost], ...]:
    tables = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    table = ChainMap(*[tables.get(name, {}) for name in TABLE_SEARCH_ORDER[generation]])
    entries = table.get(f"{solver}.{precision}")
    if entries is None and (solver, precision) == ("pointer", "tf32"):
        entries = table["pointer.fp32"]
    tiles = []
    for entry in entries or ():
        cost = entry.pop("cost", None)
        tile = Tile(**entry)
        cost = Cost(**cost) if cost else untimed(*tile[:3], precision, solver == "pointer")
        tiles.append((tile, cost))
    return tuple(tiles)


def counts(problem: GemmProblem, tile: Tile) -> tuple[int, int]:
    """The number of output tiles in the whole batch, and of K steps in each tile."""
    batch, m, n, k = problem.sizes
    return batch * cdiv(m, tile.block_m) * cdiv(n, tile.block_n), cdiv(k, tile.block_k)


def tile_order(problem: GemmProblem, arch: Arch, tile: Tile, num_splits: int) -> Order:
    """Picks group_m so that the tiles running at once on an XCD form a square, to read least."""
    _, m, n, _ = problem.sizes
    blocks_per_xcd = arch.num_sms // arch.num_xcds * tile.blocks_per_sm
    group_m = max(2, isqrt(blocks_per_xcd * tile.block_n // tile.block_m))
    return order_of(cdiv(m, tile.block_m), cdiv(n, tile.block_n), num_splits, group_m)
