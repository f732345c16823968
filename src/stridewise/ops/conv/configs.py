"""The tiles that each kernel may be compiled with, and what each costs.

A key of `configs.json` is "solver.kernel.precision", and a specialist's tiles serve any precision.
The cost of an untimed tile follows from its arithmetic and traffic, except that a specialist's is
copied from a similar tile on an H100.
"""

from __future__ import annotations

import functools
from math import inf, prod
from typing import NamedTuple

from stridewise.core.view import cdiv
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Cost, untimed
from stridewise.ops.common.tiles import ANY, Tiles, load_tiles
from stridewise.ops.conv.problem import INPUT_GRAD, ConvProblem

_EXTRA_NAMES = ("store_buffers", "load_channels", "strip_length")


class Tile(NamedTuple):
    """One block of the implicit GEMM. A specialist's solver says what M, N and K are for it."""

    block_n: int  # channels of the result; in wgrad, of y
    block_m: int  # pixels; in wgrad, (tap, channel) pairs
    block_k: int  # (tap, channel) pairs in one step; in wgrad, pixels
    num_warps: int
    num_stages: int
    swap_ab: bool = False  # the kernel exchanges its operands and computes the transposed tile
    blocks_per_sm: int = 1
    extra: int = 0  # a kernel's own parameter: code and tables call it by one of the names below

    @property
    def store_buffers(self) -> int:
        """Hopper fprop and dgrad: the shared-memory buffers for slices of the result."""
        return self.extra

    @property
    def load_channels(self) -> int:
        """Hopper wgrad: the channels of x in one TMA load."""
        return self.extra

    @property
    def strip_length(self) -> int:
        """Depthwise, narrow and head: the results in a strip. See also `narrow.packing.SLIDING`."""
        return self.extra


def tile_of(**row: int) -> Tile:
    fields = {"block_m": 0, "block_k": 0}  # depthwise fprop and dgrad have neither
    return Tile(**fields | {"extra" if k in _EXTRA_NAMES else k: v for k, v in row.items()})  # type: ignore[arg-type]


@functools.cache
def tiles_for(arch: Arch, solver: str, kernel: str, precision: str = ANY) -> Tiles[Tile]:
    key = f"{solver}.{kernel}.{precision}"
    return load_tiles("conv", arch, key, tile_of, lambda t: estimate(arch, t, solver, precision))


def min_times(problem: ConvProblem, arch: Arch, solver: str) -> tuple[float, float, float]:
    """Lower bounds over all the solver's tiles, in any layout: for the launch, for the blocks'
    fixed costs and steps together, and for the steps alone."""
    outs, channels, *taps = problem.filter.shape
    terms: float = channels * prod(taps)
    walked = problem.target.shape
    if problem.direction == INPUT_GRAD:
        terms /= prod(problem.stride)
    tiles = tiles_for(arch, solver, problem.kernel, problem.precision)
    launch, whole, steps = _min_times(tiles, problem.kernel, outs, terms)
    share = prod(walked) // walked[1] * problem.groups / arch.num_sms
    return launch, whole * share, steps * share


@functools.lru_cache(1024)
def _min_times(tiles: Tiles[Tile], kernel: str, outs: int, terms: float) -> list[float]:
    """`min_times` for one pixel on one SM."""
    times = [(inf, 0.0, 0.0)] * (not tiles.entries)
    for tile, cost in tiles:
        blocks, block = cdiv(outs, tile.block_n) / tile.block_m, cost.block
        if kernel == "wgrad":  # x and y may be exchanged (`MIRROR`), so count no overhang
            blocks, block = outs / tile.block_n / tile.block_m, 0.0
        steps = terms / tile.block_k * cost.step
        times.append((cost.launch, blocks * (block + steps), blocks * steps))
    return [min(column) for column in zip(*times, strict=True)]


def lone_share(tile: Tile) -> float:
    """How many times longer a specialist's step takes for a lone block than on a full SM."""
    return max(1.0, 0.7 * tile.blocks_per_sm)


def estimate(arch: Arch, tile: Tile, solver: str, precision: str) -> Cost:
    if precision == ANY:
        return Cost(7.0, 0.2, 0.4, 0.4 * lone_share(tile), 1.0)
    return untimed(arch, tile.block_m, tile.block_n, tile.block_k, precision, solver == "pointer")
