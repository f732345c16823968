"""The tiles that the kernels may be compiled with, and what each costs.

A key of `configs.json` is "solver.precision". The "pointer.row" tiles are for GEMV: they have
block_m = 1 and serve every precision. Each `cost` follows that of a similar convolution tile.
"""

from __future__ import annotations

import functools
from math import isqrt
from typing import NamedTuple

from stridewise.core.view import cdiv
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Cost, untimed
from stridewise.ops.common.tiles import Tiles, load_tiles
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


class Config(NamedTuple):
    tile: Tile
    num_splits: int  # split-K


@functools.cache
def tiles_for(arch: Arch, solver: str, precision: str) -> Tiles[Tile]:
    def estimate(t: Tile) -> Cost:
        return untimed(arch, t.block_m, t.block_n, t.block_k, precision, solver == "pointer")

    tiles = load_tiles("gemm", arch, f"{solver}.{precision}", Tile, estimate)
    if not tiles.entries and (solver, precision) == ("pointer", "tf32"):
        return load_tiles("gemm", arch, "pointer.fp32", Tile, estimate)
    return tiles


def traffic(problem: GemmProblem, arch: Arch) -> int:
    """The problem's bytes, scaled to the memory rate that the cost model reads."""
    shared = arch.profile.gemm_dram_bytes_per_sm_us
    return round(problem.nbytes * shared / (arch.profile.product_dram_bytes_per_sm_us or shared))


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
