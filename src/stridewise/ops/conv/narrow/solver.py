"""Ranks and launches the narrow kernels.

A gather's tile is `width` strips by `outs` result channels, `depth` terms at a step. A weight
gradient's is `width` terms by `outs`, `depth` strips at a step. `chunk` is a strip's length, or
names a form of the sliding kernel.
"""

from __future__ import annotations

from math import prod

from stridewise.ops.conv.fixup import add_overhang_fixup
from stridewise.ops.conv.mend import add_mend, flag_of
from stridewise.ops.conv.narrow.packing import SLIDING, Packing, packing_of
from stridewise.ops.conv.partials import add_finish, into_parts
from stridewise.ops.conv.problem import PACKED_W, WEIGHT_GRAD, ConvProblem
from stridewise.ops.conv.solver import Choices, MayWin, matrix_obstacle
from stridewise.ops.conv.tiles import ANY, Tile, tiles_for
from stridewise.ops.layout.repack import pixels_inner
from stridewise.ops.shared.costs import Work
from stridewise.ops.shared.options import launch_options
from stridewise.ops.shared.walks import divisor
from stridewise.runtime.arch import Arch
from stridewise.runtime.recipe import WORKSPACE_LIMIT, Const, Recipe
from stridewise.runtime.view import cdiv, make_view

NAME = "narrow"

_PACKAGE = "stridewise.ops.conv.narrow"
_WIDEST_GROUP, _FEW = 64, 8
_PLANES = 2.0  # scalar loads from a pack's many planes, against those from a stem's few
_STRADDLING = 0.2  # for each further reading of a gradient that is not whole sectors
_SPILLING = 1.3
_INTERLEAVED = 12.0  # the drag of phases that each write a part of every sector


def suits(problem: ConvProblem) -> bool:
    outs, ins = problem.filter.shape[:2]
    if problem.groups > 1:
        return 1 < max(ins, outs) <= _WIDEST_GROUP
    fewest = min(ins, outs) if problem.direction == WEIGHT_GRAD else ins  # it may be mirrored
    return fewest <= _FEW and problem.taps > 1


def _work(problem: ConvProblem, arch: Arch, tile: Tile, packing: Packing) -> Work | None:
    """None if the tile does not fit."""
    weight_grad, item = problem.direction == WEIGHT_GRAD, problem.y.item_bytes
    strips, chunks, windows = packing.strips, packing.chunks, packing.windows
    slides = tile.chunk <= SLIDING
    taps, length = strips.strip.TAPS.value, 0 if slides else strips.strip.LENGTH.value
    rows, products = (chunks, chunks * taps) if slides else (strips.rows, strips.products)
    in_lanes, out_lanes = packing.packs.IN_LANES.value, packing.packs.OUT_LANES.value
    if windows:
        rows, products, in_lanes = 1, products + 2 * chunks, max(in_lanes, windows.IN_LANES.value)
    out_lanes = max(out_lanes, windows.OUT_LANES.value if windows else strips.lanes(problem.target))
    row, factor = tile.width * tile.depth, tile.outs * tile.depth
    shared = (rows * row + (length if weight_grad else taps * (not slides)) * factor) * tile.stages
    shared += chunks * (taps * factor * slides + tile.width**2 * bool(windows))
    held = (taps if weight_grad else length or taps + 1) * tile.outs * tile.width
    held += rows * row // 2 if in_lanes * item < 4 or problem.tf32 else 0  # through registers
    if arch.platform != "interpreter" and (
        shared * item + 4 * tile.outs * tile.width > arch.shared_bytes
        or held > 168 * tile.warps * arch.wave
    ):
        return None
    stress = rows * (problem.y.lanes / in_lanes - 1) / 7 / products
    stress *= _PLANES if problem.groups > 1 and in_lanes == 1 and not weight_grad else 1
    drag, blocks = (products + 2 * rows) / 24 * item / 2, prod(packing.order)
    if problem.tf32:  # rounded, and turned, in registers
        drag *= 2.0 if weight_grad else 1.5
    unpacked = held + rows * row // 2 * (in_lanes * item < 4)  # a scalar takes a whole register
    drag *= _SPILLING if unpacked * tile.resident > arch.registers else 1
    narrowness = (problem.y.lanes / out_lanes - 1) / 7
    if weight_grad:
        stress += length * narrowness / products
        straddles = problem.groups > 1 and packing.groups * problem.filter.shape[0] * item % 32
        drag *= 1 + _STRADDLING * (chunks - 1) * bool(straddles)
        part_bytes = 4 * prod(problem.w.shape)
        return Work(blocks * chunks, packing.strip_tiles, problem.nbytes, stress, drag, part_bytes)
    if blocks * chunks * taps * factor * item > WORKSPACE_LIMIT:
        return None
    stores = (0.1 + narrowness) * problem.result.nbytes * pixels_inner(problem.result)
    stores *= _INTERLEAVED if strips.across.phases[0] > 1 else 1
    steps = strips.strip.LENGTH + taps - 1 if slides else chunks
    return Work(blocks * packing.strip_tiles, steps, problem.nbytes, stress, drag, 0, False, stores)


def choices(problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices | str:
    if obstacle := matrix_obstacle(problem):
        return obstacle
    if problem.groups == 1 and problem.filter.shape[1] > _FEW:
        return "the source has too many channels"
    found = []
    for tile, cost in tiles_for(arch.generation, f"{NAME}.{problem.kernel}", ANY):
        packing = packing_of(problem, tile, arch.units)
        if (work := packing and _work(problem, arch, tile, packing)) and work.blocks < 1 << 30:
            found.append((tile, cost, work))
    return found


def build(recipe: Recipe, problem: ConvProblem, arch: Arch, tile: Tile, parts: int) -> None:
    if problem.direction == WEIGHT_GRAD:
        _add_weight_grad(recipe, problem, arch, tile, parts)
    else:
        _add_gather(recipe, problem, arch, tile)


def _add_gather(recipe: Recipe, problem: ConvProblem, arch: Arch, tile: Tile) -> None:
    packing, epilogue = packing_of(problem, tile, arch.units), problem.epilogue
    assert packing is not None
    strips, packs, steps, order = packing.strips, packing.packs, packing.chunks, packing.order
    across, slides = strips.across, tile.chunk <= SLIDING
    count = strips.strip.TAPS.value * steps * prod(order)
    tiles = make_view(PACKED_W, problem.w.dtype, (count * tile.outs * tile.depth,), (1,))
    recipe.reserve(tiles)
    flag = flag_of(recipe) if packing.groups > 1 or packing.windows else None
    recipe.launch(
        f"{_PACKAGE}.packs_kernel:arrange",
        count,
        {"num_warps": 4},
        p_w=problem.w._replace(aligned=False),
        p_tiles=tiles,
        p_flag=flag,
        order=tuple(map(divisor, (strips.strip.TAPS.value, steps, *order[:2]))),
        axes=across.axes,
        phasings=across.phasings,
        packs=packs,
        w=strips.filter(problem.filter, problem.group_stride, promises=False),
        BO=Const(tile.outs),
        BR=Const(tile.depth),
    )
    recipe.launch(
        f"{_PACKAGE}.slide_kernel:slide" if slides else f"{_PACKAGE}.narrow_kernel:gather",
        prod(order) * packing.strip_tiles,
        launch_options(arch, tile),
        p_source=problem.source,
        p_tiles=tiles,
        p_result=problem.result,
        p_bias=epilogue.bias,
        p_residual=epilogue.residual,
        p_flag=flag,
        order=tuple(map(divisor, order)),
        frame=strips.frame(1 if packing.windows else strips.lanes(problem.result)),
        strip=strips.strip,
        axes=across.axes,
        phasings=across.phasings,
        packs=packs,
        source=strips.strides(problem.source),
        result=strips.strides(problem.result),
        fused=epilogue.fused,
        steps=Const(steps) if slides else steps,
        **({"windows": packing.windows} if slides else {}),
        BP=Const(tile.width),
        BO=Const(tile.outs),
        BR=Const(tile.depth),
        SWAP=tile.swap,
        TF32=problem.tf32,
        DIES=Const(arch.dies),
    )
    if flag:
        add_mend(recipe, problem, arch, flag)


def _add_weight_grad(
    recipe: Recipe, problem: ConvProblem, arch: Arch, tile: Tile, parts: int
) -> None:
    packing = packing_of(problem, tile, arch.units)
    assert packing is not None
    inner, p_w, part_stride = into_parts(recipe, problem, parts)
    strips, steps, order = packing.strips, packing.strip_tiles, (packing.chunks, *packing.order[:2])
    recipe.launch(
        f"{_PACKAGE}.narrow_kernel:weight_grad",
        prod(order) * parts,
        launch_options(arch, tile),
        p_x=problem.x,
        p_y=problem.y,
        p_w=p_w._replace(aligned=False),
        order=tuple(map(divisor, order)),
        frame=strips.frame(strips.lanes(problem.y)),
        strip=strips.strip,
        axes=strips.across.axes,
        packs=packing.packs,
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
        DIES=Const(arch.dies),
    )
    add_finish(recipe, problem, arch, parts)
    if strips.strip.TAPS.value > 1:  # `last_read` keeps a single tap's overhang off x
        add_overhang_fixup(recipe, problem, arch, [(strips.along, strips.span)])
