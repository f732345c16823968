"""The tiles that the kernels may be compiled with.

`tiles.json` maps "generation.precision", a kernel, and the widest head that a list serves, to a
list of tiles. The first is the default, whatever the lengths; the others are for tuning.
"""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import NamedTuple

from stridewise.ops.attention.problem import AttentionProblem
from stridewise.runtime.arch import Arch


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    resident: int = 1  # blocks that share a multiprocessor
    chunk: int = 0  # columns of q and k in one step of their product; 0 to hold them all
    span: int = 0  # the most columns of a result that one block computes; 0 for all


def tiles_for(problem: AttentionProblem, arch: Arch, kernel: str) -> list[Tile]:
    precision = "fp32" if problem.q.dtype == "fp32" else "half"
    return _tiles(arch.generation, precision, kernel, problem.width)


@functools.lru_cache(256)
def _tiles(generation: str, precision: str, kernel: str, width: int) -> list[Tile]:
    tables = json.loads(Path(__file__).with_suffix(".json").read_text())
    names = (f"{generation}.{precision}", generation, f"any.{precision}")
    table = next(tables[name][kernel] for name in names if kernel in tables.get(name, ()))
    return [Tile(*tile) for tile in table[str(min(w for w in map(int, table) if w >= width))]]
