"""The reduction engine's choices, for the reductions that Inductor generates."""

from __future__ import annotations

from typing import NamedTuple, cast

from stridewise.core.view import make_view, next_power_of_2
from stridewise.device.arch import Arch
from stridewise.ops.reduce.arguments import VALUE, Options, X
from stridewise.ops.reduce.engine import tiling
from stridewise.ops.reduce.engine.problem import Problem
from stridewise.ops.reduce.engine.program import Config
from stridewise.ops.reduce.engine.tiling import Tile
from stridewise.ops.reduce.family import family
from stridewise.ops.reduce.formulas import stage_of

_MAX_KEPT = 4096  # Inductor's largest XBLOCK
_ONE_WARP = 1024  # elements that one warp reduces with no barrier


class Reduction(NamedTuple):
    kept: int
    reduced: int
    inner: bool  # the reduced axis is the closer one in memory
    op: str = "sum"  # the engine's most similar op: "sum", "var", "max" or "softmax"
    dtype: str = "fp16"  # of its narrowest operand
    loads: int = 1  # of full-sized operands

    @property
    def problem(self) -> Problem:
        shape = (self.kept, self.reduced) if self.inner else (self.reduced, self.kept)
        x = make_view(X, self.dtype, shape, (shape[1], 1))
        strides = x.strides if self.op == "softmax" else (1, 0) if self.inner else (0, 1)
        operands = (x, None, make_view(VALUE, self.dtype, shape, strides), None)
        return Problem(self.op, (not self.inner, self.inner), operands, Options())


def num_splits(reduction: Reduction, arch: Arch) -> int:
    """The number of splits that Inductor should use for the reduction."""
    (best,) = family.candidates(reduction.problem, arch, only_best=True)
    wanted = cast(Config, best.config).tiles[0].num_splits if best.solver == tiling.SPLIT else 1
    # Splits of unequal length, or that start within a vector, cost Inductor its vector loads.
    rows, rest = divmod(reduction.reduced, 16 if reduction.inner else 1)
    even = [n for n in range(wanted * 2 // 3 + 1, 2 * wanted) if rows % n == 0 and not rest]
    return int(min(even, key=lambda n: abs(n - wanted), default=wanted))


def config(reduction: Reduction, arch: Arch, may_persist: bool) -> tuple[bool, dict[str, int]]:
    """Returns whether the kernel is persistent, and its block sizes and launch options."""
    stage = stage_of(reduction.problem)
    stage = stage._replace(inputs=stage.inputs * reduction.loads)
    forms = [tiling.PERSISTENT, tiling.LOOPED] if may_persist else [tiling.LOOPED]
    tiles = [tile for form in forms if (tile := tiling.default_tile(stage, form, arch))]
    tile = min(tiles, key=lambda tile: tiling.predict(stage, tile, arch))
    kept, reduced, threads = (_looped if tile.unroll else _persistent)(reduction, tile, arch)
    options = {
        "XBLOCK": min(kept, _MAX_KEPT),
        "num_warps": threads // arch.warp_size,
        "num_stages": 1,
    }
    if tile.unroll:
        options["R0_BLOCK"] = min(reduced, next_power_of_2(reduction.reduced))
    if arch.platform == "hip":
        options["waves_per_eu"] = tiling.waves_per_eu(tile)
    return not tile.unroll, options


# The next two functions adapt the engine's tile to Inductor's code, by sweeps on sm_90. Each
# returns a block's kept size, its reduced size and its number of threads.


def _persistent(reduction: Reduction, tile: Tile, arch: Arch) -> tuple[int, int, int]:
    if arch.platform == "cuda" and reduction.inner and tile.reduced <= _ONE_WARP:
        # Blocks of one warp that only reads end sooner than an H200 can start them.
        warps = 1 if reduction.op == "softmax" else 2
        return warps * _ONE_WARP // tile.reduced, tile.reduced, warps * arch.warp_size
    return tile.kept, tile.reduced, tile.num_warps * arch.warp_size


def _looped(reduction: Reduction, tile: Tile, arch: Arch) -> tuple[int, int, int]:
    """Inductor keeps an accumulator for each element of an unrolled step, and the engine only for
    each element of one tile. So only a plain sum can afford the engine's long steps."""
    threads = tile.num_warps * arch.warp_size
    if not reduction.inner and reduction.reduced < 256:
        return min(tile.kept, 64), 32, 128
    if arch.platform == "cuda" and reduction.inner and tile.kept == 1:
        return 1, 2048 if reduction.reduced % 8 else 4096, 512
    plain = reduction.op == "sum" and reduction.loads == 1
    steps = 4 if plain else 1 if reduction.op == "var" else 2
    return tile.kept, tile.reduced * min(steps, 1 << (tile.unroll.bit_length() - 1)), threads
