"""The tiles that each kernel may be compiled with, and what each costs.

Each table in `config_tables/` maps "solver.kernel.precision" to a list of tiles, and a card takes the first
list in its generation's lineage. A tile that was timed carries its `cost`. For any other the cost
follows from its arithmetic and traffic, but a specialist's is that of its like on an H100. A
generation that was timed also has the vendor's rates, under "vendor.kind.precision".
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, prod
from pathlib import Path
from typing import Any, NamedTuple

from stridewise.core.view import cdiv
from stridewise.device.arch import TABLE_SEARCH_ORDER, Arch
from stridewise.ops.common.costs import Cost, untimed
from stridewise.ops.conv.problem import INPUT_GRAD, WEIGHT_GRAD, ConvProblem

FOLDER = Path(__file__).with_name("config_tables")
ANY = "any"  # a specialist's tiles serve every precision


class Tile(NamedTuple):
    outs: int  # channels of the result (of y, in a weight gradient)
    width: int  # pixels; in a weight gradient, (tap, channel) columns
    depth: int  # terms of the sum in one step
    warps: int
    stages: int
    swap: bool = False  # which of `outs` and `width` are the product's rows
    blocks_per_sm: int = 1  # blocks that share a multiprocessor
    chunk: int = 0  # Hopper: output buffers of a gather; channels in a weight gradient's load


@dataclass(frozen=True, eq=False)
class Tiles:
    """One kernel's tiles. Hashed by identity, so that caches can key on it cheaply."""

    entries: tuple[tuple[Tile, Cost], ...]

    def __iter__(self) -> Iterator[tuple[Tile, Cost]]:
        return iter(self.entries)


@functools.cache
def table(generation: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path in (FOLDER / f"{name}.json" for name in TABLE_SEARCH_ORDER[generation][::-1]):
        found |= json.loads(path.read_bytes()) if path.exists() else {}
    return found


@functools.cache
def tiles_for(generation: str, kernel: str, precision: str) -> Tiles:
    found, key = [], f"{kernel}.{precision}"
    for row in table(generation).get(key, ()):
        tile = Tile(*row["tile"])
        found.append((tile, Cost(*row["cost"]) if "cost" in row else estimate(tile, key)))
    return Tiles(tuple(found))


def least_time(problem: ConvProblem, arch: Arch, solver: str) -> tuple[float, float, float]:
    """The least that any of the solver's tiles spends, in any layout: on its launch, on its
    blocks' own costs and steps together, and on its steps alone."""
    outs, channels, *taps = problem.filter.shape
    terms: float = channels * prod(taps)
    kernel, walked = "gather", problem.result.shape
    if problem.direction == WEIGHT_GRAD:
        kernel, walked = "weight_grad", problem.y.shape
    elif problem.direction == INPUT_GRAD:
        terms /= prod(problem.stride)
    tiles = tiles_for(arch.generation, f"{solver}.{kernel}", problem.precision)
    launch, whole, steps = _least(tiles, kernel, outs, terms)
    share = prod(walked) // walked[1] * problem.groups / arch.num_sms
    return launch, whole * share, steps * share


@functools.lru_cache(1024)
def _least(tiles: Tiles, kernel: str, outs: int, terms: float) -> list[float]:
    """As `least_time`, for one pixel on one multiprocessor."""
    found = [(inf, 0.0, 0.0)] * (not tiles.entries)
    for tile, cost in tiles:
        blocks, block = cdiv(outs, tile.outs) / tile.width, cost.block
        if kernel == "weight_grad":  # which may be mirrored, so either side may overhang
            blocks, block = outs / tile.outs / tile.width, 0.0
        steps = terms / tile.depth * cost.step
        found.append((cost.launch, blocks * (block + steps), blocks * steps))
    return [min(column) for column in zip(*found, strict=True)]


def lone_share(tile: Tile) -> float:
    """How much longer a specialist's step takes alone than in a full multiprocessor."""
    return max(1.0, 0.7 * tile.blocks_per_sm)


def estimate(tile: Tile, key: str) -> Cost:
    solver, _, precision = key.split(".")
    if precision == ANY:
        return Cost(7.0, 0.2, 0.4, 0.4 * lone_share(tile), 1.0)
    return untimed(*tile[:3], precision, solver == "pointer")
