"""The tiles that the kernels may be compiled with.

A key of `configs.json` is "kernel.kind.head_dim", with the largest head_dim that its list serves,
in rising order. A list's first tile is the default, whatever the lengths; the others are for
tuning. Hopper's 16-bit defaults were timed on an H100, except for a head_dim of 129 to 256 and for
decoding with a large one. The other generations' tiles were chosen to compile with no spills.
"""

from __future__ import annotations

import functools
from itertools import product
from typing import NamedTuple, cast

from stridewise.device.arch import PLAIN, Arch
from stridewise.ops.attention.arguments import row_vector_width
from stridewise.ops.attention.problem import AttentionProblem
from stridewise.ops.common.tiles import ANY, search_order, tables_of


class Tile(NamedTuple):
    block_m: int  # queries
    block_n: int  # keys
    num_warps: int
    num_stages: int
    blocks_per_sm: int = 1
    block_k: int = 0  # columns of head_dim in one step of q @ k.T; 0 to hold them all
    block_d: int = 0  # the most columns of a result's head_dim that one block computes; 0 for all


def tiles_for(problem: AttentionProblem, arch: Arch, kernel: str) -> list[Tile]:
    precision = problem.q.precision
    kinds: tuple[str, ...] = (precision,)
    if precision == "half" and arch.generation == "hopper" and _reads_scalars(problem):
        kinds = ("scalars",)
    elif precision == "half" and problem.mask:  # the mask's tile takes shared memory too
        kinds = ("masked", precision)
    return _tiles(arch, precision, kinds, kernel, problem.head_dim)


def _reads_scalars(problem: AttentionProblem) -> bool:
    """Scalar loads are not pipelined, and ptxas 12.8 can then give Hopper's `wgmma` a wrong address
    in shared memory. The "scalars" tiles have two warps, so they use `mma.sync` instead."""
    views = [view for view in (*problem.qkv, problem.grad) if view]
    return any(not view.aligned or row_vector_width(view) == 1 for view in views)


@functools.lru_cache(256)
def _tiles(
    arch: Arch, precision: str, kinds: tuple[str, ...], kernel: str, head_dim: int
) -> list[Tile]:
    places = product(search_order("attention", arch), (*kinds, ANY))
    return next(
        [Tile(**cast("dict[str, int]", row)) for row in rows]
        for table, kind in (*places, (tables_of("attention")[PLAIN], precision))
        for key, rows in table.items()
        if key.startswith(f"{kernel}.{kind}.") and int(key.rpartition(".")[2]) >= head_dim
    )
