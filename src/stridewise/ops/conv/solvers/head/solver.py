"""Ranks and launches the head kernel.

A tile is `block_m` strips of `strip_length` results, and takes `block_k` source channels at a step.
"""

from __future__ import annotations

import functools
from math import gcd, prod

from stridewise.core.errors import require
from stridewise.core.recipe import Const
from stridewise.core.view import cdiv, next_power_of_2
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Work
from stridewise.ops.common.options import block_sizes
from stridewise.ops.common.walks import divisor, vector_width_of
from stridewise.ops.conv.common.geometry import UNIT_PHASING
from stridewise.ops.conv.common.strips.cut import NEVER, Cut, cut
from stridewise.ops.conv.configs import Tile, tiles_for
from stridewise.ops.conv.problem import INPUT_GRAD, PACKED_W, ConvProblem
from stridewise.ops.conv.solvers import interface
from stridewise.ops.conv.solvers.head.arguments import Fold
from stridewise.ops.conv.solvers.interface import Choices, Launcher, MayWin
from stridewise.ops.layout.repack import packed, pixels_inner

NAME = "head"

_FEW, _MIN_COLUMNS, _MAX_COLUMNS = 8, 16, 64
_MAX_HALO, _MAX_PRODUCTS = 15, 32
_SPILLING = 1.2  # the slowdown when a block's tiles exceed its share of registers


def require_class(problem: ConvProblem, arch: Arch) -> None:
    dense = problem.groups == 1 and not problem.is_wgrad and problem.taps > 1
    require(dense and problem.filter.shape[0] <= _FEW, "it takes results of a few channels")


@functools.lru_cache(64)
def _fold(problem: ConvProblem) -> Fold:
    phases, padding, reach = problem.stride[-1], problem.padding[-1], problem.dilation[-1]
    outs, taps = problem.filter.shape[0], problem.w.shape[-1]
    if problem.direction != INPUT_GRAD:
        require(phases == 1, "the innermost axis has a stride")
        padding, reach = -padding, -reach
    ends = [cdiv(padding - tap * reach, phases) for tap in (0, taps - 1)]
    lowest, halo = min(ends), max(ends) - min(ends)
    slots = next_power_of_2(phases * outs)
    shifts = max(next_power_of_2(halo + 1), _MIN_COLUMNS // slots)
    fits = halo <= _MAX_HALO and shifts * slots <= _MAX_COLUMNS
    require(fits, "the innermost axis has too many taps")
    numbers = (phases, lowest, padding - lowest * phases, reach, taps, halo)
    return Fold(divisor(outs), *numbers, problem.result.shape[-1], Const(shifts), Const(slots))


def _folded(problem: ConvProblem, fold: Fold, tile: Tile) -> Cut | None:
    """The strips with the innermost axis folded: a row is longer by the halo, and has no phases."""
    strips = cut(problem, tile.strip_length, NEVER)
    if strips is None:
        return None
    across, unit = strips.across, UNIT_PHASING._replace(size=fold.result_size)
    phasings = across.phasings and (unit, across.phasings[1])
    across = across._replace(phases=(1, across.phases[1]), phasings=phasings)
    counts = strips.counts._replace(first=strips.counts.first + fold.halo)
    return strips._replace(across=across, counts=counts)


def _blocks(strips: Cut, fold: Fold, tile: Tile) -> int:
    return cdiv(strips.strips, tile.block_m - fold.halo) * prod(strips.across.phases)


def choices(problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices:
    interface.require_limits(problem)
    source, fold = problem.source, _fold(problem)
    columns = fold.SHIFTS.number * fold.SLOTS.number
    vector_width = vector_width_of(source, source.strides[1], source.shape[1])
    item = source.item_bytes
    for tile, cost in tiles_for(arch, NAME, problem.kernel):
        strips = _folded(problem, fold, tile)
        if not strips or strips.products > _MAX_PRODUCTS or strips.strips >= 1 << 30:
            continue
        row, taps = tile.block_m * tile.block_k, strips.strip.TAPS.number
        loaded = (strips.rows * row + taps * columns * tile.block_k) * item
        held = strips.strip.LENGTH.number * tile.block_m * columns
        held += strips.rows * row // 2 if vector_width * item < 4 or problem.tf32 else 0
        if not interface.fits_on_sm(arch, tile, loaded * tile.num_stages, held):
            continue
        steps: float = cdiv(source.shape[1], tile.block_k) * strips.across.taps[1]
        slowdown = (strips.products * (1 + columns / 64) + 2 * strips.rows) / 24 * item / 2
        registers = min(255 * tile.num_warps * arch.warp_size, arch.registers // tile.blocks_per_sm)
        slowdown *= _SPILLING if 2 * held > registers else 1
        misalignment = strips.rows * (source.vector_width / vector_width - 1) / 7 / strips.products
        steps += (columns / _MIN_COLUMNS - 1) / 2  # the final sum over the shifts
        blocks = _blocks(strips, fold, tile)
        yield tile, cost, Work(blocks, steps, problem.nbytes, misalignment, slowdown)


def build(launcher: Launcher) -> None:
    problem, tile = launcher.problem, launcher.tile
    fold, weights = _fold(problem), problem.filter
    strips = _folded(problem, fold, tile)
    assert strips is not None
    channels, copy = weights.shape[1], packed(weights, PACKED_W)
    if weights.strides != copy.strides or not weights.aligned:
        weights = launcher.repack(weights, copy)
    vector_width = gcd(channels, weights.vector_width)
    launcher.fprop_dgrad(
        "stridewise.ops.conv.solvers.head.head_kernel:stridewise_conv_head_fprop_dgrad",
        _blocks(strips, fold, tile),
        {"p_filter": weights},
        p_result=problem.result._replace(aligned=False),
        order=(divisor(strips.across.phases[1]),),
        **strips.arguments(),
        fold=fold,
        source=strips.strides(problem.source, promises=not pixels_inner(problem.source)),
        weights=strips.filter(weights, 0),
        result=strips.strides(problem.result, promises=False),
        fused=problem.epilogue.fused,
        chunks=divisor(cdiv(channels, tile.block_k)),
        runs=channels // vector_width,
        **block_sizes(tile, "MK"),
        VEC=Const(vector_width),
        PIXELS_INNER=pixels_inner(problem.result),
        TF32=problem.tf32,
    )
