"""The tiles that each kernel may be compiled with, and the time that each is expected to take.

`tuned/<generation>.json` maps "solver.kernel.precision" to a list of tiles. A tile that was timed
carries its `cost`; for any other the cost follows from its arithmetic and traffic.
"""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import NamedTuple

from stridewise.runtime.arch import Arch
from stridewise.runtime.view import cdiv

FOLDER = Path(__file__).with_name("tuned")

# Rates of one H100 multiprocessor, for each microsecond. On other cards only their ratios matter.
_FLOPS = {"half": 6.0e6, "tf32": 3.0e6, "fp32": 0.35e6}
_CACHE_BYTES = 60e3
_MEMORY_BYTES = 21.5e3


class Tile(NamedTuple):
    outs: int  # channels of the result (of y, in a weight gradient)
    width: int  # pixels; in a weight gradient, (tap, channel) columns
    depth: int  # terms of the sum in one step
    warps: int
    stages: int
    swap: bool = False  # which of `outs` and `width` are the product's rows
    resident: int = 1  # blocks that share a multiprocessor
    chunk: int = 0  # Hopper: output buffers of a gather; channels in a weight gradient's load


class Cost(NamedTuple):
    """Microseconds."""

    launch: float
    block: float  # set-up and epilogue of one block
    step: float  # one step, with the multiprocessor kept busy
    lone_step: float  # one step, with nothing else to hide its latency


class Work(NamedTuple):
    """What one launch has to do."""

    blocks: int
    steps: float  # in each block
    nbytes: int  # to and from memory
    drag: float = 1.0  # how much slower a step is for loads that are not whole vectors


def predict(cost: Cost, resident: int, work: Work, units: int) -> float:
    each = cdiv(work.blocks, units)
    steps = work.steps * work.drag
    busy = each * (cost.block + steps * cost.step)
    waiting = cdiv(each, resident) * (cost.block + steps * cost.lone_step)
    memory = memory_time(work.nbytes, units)
    return cost.launch + (max(busy, waiting) ** 4 + memory**4) ** 0.25


def memory_time(nbytes: float, units: int) -> float:
    return nbytes / (_MEMORY_BYTES * units)


def tiles_for(arch: Arch, kernel: str, precision: str) -> list[tuple[Tile, Cost]]:
    return _table(arch.generation).get(f"{kernel}.{precision}", [])


@functools.cache
def _table(generation: str) -> dict[str, list[tuple[Tile, Cost]]]:
    table: dict[str, list[tuple[Tile, Cost]]] = {}
    for key, rows in json.loads((FOLDER / f"{generation}.json").read_text()).items():
        for row in rows:
            tile = Tile(*row["tile"])
            cost = Cost(*row["cost"]) if "cost" in row else _estimate(tile, key.split(".")[-1])
            table.setdefault(key, []).append((tile, cost))
    return table


def _estimate(tile: Tile, precision: str) -> Cost:
    item = 2 if precision == "half" else 4
    arithmetic = 2 * tile.outs * tile.width * tile.depth / _FLOPS[precision]
    step = max(arithmetic, (tile.outs + tile.width) * tile.depth * item / _CACHE_BYTES)
    return Cost(4.0, 0.3 + tile.outs * tile.width / 30e3, step, max(step, 0.25))
