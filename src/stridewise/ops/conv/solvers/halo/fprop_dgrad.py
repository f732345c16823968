"""Ranks and launches the halo kernel of fprop and dgrad."""

from __future__ import annotations

import functools
from math import inf, prod
from typing import NamedTuple

from stridewise.core.errors import require
from stridewise.core.recipe import Const
from stridewise.core.view import View, cdiv
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Work, lower_bound
from stridewise.ops.common.options import block_sizes, pipeline_options
from stridewise.ops.common.tma import addressable, writable
from stridewise.ops.common.walks import divisor
from stridewise.ops.conv.configs import Tile, tiles_for
from stridewise.ops.conv.problem import PACKED_X, PACKED_Y, ConvProblem
from stridewise.ops.conv.solvers.halo import planes
from stridewise.ops.conv.solvers.halo.arguments import Operand, Ring, Schedule, Taps
from stridewise.ops.conv.solvers.halo.planes import (
    BYTES_PER_CYCLE,
    MAX_STAGES,
    PAGE,
    PAGES,
    Plane,
    Source,
)
from stridewise.ops.conv.solvers.hopper.maps import flat_taps, leading
from stridewise.ops.conv.solvers.interface import Choices, Launcher, MayWin

_BLOCK, _PIECE = 128, 32  # positions in a block of the result, and in a channels-first piece of it
_MAX_TAPS = 12  # along W, since they are unrolled
_PAUSE = 130  # the cycles between two of the filter's rows, on an H100
_SHALLOW = 1.1  # the slowdown with only two of the filter's rows in flight
_STRIDED = 1.1  # that of gathering every other pixel


class Layout(NamedTuple):
    slowdown: float
    plane: Plane
    weights: Operand
    pages: tuple[int, int, int]  # of a plane, of a filter's row and of a block of the result


def _source(problem: ConvProblem) -> Source:
    source, weights, result = problem.source, problem.filter, problem.result
    inner, residual = 1 if source.strides[1] == 1 else -1, problem.epilogue.residual
    require(problem.w.shape[-1] <= _MAX_TAPS, "the filter's rows are too long")
    require(addressable(source, inner), "the input is not in whole vectors")
    padded = inner == 1 and result.slot in (PACKED_X, PACKED_Y)  # to whole vectors
    require((addressable if padded else writable)(result, inner), "TMA cannot write this output")
    require(not residual or addressable(residual, inner), "the residual has another layout")
    readable = addressable(weights, 1) or (not problem.tf32 and addressable(weights, 0))
    require(readable and flat_taps(weights), "the filter is not channels-last in vectors")
    return planes.source_of(problem, inner != 1)


def choices(problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices:
    source, (outs, channels), nbytes = _source(problem), problem.filter.shape[:2], problem.nbytes
    pixels, outs_inner = prod(source.positions), not addressable(problem.filter, 1)
    options = []
    for tile, cost in tiles_for(arch, "halo", problem.kernel, problem.precision):
        out_tiles, steps = cdiv(outs, tile.block_n), problem.taps * cdiv(channels, tile.block_k)
        least = lower_bound(cost, out_tiles * cdiv(pixels, tile.block_m), steps, arch.num_sms)
        options.append((least, tile, cost, out_tiles, steps))
    for least, tile, cost, out_tiles, steps in sorted(options):
        if may_win(least) and (layout := _layout(source, tile, outs_inner)):
            blocks = layout.plane.box.boxes * out_tiles
            if blocks < 1 << 28:
                yield tile, cost, Work(blocks, steps, nbytes, source.pixels_inner, layout.slowdown)


@functools.lru_cache(256)
def _layout(source: Source, tile: Tile, outs_inner: bool) -> Layout | None:
    """The box that costs least."""
    taps, item = source.axes[0].taps, source.item
    row_bytes = taps * tile.block_n * tile.block_k * item
    span = planes.widest_span(tile.block_n * item) if outs_inner else tile.block_k * item
    pieces = tile.block_n * item // span if outs_inner else 1
    weights = planes.operand(pieces, row_bytes // pieces, tile.block_n // pieces, span)
    row_pages, block_pages = pieces * weights.piece_pages, _BLOCK * tile.block_n * item // PAGE
    steps = taps * tile.block_m // 64 * tile.block_k * item // 32
    best, least = None, inf
    for box in planes.boxes_of(
        source.positions, tile.block_m, _PIECE if source.pixels_inner else 8, 128
    ):
        if box.boxes >= least:
            break
        if not source.pixels_inner and prod(box.sides) < _BLOCK:
            continue
        for rows in dict.fromkeys((source.axes[1].taps, 1)):
            if not (plane := planes.plane_of(source, box, rows, tile.block_k)):
                continue
            spare = PAGES - 1 - 2 * (plane.pages * box.segments + row_pages) - block_pages
            loads = plane.load_cycles * box.segments / rows + row_bytes / BYTES_PER_CYCLE
            slowdown = planes.slowdown(loads, steps, tile.block_n, _PAUSE)
            slowdown *= _SHALLOW if spare < row_pages else 1
            slowdown *= _STRIDED if source.axes[0].step > 1 else 1
            if spare >= 0 and box.boxes * slowdown < least:
                best, least = plane, box.boxes * slowdown
    if best is None:
        return None
    pages = (best.pages * best.box.segments, row_pages, block_pages)
    return Layout(least / best.box.boxes, best, weights, pages)


@functools.lru_cache(256)
def _stages(pages: tuple[int, int, int], rows: int, blocks: int) -> list[int]:
    """The stages of each ring, given in the order in which they help."""
    stages, spare = [2, 2, 1], PAGES - 1 - 2 * (pages[0] + pages[1]) - pages[2]
    wishes = [1, *[0] * (rows == 1), *[2] * (blocks > 1), 1, 0, *[2] * (blocks - 2)]
    for ring in wishes + [*[1] * rows, 0] * MAX_STAGES:
        if pages[ring] <= spare and stages[ring] < MAX_STAGES:
            stages[ring], spare = stages[ring] + 1, spare - pages[ring]
    return stages


def _stages_beside_filter(pages: tuple[int, int, int], steps: int, blocks: int) -> list[int] | None:
    """The stages of each ring if the whole filter stays in its own, and enough others then fit."""
    staged = min(blocks, 2)
    spare = PAGES - 1 - steps * pages[1] - staged * pages[2]
    fits = 2 <= steps <= MAX_STAGES and spare >= 3 * pages[0]
    return [min(spare // pages[0], MAX_STAGES), steps, staged] if fits else None


def _at_once(tile: Tile, taps: int, item: int) -> int:
    """Narrow products are short, so more of them must hide a gather. Each step needs two sets of
    fragments, which take turns."""
    blocks = tile.block_m // _BLOCK
    most = blocks if tile.block_k * item > 32 else blocks // 2
    return min(most, 4 if taps * tile.block_n <= 64 else 2 if taps * tile.block_n <= 128 else 1)


def build(launcher: Launcher) -> None:
    problem, tile, epilogue = launcher.problem, launcher.tile, launcher.problem.epilogue
    source, outs_inner = _source(problem), not addressable(problem.filter, 1)
    layout = _layout(source, tile, outs_inner)
    assert layout is not None
    plane, pages, blocks = layout.plane, layout.pages, tile.block_m // _BLOCK
    outs, taps, inner = problem.filter.shape[0], source.axes[0].taps, source.pixels_inner
    halo = planes.halo_argument(source, plane, plane.pages)
    out_tiles = cdiv(outs, tile.block_n)
    tiles = out_tiles * plane.box.boxes
    grid = min(tiles, launcher.arch.num_sms)
    steps = cdiv(source.channels, tile.block_k) * problem.taps // taps
    # A program's tiles all have the same N tile, and so the same filter, if the grid allows it.
    # Keeping it pays only beside a channels-first source, whose own loads are slow.
    may_stay = inner and grid % out_tiles == 0
    resident = _stages_beside_filter(pages, steps, blocks) if may_stay else None
    stages = resident or _stages(pages, plane.rows, blocks)
    first_row = 1 + pages[0] * stages[0]
    first_block = first_row + pages[1] * stages[1]

    def block_map(view: View) -> object:
        if inner:
            return planes.activation_map(view, (_PIECE, 1, 1, 1), tile.block_n, True, False)
        channels = planes.widest_span(tile.block_n * source.item) // source.item
        return planes.activation_map(view, leading(plane.box.sides, _BLOCK), channels, False, False)

    weights, sides = problem.filter, (tile.block_k, tile.block_n)
    if outs_inner:
        weights, sides = weights.swapped(), (layout.weights.piece_channels, tile.block_k)
    all_taps, tap_stride = flat_taps(weights) or (0, 0)
    sizes = (weights.shape[1], weights.shape[0], all_taps, 1, 1)
    strides = (1, weights.strides[0], tap_stride, 0, 0)
    launcher.recipe.launch(
        "stridewise.ops.conv.solvers.halo.fprop_dgrad_kernel:stridewise_conv_halo_fprop_dgrad",
        grid,
        pipeline_options(tile),
        t_source=planes.halo_map(problem.source, source, plane, problem.tf32),
        t_filter=planes.paged_map(
            weights, sizes, strides, (*sides, taps, 1, 1), True, problem.tf32
        ),
        t_result=block_map(problem.result),
        t_residual=epilogue.residual and block_map(epilogue.residual),
        p_bias=epilogue.bias,
        schedule=Schedule(
            tiles, divisor(out_tiles), steps // plane.rows, plane.rows, grid if resident else tiles
        ),
        boxes=planes.boxes_argument(source, plane.box),
        halo=halo,
        taps=Taps(Const(source.tap_offsets), Const(source.axes[0].step if inner else 1)),
        weights=layout.weights,
        planes=Ring(0, 1, pages[0], stages[0], plane.nbytes * plane.box.segments),
        rows=Ring(
            32,
            first_row,
            pages[1],
            stages[1],
            taps * prod(sides) * layout.weights.pieces * source.item,
        ),
        results=Ring(
            64, first_block, pages[2], stages[2], pages[2] * PAGE * bool(epilogue.residual)
        ),
        fused=epilogue.fused,
        outs=outs,
        **block_sizes(tile),
        AT_ONCE=Const(_at_once(tile, taps, source.item)),
        PAGES=Const(PAGES),
        OUTS_INNER=outs_inner,
        PIXELS_INNER=inner,
    )
