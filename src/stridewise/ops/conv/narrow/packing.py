"""How a tile of the narrow solver covers a problem."""

from __future__ import annotations

import functools
from math import gcd, prod
from typing import NamedTuple

from stridewise.ops.conv.narrow.arguments import Packs, Windows
from stridewise.ops.conv.problem import WEIGHT_GRAD, ConvProblem
from stridewise.ops.conv.strips.cut import NEVER, OUTER, Cut, cut
from stridewise.ops.conv.tiles import Tile
from stridewise.ops.shared.walks import divisor, vector_lanes
from stridewise.runtime.recipe import Const
from stridewise.runtime.view import cdiv, power_of_two

SLIDING, SHIFTING = 0, -1  # as a tile's `chunk`: the sliding kernel, without and with windows

_MOST_PRODUCTS, _MOST_HELD = 32, 15  # unrolled in a step; and the filter's tiles, when sliding


class Packing(NamedTuple):
    strips: Cut
    packs: Packs
    groups: int  # in a pack
    pack_count: int
    out_tiles: int
    chunks: int  # of a pack's terms
    per_tile: int  # the strips, or windows, in a tile
    windows: Windows | None = None

    @property
    def strip_tiles(self) -> int:
        return cdiv(self.strips.strips, self.per_tile)

    @property
    def order(self) -> tuple[int, ...]:
        return self.out_tiles, self.pack_count, prod(self.strips.across.phases)


@functools.lru_cache(256)
def packing_of(problem: ConvProblem, tile: Tile, units: int) -> Packing | None:
    """As many groups as fill the tile; fewer if that makes a pack whole vectors."""
    strips = cut(problem, max(tile.chunk, 1), NEVER if tile.chunk == SHIFTING else OUTER)
    if strips is None or strips.products > _MOST_PRODUCTS:
        return None
    (outs, ins), lanes = problem.filter.shape[:2], problem.y.lanes
    most = max(1, min(tile.outs // max(outs, ins), problem.groups))
    whole = lanes // gcd(lanes, ins, outs)
    groups = most // whole * whole or most
    per_tile, depth = tile.width, tile.depth
    if problem.direction == WEIGHT_GRAD:
        per_tile, depth = depth, per_tile
    per_tap = depth if tile.chunk == SHIFTING else groups * ins
    found = Packing(
        strips,
        _packs(problem, strips, groups, per_tap),
        groups,
        cdiv(problem.groups, groups),
        cdiv(groups * outs, tile.outs),
        cdiv(per_tap * prod(strips.across.taps), depth),
        per_tile,
    )
    if tile.chunk > SLIDING:
        return found
    taps, strided = strips.strip.TAPS.value, strips.strip.STEP.value * strips.strip.PHASES.value > 1
    if strided or taps == 1 or taps * found.chunks > _MOST_HELD or per_tap < groups * ins:
        return None
    shifted = _in_windows(problem, found) if tile.chunk == SHIFTING else found
    return shifted and _lengthened(shifted, units * tile.resident, taps + tile.stages)


def _packs(problem: ConvProblem, strips: Cut, groups: int, per_tap: int) -> Packs:
    outs, ins = problem.filter.shape[:2]
    in_lanes, out_lanes = (
        vector_lanes(view, view.strides[1], count * gcd(problem.groups, groups))
        for view, count in ((problem.source, ins), (problem.target, outs))
    )
    return Packs(
        tuple(map(divisor, (per_tap // in_lanes, *strips.across.taps))),
        (divisor(ins), divisor(outs)),
        None if per_tap == groups * ins else groups * ins // in_lanes,
        problem.groups * ins // in_lanes,
        groups * outs // out_lanes,
        problem.groups * outs // out_lanes,
        Const(in_lanes),
        Const(out_lanes),
    )


def _in_windows(problem: ConvProblem, packing: Packing) -> Packing | None:
    """Short rows are one window each. Long ones are cut into windows that overlap."""
    strips, source, result = packing.strips, problem.source, problem.result
    axis = strips.across.axes[0]
    if len(source.shape) != 4 or max(problem.stride) > 1 or problem.precision != "half":
        return None
    in_lanes, out_lanes = (vector_lanes(v, v.strides[-1], v.shape[-1]) for v in (source, result))
    size = max(16, power_of_two(max(source.shape[-1], result.shape[-1])))
    start, advance, period = 0, size, max(in_lanes, out_lanes)
    if size > packing.per_tile:
        size, ends = packing.per_tile, (axis.origin, axis.origin + (axis.taps - 1) * axis.reach)
        start = min(ends) // in_lanes * in_lanes
        advance = (size - (max(ends) - start)) // period * period
    if 2 * advance < size:
        return None
    runs = (source.shape[-1] // in_lanes, result.shape[-1] // out_lanes)
    constants = map(Const, (size, in_lanes, out_lanes))
    windows = Windows(start, advance, *runs, axis.origin - start, *constants)
    strips = strips._replace(counts=(cdiv(result.shape[-1], advance), *strips.counts[1:]))
    return packing._replace(strips=strips, per_tile=packing.per_tile // size, windows=windows)


def _lengthened(packing: Packing, slots: int, overhead: int) -> Packing:
    """Strips as long as still gives each of the card's `slots` a block."""
    strips, others = packing.strips, prod(packing.order)
    rows = strips.counts[2]

    def time(segments: int) -> int:
        blocks = others * cdiv(strips.strips // rows * segments, packing.per_tile)
        return cdiv(blocks, slots) * (cdiv(rows, segments) + overhead)

    filling = cdiv(slots * packing.per_tile * rows, others * strips.strips)
    segments = min((1, max(filling - 1, 1), filling, 2 * filling, 3 * filling), key=time)
    return packing._replace(strips=strips.sliding(segments))
