"""Ranks and launches the head kernel.

A tile is `block_m` strips of `strip_length` results, and takes `block_k` source channels at a step.
"""

from __future__ import annotations

import functools
from math import gcd, prod

from stridewise.core.recipe import Const, Recipe
from stridewise.core.view import cdiv, next_power_of_2
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Work
from stridewise.ops.common.options import launch_options
from stridewise.ops.common.walks import divisor, vector_width_of
from stridewise.ops.conv.common.geometry import UNIT_PHASING
from stridewise.ops.conv.common.strips.cut import NEVER, Cut, cut
from stridewise.ops.conv.configs import Tile, tiles_for
from stridewise.ops.conv.problem import INPUT_GRAD, PACKED_W, WEIGHT_GRAD, ConvProblem
from stridewise.ops.conv.solvers.head.arguments import Fold
from stridewise.ops.conv.solvers.interface import Choices, MayWin, matrix_unsupported_reason
from stridewise.ops.layout.repack import add_repack, packed, pixels_inner

NAME = "head"

_FEW, _MIN_COLUMNS, _MAX_COLUMNS = 8, 16, 64
_MAX_HALO, _MAX_PRODUCTS = 15, 32
_SPILLING = 1.2


def suits(problem: ConvProblem) -> bool:
    applies = problem.groups == 1 and problem.direction != WEIGHT_GRAD
    return applies and problem.filter.shape[0] <= _FEW and problem.taps > 1


@functools.lru_cache(64)
def _fold(problem: ConvProblem) -> Fold | None:
    phases, padding, reach = problem.stride[-1], problem.padding[-1], problem.dilation[-1]
    outs, taps = problem.filter.shape[0], problem.w.shape[-1]
    if problem.direction != INPUT_GRAD:
        if phases > 1:
            return None
        padding, reach = -padding, -reach
    ends = [cdiv(padding - tap * reach, phases) for tap in (0, taps - 1)]
    lowest, halo = min(ends), max(ends) - min(ends)
    slots = next_power_of_2(phases * outs)
    shifts = max(next_power_of_2(halo + 1), _MIN_COLUMNS // slots)
    if halo > _MAX_HALO or shifts * slots > _MAX_COLUMNS:
        return None
    numbers = (phases, lowest, padding - lowest * phases, reach, taps, halo)
    return Fold(divisor(outs), *numbers, problem.result.shape[-1], Const(shifts), Const(slots))


def _folded(problem: ConvProblem, fold: Fold, tile: Tile) -> Cut | None:
    """The strips with the innermost axis folded: a row is longer by the halo, and has no phases."""
    strips = cut(problem, tile.strip_length, NEVER)
    if strips is None:
        return None
    across = strips.across
    across = across._replace(
        phases=(1, across.phases[1]),
        phasings=across.phasings
        and (UNIT_PHASING._replace(size=fold.result_size), across.phasings[1]),
    )
    return strips._replace(across=across, counts=(strips.counts[0] + fold.halo, *strips.counts[1:]))


def _blocks(strips: Cut, fold: Fold, tile: Tile) -> int:
    return cdiv(strips.strips, tile.block_m - fold.halo) * prod(strips.across.phases)


def choices(problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices | str:
    if unsupported_reason := matrix_unsupported_reason(problem):
        return unsupported_reason
    if not (fold := _fold(problem)):
        return "the innermost axis has a stride, or too many taps"
    source, options, columns = problem.source, [], fold.SHIFTS.value * fold.SLOTS.value
    vector_width = vector_width_of(source, source.strides[1], source.shape[1])
    item = source.item_bytes
    for tile, cost in tiles_for(arch, NAME, problem.kernel):
        strips = _folded(problem, fold, tile)
        if not strips or strips.products > _MAX_PRODUCTS or strips.strips >= 1 << 30:
            continue
        row, taps = tile.block_m * tile.block_k, strips.strip.TAPS.value
        loaded = (strips.rows * row + taps * columns * tile.block_k) * item
        held = strips.strip.LENGTH.value * tile.block_m * columns
        held += strips.rows * row // 2 if vector_width * item < 4 or problem.tf32 else 0
        if arch.platform != "interpreter" and (
            loaded * tile.num_stages > arch.shared_bytes
            or held > 168 * tile.num_warps * arch.warp_size
        ):
            continue
        steps: float = cdiv(source.shape[1], tile.block_k) * strips.across.taps[1]
        slowdown = (strips.products * (1 + columns / 64) + 2 * strips.rows) / 24 * item / 2
        registers = min(255 * tile.num_warps * arch.warp_size, arch.registers // tile.blocks_per_sm)
        slowdown *= _SPILLING if 2 * held > registers else 1
        misalignment = strips.rows * (source.vector_width / vector_width - 1) / 7 / strips.products
        steps += (columns / _MIN_COLUMNS - 1) / 2  # the final sum over the shifts
        options.append(
            (
                tile,
                cost,
                Work(_blocks(strips, fold, tile), steps, problem.nbytes, misalignment, slowdown),
            )
        )
    return options


def build(recipe: Recipe, problem: ConvProblem, arch: Arch, tile: Tile, num_splits: int) -> None:
    fold, weights, epilogue = _fold(problem), problem.filter, problem.epilogue
    strips = fold and _folded(problem, fold, tile)
    assert fold is not None
    assert strips is not None
    channels, copy = weights.shape[1], packed(weights, PACKED_W)
    if weights.strides != copy.strides or not weights.aligned:
        recipe.reserve(copy)
        add_repack(recipe, arch, weights, copy)
        weights = copy
    vector_width = gcd(channels, weights.vector_width)
    recipe.launch(
        "stridewise.ops.conv.solvers.head.head_kernel:stridewise_conv_head_fprop_dgrad",
        _blocks(strips, fold, tile),
        launch_options(arch, tile),
        p_source=problem.source,
        p_filter=weights,
        p_result=problem.result._replace(aligned=False),
        p_bias=epilogue.bias,
        p_residual=epilogue.residual,
        order=(divisor(strips.across.phases[1]),),
        frame=strips.frame(),
        strip=strips.strip,
        axes=strips.across.axes,
        phasings=strips.across.phasings,
        fold=fold,
        source=strips.strides(problem.source, promises=not pixels_inner(problem.source)),
        weights=strips.filter(weights, 0),
        result=strips.strides(problem.result, promises=False),
        fused=epilogue.fused,
        chunks=divisor(cdiv(channels, tile.block_k)),
        runs=channels // vector_width,
        BLOCK_M=Const(tile.block_m),
        BLOCK_K=Const(tile.block_k),
        VEC=Const(vector_width),
        PIXELS_INNER=pixels_inner(problem.result),
        TF32=problem.tf32,
        NUM_XCDS=Const(arch.num_xcds),
    )
