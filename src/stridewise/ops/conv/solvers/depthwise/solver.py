"""Ranks and launches the depthwise kernels.

In a tile, `block_n` is the groups that a thread holds (1 for channels-first). Only wgrad has
`block_m` and `block_k`: a block's columns, and its strips in one step.
"""

from __future__ import annotations

from math import gcd, prod
from typing import TypeVar

from stridewise.core.errors import require
from stridewise.core.recipe import Const, Int
from stridewise.core.view import View, cdiv, make_view
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Work
from stridewise.ops.common.walks import INDEX_LIMIT, divisor, vector_width_of
from stridewise.ops.conv.common.strips.arguments import Filter, Strides
from stridewise.ops.conv.common.strips.cut import INNERMOST, Cut, cut
from stridewise.ops.conv.common.wgrad_nan_fixup import add_overhang_fixup
from stridewise.ops.conv.configs import Tile, tiles_for
from stridewise.ops.conv.problem import PACKED_W, ConvProblem
from stridewise.ops.conv.solvers import interface
from stridewise.ops.conv.solvers.interface import Choices, Launcher, MayWin, one_split
from stridewise.ops.layout.repack import packed, pixels_inner

NAME = "depthwise"

_KERNELS = "stridewise.ops.conv.solvers.depthwise.depthwise_kernel"
_STEP = 400  # instructions in the step that a tile's costs are for
_SPILLING = 1.4  # the slowdown when a thread's rows exceed its share of registers
_CROSSED = 6.0  # the slowdown when neighbouring threads' elements of an operand lie far apart
_SHORT_LOADS = 1.75  # AMD was never timed, so this penalty lets whole vectors win a near tie there
_WHOLE_VECTOR, _HELD_TAPS = 8, 7  # a thread with so many groups has registers for so many taps

_Strided = TypeVar("_Strided", Strides, Filter)


def require_class(problem: ConvProblem, arch: Arch) -> None:
    ins, outs = problem.w.shape[1], problem.w.shape[0] // problem.groups
    takes = (problem.groups > 1 and min(ins, outs) == 1) or ins == outs == 1
    require(takes, "it takes groups with one channel on either side")


def _planar(problem: ConvProblem) -> bool:
    """Whether neighbouring threads take neighbouring pixels."""
    source = problem.source
    return pixels_inner(source if source.strides[1] or problem.groups == 1 else problem.target)


def _cut(problem: ConvProblem, tile: Tile) -> Cut | None:
    return cut(problem, tile.strip_length, INNERMOST)


def _in_pieces(strips: Cut, tile: Tile) -> tuple[Cut, int]:
    """The strips for the taps that a thread holds at once, and how many such pieces there are.
    Wgrad has a column for each piece; in fprop and dgrad the compiler takes them in turn."""
    taps = strips.strip.TAPS.number
    if tile.block_n < _WHOLE_VECTOR or taps <= _HELD_TAPS or strips.strip.PHASES.number > 1:
        return strips, 1
    pieces = cdiv(taps, _HELD_TAPS)
    return strips.piece(cdiv(taps, pieces)), pieces


def _vector_width(problem: ConvProblem, tile: Tile) -> int:
    source, groups = problem.source, problem.groups
    if source.shape[1] > groups:
        return 1
    view = source if source.strides[1] else problem.target
    return gcd(tile.block_n, vector_width_of(view, 1, groups))


def _near_runs(runs: int, vector_width: int, item_bytes: int) -> int:
    """How many runs of groups a warp takes of one pixel: about a cache line's worth."""
    line = 128 // (vector_width * item_bytes)
    fitting = [n for n in range(max(line // 2, 1), min(2 * line, runs) + 1) if runs % n == 0]
    return min(fitting, key=lambda n: (line % n != 0, abs(n - line)), default=runs)


def _registers(strips: Cut, vector_width: int, item_bytes: int, is_wgrad: bool) -> float:
    length, taps = strips.strip.LENGTH.number, strips.strip.TAPS.number
    loaded = (strips.rows + length * is_wgrad) * max(1, vector_width * item_bytes / 4)
    return float(24 + loaded + vector_width * (taps + (min(taps, length) if is_wgrad else length)))


def choices(problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices:
    interface.require_limits(problem, tensor_cores=False)
    is_wgrad, planar, target = problem.is_wgrad, _planar(problem), problem.target
    (outs, ins), groups, item = problem.filter.shape[:2], problem.groups, problem.y.item_bytes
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
        length, taps = strips.strip.LENGTH.number, strips.strip.TAPS.number
        others = length * (vector_width + 5) if is_wgrad else taps * 4
        loads, products = strips.rows * (vector_width + 5), strips.products * vector_width
        slowdown = (loads + others + products + 30) / _STEP
        slowdown *= _CROSSED if crossed else min(outs, 4) ** 0.5 if not planar else 1
        slowdown *= _SHORT_LOADS if tile.block_n < _WHOLE_VECTOR and arch.platform == "hip" else 1
        registers = 2 * strips.rows + max(30, 2.5 * length)
        if planar and not is_wgrad and registers * tile.blocks_per_sm * tile.num_warps > 2048:
            slowdown *= _SPILLING
        steps: float
        if is_wgrad:
            columns = groups * prod(across.taps) * pieces
            blocks = cdiv(columns, _block_columns(tile, vector_width)) * ins * outs
            steps, split_bytes = cdiv(strips.strips, tile.block_k), 4 * prod(problem.w.shape)
        else:
            blocks = cdiv(strips.strips * groups // vector_width, _threads(tile, arch)) * outs
            blocks, split_bytes = blocks * prod(across.phases), 0
            steps = ins * across.mean_taps
        if blocks < 1 << 30:
            loads_per_product = strips.rows / strips.products
            work = Work(blocks, steps, problem.nbytes, loads_per_product, slowdown, split_bytes)
            yield tile, cost, work


def _threads(tile: Tile, arch: Arch) -> int:
    return tile.num_warps * arch.warp_size


def _block_columns(tile: Tile, vector_width: int) -> int:
    return tile.block_m * vector_width // tile.block_n


def build(launcher: Launcher) -> None:
    (_add_wgrad if launcher.problem.is_wgrad else _add_fprop_dgrad)(launcher)


def _packed_filter(launcher: Launcher) -> tuple[View, View, int]:
    """Copies the weights to fp32 with the groups contiguous. Returns the whole copy, one group's
    view of it, and the stride between groups."""
    problem, own = launcher.problem, launcher.problem.filter
    shape = (own.shape[0], problem.groups, *own.shape[1:])
    strides = (own.strides[0], problem.group_stride, *own.strides[1:])
    given = make_view(own.slot, own.dtype, shape, strides, own.aligned)
    copy = launcher.repack(given, packed(given._replace(dtype="fp32"), PACKED_W))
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


def _add_fprop_dgrad(launcher: Launcher) -> None:
    problem, arch, tile = launcher.problem, launcher.arch, launcher.tile
    strips, vector_width = _cut(problem, tile), _vector_width(problem, tile)
    assert strips is not None
    (outs, ins), runs = problem.filter.shape[:2], problem.groups // vector_width
    p_filter, own, group_stride = problem.w, problem.filter, problem.group_stride
    if _planar(problem):
        near_runs, near_strips = 1, strips.strips // strips.counts.samples
    else:
        near_runs, near_strips = _near_runs(runs, vector_width, own.item_bytes), strips.counts.first
        p_filter, own, group_stride = _packed_filter(launcher)
    order = (prod(strips.across.phases), outs)
    launcher.fprop_dgrad(
        f"{_KERNELS}:stridewise_conv_depthwise_fprop_dgrad",
        cdiv(strips.strips * runs, _threads(tile, arch)) * prod(order),
        {"p_filter": p_filter},
        order=tuple(map(divisor, order)),
        threads=tuple(map(divisor, (near_runs, near_strips, runs // near_runs))),
        **strips.arguments(),
        source=_strides(strips, problem.source, vector_width),
        weights=_fixed(strips.filter(own, group_stride, vector_width > 1), vector_width > 1),
        result=_strides(strips, problem.result, vector_width),
        fused=problem.epilogue.fused,
        ins=Const(1) if ins == 1 else ins,
        outs=None if outs == 1 else outs,
        THREADS=Const(_threads(tile, arch)),
        VEC=Const(vector_width),
        PAIRS=vector_width > 1 and arch.platform == "cuda",
    )


def _add_wgrad(launcher: Launcher) -> None:
    problem, arch, tile = launcher.problem, launcher.arch, launcher.tile
    strips, vector_width = _cut(problem, tile), _vector_width(problem, tile)
    planar, inner = _planar(problem), one_split(problem, launcher.num_splits)
    assert strips is not None
    (outs, ins), runs = problem.filter.shape[:2], problem.groups // vector_width
    near_runs = 1 if planar else _near_runs(runs, vector_width, problem.x.item_bytes)
    held, pieces = _in_pieces(strips, tile)
    columns = problem.groups * prod(strips.across.taps) * pieces
    launcher.wgrad(
        f"{_KERNELS}:stridewise_conv_depthwise_wgrad",
        (cdiv(columns, _block_columns(tile, vector_width)), ins, outs),
        cdiv(strips.strips, tile.block_k),
        columns=tuple(map(divisor, (near_runs, *strips.across.taps))),
        pieces=divisor(pieces) if pieces > 1 else None,
        last_piece=strips.strip.TAPS.number - held.strip.TAPS.number if pieces > 1 else None,
        frame=strips.frame(),
        strip=held.strip,
        axes=strips.across.axes,
        x=_strides(strips, problem.x, vector_width),
        y=_strides(strips, problem.y, vector_width),
        w=strips.filter(inner.filter, inner.group_stride, promises=False),
        far_groups=runs // near_runs,
        ins=None if ins == 1 else ins,
        outs=None if outs == 1 else outs,
        BLOCK_K=Const(tile.block_k),
        BLOCK_M=Const(_block_columns(tile, vector_width)),
        VEC=Const(vector_width),
        PAIRS=vector_width > 1 and arch.platform == "cuda",
        PLANAR=planar,
    )
    if strips.strip.TAPS.number > 1:  # `last_read` keeps a single tap's overhang off x
        add_overhang_fixup(launcher.recipe, problem, arch, [(strips.along, strips.span)])
