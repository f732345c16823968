"""How a tile of the narrow solver covers a problem."""

from __future__ import annotations

import functools
from math import gcd, prod
from typing import NamedTuple

from stridewise.core.recipe import Const
from stridewise.core.view import cdiv, next_power_of_2
from stridewise.ops.common.walks import divisor, vector_width_of
from stridewise.ops.conv.common.strips.cut import NEVER, OUTER, Cut, cut
from stridewise.ops.conv.configs import Tile
from stridewise.ops.conv.problem import ConvProblem
from stridewise.ops.conv.solvers.narrow.arguments import Packs, Windows

# Values of `Tile.strip_length` that select the sliding kernel, without and with `Windows`.
SLIDING, SHIFTING = 0, -1

_MAX_PRODUCTS, _MAX_HELD = 32, 15  # products unrolled in a step; filter tiles held when sliding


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
def packing_of(problem: ConvProblem, tile: Tile, num_sms: int) -> Packing | None:
    """Packs as many groups as fill the tile, or fewer if that makes a pack whole vectors."""
    innermost = NEVER if tile.strip_length == SHIFTING else OUTER
    strips = cut(problem, max(tile.strip_length, 1), innermost)
    if strips is None or strips.products > _MAX_PRODUCTS:
        return None
    (outs, ins), vector_width = problem.filter.shape[:2], problem.y.vector_width
    most = max(1, min(tile.block_n // max(outs, ins), problem.groups))
    whole = vector_width // gcd(vector_width, ins, outs)
    groups = most // whole * whole or most
    per_tile, terms = tile.block_m, tile.block_k
    if problem.is_wgrad:
        per_tile, terms = terms, per_tile
    per_tap = terms if tile.strip_length == SHIFTING else groups * ins
    packing = Packing(
        strips,
        _packs(problem, strips, groups, per_tap),
        groups,
        cdiv(problem.groups, groups),
        cdiv(groups * outs, tile.block_n),
        cdiv(per_tap * prod(strips.across.taps), terms),
        per_tile,
    )
    if tile.strip_length > SLIDING:
        return packing
    taps, strided = (
        strips.strip.TAPS.number,
        strips.strip.STEP.number * strips.strip.PHASES.number > 1,
    )
    if strided or taps == 1 or taps * packing.chunks > _MAX_HELD or per_tap < groups * ins:
        return None
    shifted = _in_windows(problem, packing) if tile.strip_length == SHIFTING else packing
    return shifted and _lengthened(shifted, num_sms * tile.blocks_per_sm, taps + tile.num_stages)


def _packs(problem: ConvProblem, strips: Cut, groups: int, per_tap: int) -> Packs:
    outs, ins = problem.filter.shape[:2]
    in_vec, out_vec = (
        vector_width_of(view, view.strides[1], count * gcd(problem.groups, groups))
        for view, count in ((problem.source, ins), (problem.target, outs))
    )
    return Packs(
        tuple(map(divisor, (per_tap // in_vec, *strips.across.taps))),
        (divisor(ins), divisor(outs)),
        None if per_tap == groups * ins else groups * ins // in_vec,
        problem.groups * ins // in_vec,
        groups * outs // out_vec,
        problem.groups * outs // out_vec,
        Const(in_vec),
        Const(out_vec),
    )


def _in_windows(problem: ConvProblem, packing: Packing) -> Packing | None:
    """Short rows are one window each. Long ones are cut into windows that overlap."""
    strips, source, result = packing.strips, problem.source, problem.result
    axis = strips.across.axes[0]
    if len(source.shape) != 4 or max(problem.stride) > 1 or problem.precision != "half":
        return None
    in_vec, out_vec = (vector_width_of(v, v.strides[-1], v.shape[-1]) for v in (source, result))
    size = max(16, next_power_of_2(max(source.shape[-1], result.shape[-1])))
    start, advance, period = 0, size, max(in_vec, out_vec)
    if size > packing.per_tile:
        size, ends = packing.per_tile, (axis.origin, axis.origin + (axis.taps - 1) * axis.reach)
        start = min(ends) // in_vec * in_vec
        advance = (size - (max(ends) - start)) // period * period
    if 2 * advance < size:
        return None
    runs = (source.shape[-1] // in_vec, result.shape[-1] // out_vec)
    constants = map(Const, (size, in_vec, out_vec))
    windows = Windows(start, advance, *runs, axis.origin - start, *constants)
    strips = strips._replace(counts=strips.counts._replace(first=cdiv(result.shape[-1], advance)))
    return packing._replace(strips=strips, per_tile=packing.per_tile // size, windows=windows)


def _lengthened(packing: Packing, slots: int, overhead: int) -> Packing:
    """Makes the strips as long as possible while each of the card's `slots` still gets a block."""
    strips, others = packing.strips, prod(packing.order)
    rows = strips.counts.along

    def time(segments: int) -> int:
        blocks = others * cdiv(strips.strips // rows * segments, packing.per_tile)
        return cdiv(blocks, slots) * (cdiv(rows, segments) + overhead)

    filling = cdiv(slots * packing.per_tile * rows, others * strips.strips)
    segments = min((1, max(filling - 1, 1), filling, 2 * filling, 3 * filling), key=time)
    return packing._replace(strips=strips.sliding(segments))
