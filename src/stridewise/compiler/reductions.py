"""The reduction engine's choices, for the reductions that Inductor generates."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.ops.reduce import family
from stridewise.ops.reduce.engine import tiling
from stridewise.ops.reduce.engine.problem import Problem
from stridewise.ops.reduce.formulas import stage_of
from stridewise.ops.reduce.numbers import VALUE, Options, X
from stridewise.runtime.arch import Arch
from stridewise.runtime.view import make_view

_MOST_KEPT = 4096  # Inductor's largest XBLOCK


class Reduction(NamedTuple):
    kept: int
    summed: int
    inner: bool  # the summed positions are the closer ones in memory
    op: str = "sum"  # the engine's that is most like it: "sum", "var", "max" or "softmax"
    dtype: str = "fp16"  # of its narrowest operand
    loads: int = 1  # of full-sized operands

    @property
    def problem(self) -> Problem:
        shape = (self.kept, self.summed) if self.inner else (self.summed, self.kept)
        x = make_view(X, self.dtype, shape, (shape[1], 1))
        strides = x.strides if self.op == "softmax" else (1, 0) if self.inner else (0, 1)
        operands = (x, None, make_view(VALUE, self.dtype, shape, strides), None)
        return Problem(self.op, (not self.inner, self.inner), operands, Options())


def parts(reduction: Reduction, arch: Arch) -> int:
    """How many to split it into."""
    (best,) = family.candidates(reduction.problem, arch, only_best=True)
    wanted = best.config.tiles[0].parts if best.solver == tiling.SPLIT else 1
    # Parts of unequal length, or that start within a vector, cost Inductor its vector loads.
    rows, rest = divmod(reduction.summed, 16 if reduction.inner else 1)
    even = [n for n in range(wanted * 2 // 3 + 1, 2 * wanted) if rows % n == 0 and not rest]
    return int(min(even, key=lambda n: abs(n - wanted), default=wanted))


def config(reduction: Reduction, arch: Arch, may_persist: bool) -> tuple[bool, dict[str, int]]:
    """Whether one block takes whole rows, and the kernel's blocks and options."""
    stage = stage_of(reduction.problem)
    stage = stage._replace(inputs=stage.inputs * reduction.loads)
    forms = (tiling.PERSISTENT, tiling.LOOPED)[not may_persist :]
    tiles = [tile for form in forms if (tile := tiling.default_tile(stage, form, arch))]
    tile = min(tiles, key=lambda tile: tiling.predict(stage, tile, arch))
    found = {"XBLOCK": min(tile.kept, _MOST_KEPT), "num_warps": tile.warps, "num_stages": 1}
    if tile.unroll:
        # Inductor keeps a whole step's worth of each running sum, where the engine keeps a tile's.
        steps = 4 if reduction.op == "sum" and reduction.loads == 1 else 2
        found["R0_BLOCK"] = tile.summed * min(steps, 1 << tile.unroll.bit_length() - 1)
    if arch.platform == "hip":
        found["waves_per_eu"] = tiling.waves_per_eu(tile)
    return not tile.unroll, found
