"""The tiles that each kernel may be compiled with, and what each costs.

`tuned/<generation>.json` maps "solver.kernel.precision" to a list of tiles. A tile that was timed
carries its `cost`; for any other the cost follows from its arithmetic and traffic. A generation
that was timed also has the vendor's rates, under "vendor.kind.precision".
"""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

from stridewise.ops.conv.costs import Cost

FOLDER = Path(__file__).with_name("tuned")

# Rates of one H100 multiprocessor, for each microsecond.
_FLOPS = {"half": 6.0e6, "tf32": 3.0e6, "fp32": 0.3e6}
_CACHE_BYTES = 60e3


class Tile(NamedTuple):
    outs: int  # channels of the result (of y, in a weight gradient)
    width: int  # pixels; in a weight gradient, (tap, channel) columns
    depth: int  # terms of the sum in one step
    warps: int
    stages: int
    swap: bool = False  # which of `outs` and `width` are the product's rows
    resident: int = 1  # blocks that share a multiprocessor
    chunk: int = 0  # Hopper: output buffers of a gather; channels in a weight gradient's load


@functools.cache
def table(generation: str) -> dict[str, Any]:
    return dict(json.loads((FOLDER / f"{generation}.json").read_text()))


@functools.cache
def tiles_for(generation: str, kernel: str, precision: str) -> list[tuple[Tile, Cost]]:
    found, key = [], f"{kernel}.{precision}"
    for row in table(generation).get(key, []):
        tile = Tile(*row["tile"])
        found.append((tile, Cost(*row["cost"]) if "cost" in row else estimate(tile, key)))
    return found


@functools.cache
def peak_flops(generation: str, kernel: str, precision: str) -> float:
    """The most that a tile does in a microsecond, of the kernels whose names start so."""
    kernels = {key.rpartition(".")[0] for key in table(generation) if not key.startswith("vendor")}
    tiles = [
        t for k in kernels if k.startswith(kernel) for t in tiles_for(generation, k, precision)
    ]
    return max([2 * t.outs * t.width * t.depth / cost.step for t, cost in tiles], default=1.0)


def estimate(tile: Tile, key: str) -> Cost:
    solver, _, precision = key.split(".")
    item = 2 if precision == "half" else 4
    arithmetic = 2 * tile.outs * tile.width * tile.depth / _FLOPS[precision]
    step = max(arithmetic, (tile.outs + tile.width) * tile.depth * item / _CACHE_BYTES)
    if (solver, precision) == ("pointer", "tf32"):  # its operands are rounded in registers
        step *= 3
    return Cost(4.5, 0.3 + tile.outs * tile.width / 20e3, step, max(step, 0.25), 0.2)
