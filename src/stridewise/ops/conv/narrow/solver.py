"""Ranks and launches the narrow kernels.

A gather's tile is `width` strips by `outs` result channels, `depth` terms at a step. A weight
gradient's is `width` terms by `outs`, `depth` strips at a step. `chunk` is a strip's length, or 0
for the sliding kernel.
"""

from __future__ import annotations

from math import gcd, prod
from typing import NamedTuple

from stridewise.ops.conv.costs import Work
from stridewise.ops.conv.mend import add_mend, flag_of
from stridewise.ops.conv.narrow.arguments import Packs
from stridewise.ops.conv.partials import add_finish, into_parts
from stridewise.ops.conv.problem import PACKED_W, WEIGHT_GRAD, ConvProblem
from stridewise.ops.conv.solver import Choices, MayWin, launch_options, matrix_obstacle
from stridewise.ops.conv.strips.cut import Cut, cut
from stridewise.ops.conv.tiles import ANY, Tile, tiles_for
from stridewise.ops.layout.repack import pixels_inner
from stridewise.ops.shared.walks import divisor, vector_lanes
from stridewise.runtime.arch import Arch
from stridewise.runtime.recipe import WORKSPACE_LIMIT, Const, Recipe
from stridewise.runtime.view import cdiv, make_view

NAME = "narrow"

_KERNELS = "stridewise.ops.conv.narrow.narrow_kernel"
_WIDEST_GROUP, _FEW = 64, 8
_MOST_PRODUCTS, _MOST_HELD = 32, 15  # unrolled in a step; and the filter's tiles, when sliding


def suits(problem: ConvProblem) -> bool:
    outs, ins = problem.filter.shape[:2]
    if problem.groups > 1:
        return 1 < max(ins, outs) <= _WIDEST_GROUP
    fewest = min(ins, outs) if problem.direction == WEIGHT_GRAD else ins  # it may be mirrored
    return fewest <= _FEW and problem.taps > 1


class _Packing(NamedTuple):
    groups: int  # in a pack
    packs: int
    out_tiles: int
    terms: int


def _packing(problem: ConvProblem, strips: Cut, tile: Tile) -> _Packing:
    """As many groups as fill the tile; fewer if that makes a pack whole vectors."""
    (outs, ins), lanes = problem.filter.shape[:2], problem.y.lanes
    most = max(1, min(tile.outs // max(outs, ins), problem.groups))
    whole = lanes // gcd(lanes, ins, outs)
    groups = most // whole * whole or most
    terms = groups * ins * prod(strips.across.taps)
    return _Packing(groups, cdiv(problem.groups, groups), cdiv(groups * outs, tile.outs), terms)


def _packs(problem: ConvProblem, strips: Cut, packing: _Packing) -> Packs:
    (outs, ins), groups = problem.filter.shape[:2], problem.groups
    in_lanes, out_lanes = (
        vector_lanes(view, view.strides[1], count * gcd(groups, packing.groups))
        for view, count in ((problem.source, ins), (problem.target, outs))
    )
    terms = (packing.groups * ins // in_lanes, *strips.across.taps)
    return Packs(
        tuple([divisor(n) for n in terms]),
        (divisor(ins), divisor(outs)),
        groups * ins // in_lanes,
        packing.groups * outs // out_lanes,
        groups * outs // out_lanes,
        Const(in_lanes),
        Const(out_lanes),
    )


def _cut(problem: ConvProblem, arch: Arch, tile: Tile) -> Cut | None:
    """Sliding strips are as long as leaves every multiprocessor its blocks."""
    strips = cut(problem, tile.chunk or 1)
    if strips is None or tile.chunk:
        return strips if strips and strips.products <= _MOST_PRODUCTS else None
    taps, packing = strips.strip.TAPS.value, _packing(problem, strips, tile)
    strided = strips.strip.STEP.value * strips.strip.PHASES.value > 1
    if strided or taps == 1 or taps * cdiv(packing.terms, tile.depth) > _MOST_HELD:
        return None
    others, rows = packing.packs * packing.out_tiles * prod(strips.across.phases), strips.counts[2]

    def time(segments: int) -> float:
        blocks = others * cdiv(strips.strips // rows * segments, tile.width)
        return cdiv(blocks, arch.units * tile.resident) * (
            cdiv(rows, segments) + taps + tile.stages
        )

    filling = cdiv(arch.units * tile.resident * tile.width * rows, others * strips.strips)
    return strips.sliding(
        min({1, max(filling - 1, 1), filling, 2 * filling, 3 * filling}, key=time)
    )


def _work(problem: ConvProblem, arch: Arch, tile: Tile, strips: Cut) -> Work | None:
    """None if the tile does not fit."""
    weight_grad, item = problem.direction == WEIGHT_GRAD, problem.y.item_bytes
    packing, taps, length = _packing(problem, strips, tile), strips.strip.TAPS.value, tile.chunk
    in_lanes, out_lanes = (lanes.value for lanes in _packs(problem, strips, packing)[-2:])
    chunks = cdiv(packing.terms, tile.width if weight_grad else tile.depth)
    rows, products = (strips.rows, strips.products) if length else (chunks, chunks * taps)
    length = length and strips.strip.LENGTH.value
    row, factor = tile.width * tile.depth, tile.outs * tile.depth
    shared = (rows * row + (length if weight_grad else taps * bool(length)) * factor) * tile.stages
    shared += 0 if length else products * factor
    held = (taps if weight_grad else length or taps + 1) * tile.outs * tile.width
    held += rows * row // 2 if in_lanes * item < 4 or problem.tf32 else 0  # through registers
    if arch.platform != "interpreter" and (
        shared * item + 4 * tile.outs * tile.width > arch.shared_bytes
        or held > 168 * tile.warps * arch.wave
    ):
        return None
    stress = rows * (problem.y.lanes / in_lanes - 1) / 7 / products
    drag, blocks = (products + 2 * rows) / 24 * item / 2, packing.packs * packing.out_tiles
    narrowness = (problem.y.lanes / max(out_lanes, strips.lanes(problem.target)) - 1) / 7
    if weight_grad:
        stress += length * narrowness / products
        steps, part_bytes = cdiv(strips.strips, tile.depth), 4 * prod(problem.w.shape)
        return Work(blocks * chunks, steps, problem.nbytes, stress, drag, part_bytes)
    blocks *= prod(strips.across.phases)
    if blocks * chunks * taps * factor * item > WORKSPACE_LIMIT:
        return None
    stores = (0.1 + narrowness) * problem.result.nbytes * pixels_inner(problem.result)
    steps = chunks if length else strips.strip.LENGTH + taps - 1  # type: ignore[operator]
    blocks *= cdiv(strips.strips, tile.width)
    return Work(blocks, steps, problem.nbytes, stress, drag, 0, False, stores)


def choices(problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices | str:
    if obstacle := matrix_obstacle(problem):
        return obstacle
    if problem.groups == 1 and problem.filter.shape[1] > _FEW:
        return "the source has too many channels"
    found = []
    for tile, cost in tiles_for(arch.generation, f"{NAME}.{problem.kernel}", ANY):
        strips = _cut(problem, arch, tile)
        if (work := strips and _work(problem, arch, tile, strips)) and work.blocks < 1 << 30:
            found.append((tile, cost, work))
    return found


def build(recipe: Recipe, problem: ConvProblem, arch: Arch, tile: Tile, parts: int) -> None:
    if problem.direction == WEIGHT_GRAD:
        _add_weight_grad(recipe, problem, arch, tile, parts)
    else:
        _add_gather(recipe, problem, arch, tile)


def _add_gather(recipe: Recipe, problem: ConvProblem, arch: Arch, tile: Tile) -> None:
    strips, epilogue = _cut(problem, arch, tile), problem.epilogue
    assert strips is not None
    packing, across = _packing(problem, strips, tile), strips.across
    packs, steps = _packs(problem, strips, packing), cdiv(packing.terms, tile.depth)
    order = (packing.out_tiles, packing.packs, prod(across.phases))
    count = strips.strip.TAPS.value * steps * prod(order)
    tiles = make_view(PACKED_W, problem.w.dtype, (count * tile.outs * tile.depth,), (1,))
    recipe.reserve(tiles)
    flag = flag_of(recipe) if packing.groups > 1 else None
    recipe.launch(
        f"{_KERNELS}:arrange",
        count,
        {"num_warps": 4},
        p_w=problem.w._replace(aligned=False),
        p_tiles=tiles,
        p_flag=flag,
        order=tuple([divisor(n) for n in (strips.strip.TAPS.value, steps, *order[:2])]),
        axes=across.axes,
        phasings=across.phasings,
        packs=packs,
        w=strips.filter(problem.filter, problem.group_stride, promises=False),
        BO=Const(tile.outs),
        BR=Const(tile.depth),
    )
    recipe.launch(
        f"{_KERNELS}:{'gather' if tile.chunk else 'slide'}",
        prod(order) * cdiv(strips.strips, tile.width),
        launch_options(arch, tile),
        p_source=problem.source,
        p_tiles=tiles,
        p_result=problem.result,
        p_bias=epilogue.bias,
        p_residual=epilogue.residual,
        p_flag=flag,
        order=tuple([divisor(n) for n in order]),
        frame=strips.frame(strips.lanes(problem.result)),
        strip=strips.strip,
        axes=across.axes,
        phasings=across.phasings,
        packs=packs,
        source=strips.strides(problem.source),
        result=strips.strides(problem.result),
        fused=epilogue.fused,
        steps=steps if tile.chunk else Const(steps),
        BP=Const(tile.width),
        BO=Const(tile.outs),
        BR=Const(tile.depth),
        SWAP=tile.swap,
        TF32=problem.tf32,
    )
    if flag:
        add_mend(recipe, problem, arch, flag)


def _add_weight_grad(
    recipe: Recipe, problem: ConvProblem, arch: Arch, tile: Tile, parts: int
) -> None:
    strips = cut(problem, tile.chunk)
    assert strips is not None
    inner, p_w, part_stride = into_parts(recipe, problem, parts)
    packing, steps = _packing(problem, strips, tile), cdiv(strips.strips, tile.depth)
    order = (cdiv(packing.terms, tile.width), packing.out_tiles, packing.packs)
    recipe.launch(
        f"{_KERNELS}:weight_grad",
        prod(order) * parts,
        launch_options(arch, tile),
        p_x=problem.x,
        p_y=problem.y,
        p_w=p_w._replace(aligned=False),
        order=tuple([divisor(n) for n in order]),
        frame=strips.frame(strips.lanes(problem.y)),
        strip=strips.strip,
        axes=strips.across.axes,
        packs=_packs(problem, strips, packing),
        x=strips.strides(problem.x),
        y=strips.strides(problem.y),
        w=strips.filter(inner.filter, inner.group_stride, promises=False),
        steps=steps,
        part_steps=cdiv(steps, parts),
        part_stride=part_stride.value,
        BP=Const(tile.depth),
        BO=Const(tile.outs),
        BR=Const(tile.width),
        SWAP=tile.swap,
        TF32=problem.tf32,
    )
    add_finish(recipe, problem, arch, parts)
