"""Ranks and launches the depthwise kernels.

In a tile, `block_n` is the groups that a thread holds (1 for channels-first). Only wgrad has
`block_m` and `block_k`: a block's columns, and its strips in one step.
"""

from __future__ import annotations

from math import gcd, prod
from typing import TypeVar

from stridewise.core.recipe import Const, Int, Recipe
from stridewise.core.view import View, cdiv, make_view
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Work
from stridewise.ops.common.options import launch_options
from stridewise.ops.common.walks import INDEX_LIMIT, divisor, vector_width_of
from stridewise.ops.conv.common.split_k import add_split_k_reduction, into_splits
from stridewise.ops.conv.common.strips.arguments import Filter, Strides
from stridewise.ops.conv.common.strips.cut import INNERMOST, Cut, cut
from stridewise.ops.conv.common.wgrad_nan_fixup import add_overhang_fixup
from stridewise.ops.conv.configs import Tile, tiles_for
from stridewise.ops.conv.problem import PACKED_W, WEIGHT_GRAD, ConvProblem
from stridewise.ops.conv.solvers.interface import Choices, MayWin, specialist_unsupported_reason
from stridewise.ops.layout.repack import add_repack, packed, pixels_inner

NAME = "depthwise"

_KERNELS = "stridewise.ops.conv.solvers.depthwise.depthwise_kernel"
_STEP = 400  # instructions in the step that a tile's costs are for
_SPILLING = 1.4  # the slowdown when a thread's rows exceed its share of registers
_CROSSED = 6.0  # the slowdown when neighbouring threads' elements of an operand lie far apart
_SHORT_LOADS = 1.75  # on AMD, which was never timed, so that whole vectors win a near tie
_WHOLE_VECTOR, _HELD_TAPS = 8, 7  # a thread with so many groups has registers for so many taps

_Strided = TypeVar("_Strided", Strides, Filter)


def suits(problem: ConvProblem) -> bool:
    ins, outs = problem.w.shape[1], problem.w.shape[0] // problem.groups
    return (problem.groups > 1 and min(ins, outs) == 1) or ins == outs == 1


def _planar(problem: ConvProblem) -> bool:
    """Whether neighbouring threads take neighbouring pixels."""
    source = problem.source
    return pixels_inner(source if source.strides[1] or problem.groups == 1 else problem.target)


def _cut(problem: ConvProblem, tile: Tile) -> Cut | None:
    return cut(problem, tile.strip_length, INNERMOST)


def _in_pieces(strips: Cut, tile: Tile) -> tuple[Cut, int]:
    """The strips for the taps that a thread holds at once, and how many such pieces there are.
    Wgrad has a column for each piece; in fprop and dgrad the compiler takes them in turn."""
    taps = strips.strip.TAPS.value
    if tile.block_n < _WHOLE_VECTOR or taps <= _HELD_TAPS or strips.strip.PHASES.value > 1:
        return strips, 1
    pieces = cdiv(taps, _HELD_TAPS)
    return strips.piece(cdiv(taps, pieces)), pieces


def _vector_width(problem: ConvProblem, tile: Tile) -> int:
    source, groups = problem.source, problem.groups
    if source.shape[1] > groups:
        return 1
    return gcd(
        tile.block_n, vector_width_of(source if source.strides[1] else problem.target, 1, groups)
    )


def _near_runs(runs: int, vector_width: int, item_bytes: int) -> int:
    """How many runs of groups a warp takes of one pixel: about a cache line's worth."""
    line = 128 // (vector_width * item_bytes)
    fitting = [n for n in range(max(line // 2, 1), min(2 * line, runs) + 1) if runs % n == 0]
    return min(fitting, key=lambda n: (line % n != 0, abs(n - line)), default=runs)


def _registers(strips: Cut, vector_width: int, item_bytes: int, is_wgrad: bool) -> float:
    length, taps = strips.strip.LENGTH.value, strips.strip.TAPS.value
    loaded = (strips.rows + length * is_wgrad) * max(1, vector_width * item_bytes / 4)
    return float(24 + loaded + vector_width * (taps + (min(taps, length) if is_wgrad else length)))


def choices(problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices | str:
    if unsupported_reason := specialist_unsupported_reason(problem):
        return unsupported_reason
    is_wgrad, planar, options = problem.direction == WEIGHT_GRAD, _planar(problem), []
    (outs, ins), groups, item = problem.filter.shape[:2], problem.groups, problem.y.item_bytes
    target = problem.target
    crossed = planar != pixels_inner(target) and target.strides[1] > 0 and groups > 1
    for tile, cost in tiles_for(arch, NAME, problem.kernel):
        if (tile.block_n == 1) != planar or not (strips := _cut(problem, tile)):
            continue
        vector_width, across = _vector_width(problem, tile), strips.across
        held, pieces = _in_pieces(strips, tile)
        too_many = _registers(held, vector_width, item, is_wgrad) > 216
        if too_many or strips.strips * groups >= INDEX_LIMIT:
            continue
        strips = held if is_wgrad else strips
        length, taps = strips.strip.LENGTH.value, strips.strip.TAPS.value
        others = length * (vector_width + 5) if is_wgrad else taps * 4
        slowdown = (
            strips.rows * (vector_width + 5) + others + strips.products * vector_width + 30
        ) / _STEP
        slowdown *= _CROSSED if crossed else min(outs, 4) ** 0.5 if not planar else 1
        slowdown *= _SHORT_LOADS if tile.block_n < _WHOLE_VECTOR and arch.platform == "hip" else 1
        registers = 2 * strips.rows + max(30, 2.5 * length)
        if planar and not is_wgrad and registers * tile.blocks_per_sm * tile.num_warps > 2048:
            slowdown *= _SPILLING
        steps: float
        if is_wgrad:
            blocks = (
                cdiv(groups * prod(across.taps) * pieces, _block_columns(tile, vector_width))
                * ins
                * outs
            )
            steps, split_bytes = cdiv(strips.strips, tile.block_k), 4 * prod(problem.w.shape)
        else:
            blocks = cdiv(strips.strips * groups // vector_width, _threads(tile, arch)) * outs
            blocks, split_bytes = blocks * prod(across.phases), 0
            steps = ins * across.mean_taps
        if blocks < 1 << 30:
            misalignment = strips.rows / strips.products
            options.append(
                (
                    tile,
                    cost,
                    Work(blocks, steps, problem.nbytes, misalignment, slowdown, split_bytes),
                )
            )
    return options


def _threads(tile: Tile, arch: Arch) -> int:
    return tile.num_warps * arch.warp_size


def _block_columns(tile: Tile, vector_width: int) -> int:
    return tile.block_m * vector_width // tile.block_n


def build(recipe: Recipe, problem: ConvProblem, arch: Arch, tile: Tile, num_splits: int) -> None:
    if problem.direction == WEIGHT_GRAD:
        _add_wgrad(recipe, problem, arch, tile, num_splits)
    else:
        _add_fprop_dgrad(recipe, problem, arch, tile)


def _packed_filter(recipe: Recipe, problem: ConvProblem, arch: Arch) -> tuple[View, View, int]:
    """Copies the weights to fp32 with the groups contiguous. Returns the whole copy, one group's
    view of it, and the stride between groups."""
    own, groups = problem.filter, problem.groups
    shape = (own.shape[0], groups, *own.shape[1:])
    strides = (own.strides[0], problem.group_stride, *own.strides[1:])
    given = make_view(own.slot, own.dtype, shape, strides, own.aligned)
    copy = packed(given._replace(dtype="fp32"), PACKED_W)
    recipe.reserve(copy)
    add_repack(recipe, arch, given, copy)
    return copy, copy._replace(shape=own.shape, strides=(copy.strides[0], *copy.strides[2:])), 1


def _fixed(strides: _Strided, wanted: bool) -> _Strided:
    """A stride along the strips that is compiled in spares each load its address arithmetic."""
    along = strides.along
    fits = wanted and type(along) is Int and along.type == "i32" and abs(along.value) < 1 << 16
    return strides._replace(along=Const(along.value)) if fits else strides


def _strides(strips: Cut, view: View, vector_width: int) -> Strides:
    """Between neighbouring pixels the stride is the count of channels, the same at every size."""
    dense = strips.along == len(view.shape) - 1 and view.strides[-1] == view.shape[1]
    return _fixed(strips.strides(view, promises=vector_width > 1), vector_width > 1 and dense)


def _add_fprop_dgrad(recipe: Recipe, problem: ConvProblem, arch: Arch, tile: Tile) -> None:
    strips, vector_width = _cut(problem, tile), _vector_width(problem, tile)
    epilogue = problem.epilogue
    assert strips is not None
    (outs, ins), runs = problem.filter.shape[:2], problem.groups // vector_width
    p_filter, own, group_stride = problem.w, problem.filter, problem.group_stride
    if _planar(problem):
        near_runs, near_strips = 1, prod(strips.counts[:4])
    else:
        near_runs, near_strips = _near_runs(runs, vector_width, own.item_bytes), strips.counts[0]
        p_filter, own, group_stride = _packed_filter(recipe, problem, arch)
    order = (prod(strips.across.phases), outs)
    recipe.launch(
        f"{_KERNELS}:stridewise_conv_depthwise_fprop_dgrad",
        cdiv(strips.strips * runs, _threads(tile, arch)) * prod(order),
        launch_options(arch, tile),
        p_source=problem.source,
        p_filter=p_filter,
        p_result=problem.result,
        p_bias=epilogue.bias,
        p_residual=epilogue.residual,
        order=tuple(map(divisor, order)),
        threads=tuple(map(divisor, (near_runs, near_strips, runs // near_runs))),
        frame=strips.frame(),
        strip=strips.strip,
        axes=strips.across.axes,
        phasings=strips.across.phasings,
        source=_strides(strips, problem.source, vector_width),
        weights=_fixed(
            strips.filter(own, group_stride, promises=vector_width > 1), vector_width > 1
        ),
        result=_strides(strips, problem.result, vector_width),
        fused=epilogue.fused,
        ins=Const(1) if ins == 1 else ins,
        outs=None if outs == 1 else outs,
        THREADS=Const(_threads(tile, arch)),
        VEC=Const(vector_width),
        PAIRS=vector_width > 1 and arch.platform == "cuda",
        NUM_XCDS=Const(arch.num_xcds),
    )


def _add_wgrad(
    recipe: Recipe, problem: ConvProblem, arch: Arch, tile: Tile, num_splits: int
) -> None:
    inner, p_w, split_stride = into_splits(recipe, problem, num_splits)
    strips, vector_width = _cut(problem, tile), _vector_width(problem, tile)
    planar = _planar(problem)
    assert strips is not None
    (outs, ins), runs = problem.filter.shape[:2], problem.groups // vector_width
    near_runs = 1 if planar else _near_runs(runs, vector_width, problem.x.item_bytes)
    held, pieces = _in_pieces(strips, tile)
    columns = problem.groups * prod(strips.across.taps) * pieces
    order = (cdiv(columns, _block_columns(tile, vector_width)), ins, outs)
    steps = cdiv(strips.strips, tile.block_k)
    recipe.launch(
        f"{_KERNELS}:stridewise_conv_depthwise_wgrad",
        prod(order) * num_splits,
        launch_options(arch, tile),
        p_x=problem.x,
        p_y=problem.y,
        p_w=p_w._replace(aligned=False),
        order=tuple(map(divisor, order)),
        columns=tuple(map(divisor, (near_runs, *strips.across.taps))),
        pieces=divisor(pieces) if pieces > 1 else None,
        last_piece=strips.strip.TAPS.value - held.strip.TAPS.value if pieces > 1 else None,
        frame=strips.frame(),
        strip=held.strip,
        axes=strips.across.axes,
        x=_strides(strips, problem.x, vector_width),
        y=_strides(strips, problem.y, vector_width),
        w=strips.filter(inner.filter, inner.group_stride, promises=False),
        far_groups=runs // near_runs,
        ins=None if ins == 1 else ins,
        outs=None if outs == 1 else outs,
        steps=steps,
        split_steps=cdiv(steps, num_splits),
        split_stride=split_stride.value,
        BLOCK_K=Const(tile.block_k),
        BLOCK_M=Const(_block_columns(tile, vector_width)),
        VEC=Const(vector_width),
        PAIRS=vector_width > 1 and arch.platform == "cuda",
        PLANAR=planar,
        NUM_XCDS=Const(arch.num_xcds),
    )
    add_split_k_reduction(recipe, problem, arch, num_splits)
    if strips.strip.TAPS.value > 1:  # `last_read` keeps a single tap's overhang off x
        add_overhang_fixup(recipe, problem, arch, [(strips.along, strips.span)])
