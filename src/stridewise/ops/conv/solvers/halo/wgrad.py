"""Ranks and launches the halo kernel of wgrad.

A tile's `block_m` is the most rows that its registers hold, and its `block_k` the largest box.
"""

from __future__ import annotations

import functools
from math import inf, prod
from typing import NamedTuple

from stridewise.core.errors import require
from stridewise.core.recipe import WORKSPACE_LIMIT, Const
from stridewise.core.view import View, cdiv, make_view
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Work, lower_bound
from stridewise.ops.common.options import pipeline_options
from stridewise.ops.common.tma import addressable
from stridewise.ops.common.walks import divisor
from stridewise.ops.conv.common.geometry import as_read
from stridewise.ops.conv.common.wgrad_nan_fixup import add_overhang_fixup
from stridewise.ops.conv.configs import Tile, tiles_for
from stridewise.ops.conv.problem import PACKED_X, PACKED_Y, ConvProblem
from stridewise.ops.conv.solvers.halo import planes
from stridewise.ops.conv.solvers.halo.arguments import Ring, SplitSchedule, Taps, Units
from stridewise.ops.conv.solvers.halo.planes import MAX_STAGES, PAGE, PAGES, Box, Plane, Source
from stridewise.ops.conv.solvers.interface import Choices, Launcher, MayWin, is_dense_filter
from stridewise.ops.layout.repack import in_rows, packed, repack_us

_WARPS, _UNIT = 8, 16  # a unit has so many channels
_REGISTERS = 200  # of a thread, beside those for addresses
_SHALLOW = 1.15  # the slowdown with only two stages
_SHORT_ROW, _MANY_SAMPLES = 24, 16  # TMA is slow on a shorter row of TF32
_EMPTIEST = 16  # other solvers beat a 16-bit tile with fewer than one useful row in so many
_PAUSE = 8  # what the end of a box costs, in positions


class Cut(NamedTuple):
    """How the filter's (tap, channel) pairs fall into sets of planes."""

    rows: int  # of the filter, in a plane
    chunk: int
    sets: int
    planes: int  # in a set
    units: int  # of a warp


class Layout(NamedTuple):
    slowdown: float
    cut: Cut
    plane: Plane
    stages: int


class Readable(NamedTuple):
    """A problem as the kernel reads it."""

    problem: ConvProblem
    source: Source
    copies: list[tuple[View, View]]  # to make first: each view, and its copy


def _readable(problem: ConvProblem) -> Readable:
    """The tensor cores cannot transpose TF32, so K must run along memory. If it does not, the
    operands are copied into rows of whole vectors, or with their samples as the rows."""
    x, y, copies = problem.x, problem.y, []
    if problem.tf32:
        require(not {x.slot, y.slot} & {PACKED_X, PACKED_Y}, "it reads TF32 channels-first")
        good_rows = y.shape[-1] >= _SHORT_ROW and addressable(y, -1)
        dense = all(view.span == prod(view.shape) for view in (x, y))
        if not good_rows and dense and y.shape[0] >= _MANY_SAMPLES and len(y.shape) < 5:
            (x, x_copy), (y, y_copy) = _samples_inner(x, PACKED_X), _samples_inner(y, PACKED_Y)
            w, copies = problem.w, [x_copy, y_copy]
            problem = problem._replace(
                w=w._replace(shape=(*w.shape, 1), strides=(*w.strides, 0)),
                stride=(*problem.stride, 1),
                padding=(*problem.padding, 0),
                dilation=(*problem.dilation, 1),
            )
        else:
            pairs = ((x, PACKED_X), (y, PACKED_Y))
            x, y = (v if addressable(v, -1) else in_rows(v, slot) for v, slot in pairs)
            copies = [pair for pair in ((problem.x, x), (problem.y, y)) if pair[0] != pair[1]]
        problem = problem._replace(x=x, y=y)
    inner = -1 if problem.tf32 or x.strides[1] != 1 else 1
    require(addressable(x, inner) and addressable(y, inner), "x and y are not alike, in vectors")
    return Readable(problem, planes.source_of(problem, inner != 1), copies)


def _samples_inner(view: View, slot: int) -> tuple[View, tuple[View, View]]:
    """A dense tensor's copy as one sample whose last axis is the batch, and the repack that makes
    it: the samples are that one's channels."""
    batch, *sizes = view.shape
    matrix = view._replace(shape=(1, batch, prod(sizes)), strides=(0, view.strides[0], 1))
    require(view.strides[0] == prod(sizes), "the samples are interleaved")
    copy = packed(matrix, slot)
    strides = [stride * copy.strides[2] for stride in view.strides[1:]]
    return make_view(slot, view.dtype, (1, *sizes, batch), (0, *strides, 1)), (matrix, copy)


def _unrolled(source: Source) -> int:
    """The taps in a unit. Those of a 16-bit row share the words that they gather."""
    return source.axes[0].taps if source.pixels_inner and source.item == 2 else 1


def choices(problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices:
    _, source, copies = _readable(problem)
    inner, outs, entries = source.pixels_inner, problem.w.shape[0], prod(problem.w.shape)
    require(4 * entries <= WORKSPACE_LIMIT, "the filter is too large")
    copies_us = sum([repack_us(view, arch) for view, _ in copies])
    staged, pixels, options = not is_dense_filter(problem.w), prod(source.positions), []
    for tile, cost in tiles_for(arch, "halo", problem.kernel, problem.precision):
        if not problem.tf32 and entries // outs * _EMPTIEST < tile.block_m:
            continue
        if problem.tf32 and problem.taps == 1 and tile.block_n > tile.block_m:
            continue  # with no taps to share them, its loads take longer than its products
        steps = entries / outs / tile.block_m * pixels / tile.block_k
        least = lower_bound(cost._replace(block=0), cdiv(outs, tile.block_n), steps, arch.num_sms)
        options.append((copies_us + least, tile, cost))
    for least, tile, cost in sorted(options):
        if may_win(least) and (layout := _layout(source, tile)):
            blocks, boxes = cdiv(outs, tile.block_n) * layout.cut.sets, layout.plane.box.boxes
            work = Work(blocks, boxes, problem.nbytes, inner, layout.slowdown, 4 * entries, staged)
            if boxes < 1 << 30:
                yield tile, cost, work._replace(copies_us=copies_us)


def _cuts(source: Source, tile: Tile) -> list[Cut]:
    """Those that fit the registers, the cheapest first, as judged on a typical box."""
    (across, down, deep), taps = source.axes, _unrolled(source)
    room, options = tile.block_m // (_UNIT * _WARPS) // taps * _WARPS, []
    box = Box(1, (32, 4, 1, 1) if down.taps > 1 else (32, 1, 1, 4), 1)
    for rows in dict.fromkeys((down.taps, 1)):
        for chunk in (16, 32, 64, 128, 256)[: 5 if source.pixels_inner else 3]:
            each = across.taps // taps * rows * chunk // _UNIT
            plane = planes.plane_of(source, box, rows, chunk) if each <= room else None
            if not plane or chunk >= 2 * max(source.channels, _UNIT):
                break
            count = cdiv(source.channels, chunk) * down.taps // rows * deep.taps
            sets = cdiv(count, room // each)
            cut = Cut(rows, chunk, sets, cdiv(count, sets), cdiv(cdiv(count, sets) * each, _WARPS))
            options.append((sets * _slowdown(source, tile, cut, plane), -chunk, cut))
    return [cut for *_, cut in sorted(options)]


def _slowdown(source: Source, tile: Tile, cut: Cut, plane: Plane) -> float:
    """A box's time, over that of a full tile with no loads."""
    box, rows = plane.box, cut.units * _unrolled(source) * _UNIT * _WARPS
    loads = cut.planes * plane.load_cycles * box.segments
    loads += box.volume * tile.block_n * source.item / planes.BYTES_PER_CYCLE
    steps = rows // 64 * box.volume * source.item // 32
    share = rows / tile.block_m * (box.volume + _PAUSE) / tile.block_k
    return share * planes.slowdown(loads, steps, tile.block_n)


def _segment_pages(source: Source, tile: Tile, cut: Cut, plane: Plane) -> int:
    grad_bytes = prod(plane.box.sides) * tile.block_n * source.item
    return cdiv(grad_bytes, PAGE) + cut.planes * plane.pages


@functools.lru_cache(256)
def _layout(source: Source, tile: Tile) -> Layout | None:
    # A channels-first row of y is one swizzled row of the right operand.
    widths = (32 // source.item, 128 // source.item) if source.pixels_inner else (8, 128)
    for cut in _cuts(source, tile):
        best, least = None, inf
        for volume in (tile.block_k, tile.block_k // 2, tile.block_k // 4):
            for box in planes.boxes_of(source.positions, volume, *widths):
                plane = planes.plane_of(source, box, cut.rows, cut.chunk)
                if not plane or prod(box.sides) * source.item < 64:  # a piece must fill its pages
                    continue
                stages = (PAGES - 1) // (_segment_pages(source, tile, cut, plane) * box.segments)
                slowdown = _slowdown(source, tile, cut, plane) * (_SHALLOW if stages < 3 else 1)
                if stages > 1 and box.boxes * slowdown < least:
                    best = Layout(slowdown, cut, plane, min(stages, MAX_STAGES))
                    least = box.boxes * slowdown
        if best:
            return best
    return None


def _at_once(blocks: int, taps: int, columns: int) -> int:
    """The fragments to gather together: two such sets must fit in the registers beside the sums."""
    room = max(1, (_REGISTERS - blocks * columns // 2 - 4 * taps) // 8)
    count = cdiv(blocks, cdiv(blocks, room))
    return count // taps * taps or count


def build(launcher: Launcher) -> None:
    problem, source, copies = _readable(launcher.problem)
    tile, num_splits, inner = launcher.tile, launcher.num_splits, source.pixels_inner
    layout = _layout(source, tile)
    assert layout is not None
    cut, plane, box, item = layout.cut, layout.plane, layout.plane.box, source.item
    for view, copy in copies:
        launcher.repack(view, copy)
    launcher.recipe.copies += len(copies)
    pages, (w, h, d, _) = _segment_pages(source, tile, cut, plane), box.sides
    span = w * item if inner else planes.widest_span(tile.block_n * item)
    pieces, grad_bytes = (
        1 if inner else tile.block_n * item // span,
        prod(box.sides) * tile.block_n * item,
    )
    grads = planes.operand(pieces, grad_bytes // pieces, tile.block_n // pieces, span)
    row = span * (tile.block_n if inner else w)
    grad_strides = (item if inner else span, row, row * h, row * h * d)
    halo, offsets = planes.halo_argument(source, plane, pages), source.tap_offsets
    if _unrolled(source) == 1 and (not inner or item == 4):
        lead = offsets[0] * (item if inner else halo.swizzle)
        halo, offsets = halo._replace(first_tap=halo.first_tap + lead), (0,)
    bits = tile.block_k.bit_length() - 1  # every box has as many, so that they share a kernel

    def padded(strides: tuple[int, ...]) -> tuple[int, ...]:
        return (*strides, *(0,) * (bits - len(strides)))

    outs, taps = problem.w.shape[0], tuple([axis.taps for axis in source.axes])
    order = (cdiv(outs, tile.block_n), cut.sets)
    tiles, steps = prod(order) * num_splits, box.volume * item // 64
    splits = (cut.planes, cdiv(box.boxes, num_splits), box.boxes, steps)
    units = (taps[0] // len(offsets), cut.rows, cut.chunk // _UNIT)
    nbytes = (grad_bytes + cut.planes * plane.nbytes) * box.segments
    with launcher.dense_filter() as p_w:
        launcher.recipe.launch(
            "stridewise.ops.conv.solvers.halo.wgrad_kernel:stridewise_conv_halo_wgrad",
            min(tiles, launcher.arch.num_sms),
            pipeline_options(tile),
            t_x=planes.halo_map(as_read(problem), source, plane, problem.tf32),
            t_y=planes.activation_map(
                problem.y, box.sides, grads.piece_channels, inner, problem.tf32
            ),
            p_w=p_w,
            schedule=SplitSchedule(tiles, tuple(map(divisor, order)), *splits),
            boxes=planes.boxes_argument(source, box),
            halo=halo._replace(bit_strides=padded(halo.bit_strides)),
            taps=Taps(Const(offsets), Const(source.axes[0].step if inner else 1)),
            units=Units(tuple(map(divisor, units)), taps, source.channels),
            grads=grads,
            grad_strides=padded(planes.bit_strides(box, grad_strides, pages * PAGE)),
            ring=Ring(0, 1, pages * box.segments, layout.stages, nbytes),
            outs=outs,
            BLOCK_N=Const(tile.block_n),
            UNITS=Const(cut.units),
            AT_ONCE=Const(_at_once(cut.units * len(offsets), len(offsets), tile.block_n)),
            PAGES=Const(PAGES),
            PIXELS_INNER=inner,
            SWIZZLED=not source.pitch,
        )
    if problem.taps > 1:  # `as_read` keeps a single tap's overhang off x
        dims, rank = range(len(problem.x.shape) - 1, 1, -1), len(launcher.problem.x.shape)
        sides = zip(dims, (w * box.segments, h, d), strict=False)
        own = [(dim, side) for dim, side in sides if dim < rank]
        add_overhang_fixup(launcher.recipe, launcher.problem, launcher.arch, own)
