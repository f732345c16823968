"""The tiles that the kernels may be compiled with.

`configs.json` maps "generation.kind", a kernel, and the largest head_dim that a list serves (in
rising order), to a list of tiles. The first is the default, whatever the lengths; the others are
for tuning. Hopper's 16-bit defaults were timed on an H100, except for a head_dim of 129 to 256 and
for decoding with a large one. The other generations' tiles were chosen to compile with no spills.
"""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import NamedTuple

from stridewise.device.arch import PLAIN, TABLE_SEARCH_ORDER, Arch
from stridewise.ops.attention.arguments import row_vector_width
from stridewise.ops.attention.problem import AttentionProblem


class Tile(NamedTuple):
    block_m: int  # queries
    block_n: int  # keys
    num_warps: int
    num_stages: int
    blocks_per_sm: int = 1
    block_k: int = 0  # columns of head_dim in one step of q @ k.T; 0 to hold them all
    block_d: int = 0  # the most columns of a result's head_dim that one block computes; 0 for all


def tiles_for(problem: AttentionProblem, arch: Arch, kernel: str) -> list[Tile]:
    precision = "fp32" if problem.q.dtype == "fp32" else "half"
    kinds: tuple[str, ...] = (precision,)
    if precision == "half" and arch.generation == "hopper" and _reads_scalars(problem):
        kinds = ("scalars",)
    elif precision == "half" and problem.mask:  # the mask's tile takes shared memory too
        kinds = ("masked", precision)
    return _tiles(arch.generation, precision, kinds, kernel, problem.head_dim)


def _reads_scalars(problem: AttentionProblem) -> bool:
    """Scalar loads are not pipelined, and ptxas 12.8 can then give Hopper's `wgmma` a wrong address
    in shared memory. The "scalars" tiles have two warps, so they use `mma.sync` instead."""
    views = [view for view in (*problem[:3], problem.grad) if view]
    return any(not view.aligned or row_vector_width(view) == 1 for view in views)


@functools.lru_cache(256)
def _tiles(
    generation: str, precision: str, kinds: tuple[str, ...], kernel: str, head_dim: int
) -> list[Tile]:
    tables = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    own = [f"{name}.{kind}" for name in TABLE_SEARCH_ORDER[generation] for kind in kinds]
    names = [*own, generation, f"{PLAIN}.{precision}"]
    lists = [entry for name in names for entry in tables.get(name, {}).get(kernel, {}).items()]
    return [
        Tile(**tile)
        for tile in next(tiles for max_head_dim, tiles in lists if int(max_head_dim) >= head_dim)
    ]
