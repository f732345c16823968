"""Ranks and launches the portable implicit GEMM."""

from __future__ import annotations

from math import gcd, prod

from stridewise.core.recipe import Const, Int, Recipe
from stridewise.core.view import View, cdiv
from stridewise.device.arch import Arch
from stridewise.ops.common import walks
from stridewise.ops.common.costs import Work, lower_bound
from stridewise.ops.common.options import launch_options
from stridewise.ops.common.walks import Addressing, divisor, vector_width_of
from stridewise.ops.conv.common import moments
from stridewise.ops.conv.common.geometry import Axis, Im2col, im2col_of
from stridewise.ops.conv.common.split_k import add_split_k_reduction, into_splits
from stridewise.ops.conv.configs import Tile, tiles_for
from stridewise.ops.conv.problem import WEIGHT_GRAD, ConvProblem
from stridewise.ops.conv.solvers.interface import Choices, MayWin
from stridewise.ops.conv.solvers.pointer.arguments import Filter, Source, Target
from stridewise.ops.layout.repack import pixels_inner

NAME = "pointer"

# A step's extra time by the bytes in one load, on an H100. Loads under 4 bytes cannot be
# asynchronous.
_SLOWDOWN = {16: 0.0, 8: 0.25, 4: 1.5, 2: 6.0}
_STORE_SLOWDOWN = {16: 0.1, 8: 0.3, 4: 0.8, 2: 1.5}  # to a channels-first result
_PARTIAL_LINES = 1.7  # for groups narrower than a cache line
_STRIDED_ROWS = 1.5  # for a weight gradient that reads every n-th fp32 value of a row


def choices(problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices | str:
    is_wgrad, taps, im2col = problem.direction == WEIGHT_GRAD, problem.taps, im2col_of(problem)
    slowdown = _slowdown(problem, im2col, arch)
    inner_taps, max_channels = max(problem.w.shape[3:], default=1), max(problem.w.shape[:2])
    if taps * inner_taps >= 1 << 31 or taps * max_channels >= 1 << 30:
        return "the filter is too large"
    farthest = max(map(abs, problem.dilation + problem.padding)) * max(problem.w.shape[2:])
    if farthest >= 1 << 28 or prod(problem.stride) >= 1 << 24:
        return "the stride, padding or dilation is too large"
    (outs, channels), nbytes = problem.filter.shape[:2], problem.nbytes
    pixels, terms = problem.x.shape[0] * prod(im2col.positions), taps * channels
    if slowdown > 1 + _SLOWDOWN[4]:  # scalar loads also keep memory from its full rate
        nbytes += 2 * problem.source.nbytes
    if problem.groups > 1 and channels * problem.y.item_bytes < 128:
        slowdown *= _PARTIAL_LINES
    stores = 0.0
    # A step is cheaper while it stays within one `run`: a row of pixels, or a tap's channels.
    if is_wgrad:
        gemm_m, gemm_k, run, copies = terms, pixels, im2col.positions[0], problem.groups
        if taps > 1 and pixels_inner(problem.y):  # every M tile reads y's far-apart rows again
            slowdown *= 1.15
        if problem.x.item_bytes == 4 and problem.stride[-1] > 1 and pixels_inner(problem.x):
            slowdown *= _STRIDED_ROWS
    else:
        phases = prod(im2col.phases)
        gemm_m, gemm_k, run, copies = pixels, cdiv(terms, phases), channels, problem.groups * phases
        if pixels_inner(result := problem.result):  # each phase writes a part of every sector
            vector_width = (
                1 if im2col.phasings else vector_width_of(result, 1, prod(result.shape[2:]))
            )
            store_slowdown = _STORE_SLOWDOWN[vector_width * result.item_bytes]
            stores = store_slowdown * min(im2col.phases[0], 16) * result.nbytes
    split_bytes = 4 * prod(problem.result.shape)
    apart = problem.moments and problem.moments.samples > 1

    def each() -> Choices:
        for tile, cost in tiles_for(arch, NAME, problem.kernel, problem.precision):
            # A tile's statistics would mix two samples.
            if apart and prod(im2col.positions) % tile.block_m:
                continue
            blocks = copies * -(-outs // tile.block_n) * -(-gemm_m // tile.block_m)
            steps = -(-gemm_k // tile.block_k)
            misalignment = len(im2col.axes) if run % tile.block_k else 0
            if blocks < 1 << 31 and may_win(
                lower_bound(cost, blocks, steps * slowdown, arch.num_sms)
            ):
                work = Work(
                    blocks, steps, nbytes, misalignment, slowdown, split_bytes, False, stores
                )
                yield tile, cost, work

    return each()


def _slowdown(problem: ConvProblem, im2col: Im2col, arch: Arch) -> float:
    if arch.platform == "interpreter":
        return 1.0
    source, weights = problem.source, problem.filter
    vector_width = max(
        _pixel_vec(source, im2col), vector_width_of(source, source.strides[1], weights.shape[1])
    )
    if problem.direction == WEIGHT_GRAD:
        y = problem.y
        inner_size = y.shape[-1] if y.strides[-1] == 1 else weights.shape[0]
        other = vector_width_of(y, 1, inner_size) if 1 in y.strides else 1
    else:
        other = max(vector_width_of(weights, weights.strides[i], weights.shape[i]) for i in (0, 1))
    return 1 + _SLOWDOWN[vector_width * source.item_bytes] + _SLOWDOWN[other * source.item_bytes]


def _pixel_vec(source: View, im2col: Im2col) -> int:
    inner = im2col.axes[0]
    untouched = (inner.step, inner.origin, inner.taps) == (1, 0, 1)
    if not untouched or im2col.phasings or inner.size != im2col.positions[0]:
        return 1
    return vector_width_of(source, source.strides[-1], inner.size)


def build(recipe: Recipe, problem: ConvProblem, arch: Arch, tile: Tile, num_splits: int) -> None:
    inner, whole, split_stride = into_splits(recipe, problem, num_splits)
    add = _add_wgrad if problem.direction == WEIGHT_GRAD else _add_fprop_dgrad
    add(recipe, inner, arch, tile, num_splits, whole, split_stride)
    add_split_k_reduction(recipe, problem, arch, num_splits)


def _add_fprop_dgrad(
    recipe: Recipe,
    problem: ConvProblem,
    arch: Arch,
    tile: Tile,
    num_splits: int,
    p_result: View,
    split_stride: Int,
) -> None:
    im2col, epilogue, groups = im2col_of(problem), problem.epilogue, problem.groups
    outs, channels = problem.filter.shape[:2]
    pixel_tiles = cdiv(problem.x.shape[0] * prod(im2col.positions), tile.block_m)
    order = (cdiv(outs, tile.block_n), groups, prod(im2col.phases), pixel_tiles)
    max_taps = problem.taps
    if im2col.phasings:
        max_taps = prod(
            [a.taps + (p.longer > 0) for a, p in zip(im2col.axes, im2col.phasings, strict=True)]
        )
    partials = None
    if problem.moments:
        each = order[2] * pixel_tiles // problem.moments.samples
        partials = moments.reserve_partials(recipe, problem, each, each)
    recipe.launch(
        "stridewise.ops.conv.solvers.pointer.fprop_dgrad_kernel:stridewise_conv_implicit_gemm_fprop_dgrad",
        prod(order) * num_splits,
        launch_options(arch, tile),
        p_source=problem.source,
        p_filter=problem.w,
        p_result=p_result,
        p_bias=epilogue.bias,
        p_residual=epilogue.residual,
        order=tuple(map(divisor, order)),
        axes=_axes(problem, im2col),
        phasings=im2col.phasings,
        source=_source(problem, im2col),
        weights=_filter(problem),
        result=_target(problem.result, im2col, groups),
        residual=epilogue.residual and _target(epilogue.residual, im2col, groups),
        fused=epilogue.fused,
        partials=partials,
        split_steps=cdiv(cdiv(max_taps * channels, tile.block_k), num_splits),
        split_stride=split_stride,
        BLOCK_M=Const(tile.block_m),
        BLOCK_N=Const(tile.block_n),
        BLOCK_K=Const(tile.block_k),
        ONE_TAP=channels % tile.block_k == 0,
        SWAP_AB=tile.swap_ab,
        PIXELS_INNER=pixels_inner(problem.result),
        TF32=problem.tf32,
        NUM_XCDS=Const(arch.num_xcds),
    )
    if partials:
        moments.add_welford_merge(recipe, problem, arch, partials)


def _add_wgrad(
    recipe: Recipe,
    problem: ConvProblem,
    arch: Arch,
    tile: Tile,
    num_splits: int,
    p_w: View,
    split_stride: Int,
) -> None:
    im2col, (outs, channels) = im2col_of(problem), problem.filter.shape[:2]
    steps = cdiv(problem.x.shape[0] * prod(im2col.positions), tile.block_k)
    order = (cdiv(problem.taps * channels, tile.block_m), cdiv(outs, tile.block_n), problem.groups)
    recipe.launch(
        "stridewise.ops.conv.solvers.pointer.wgrad_kernel:stridewise_conv_implicit_gemm_wgrad",
        prod(order) * num_splits,
        launch_options(arch, tile),
        p_x=problem.x,
        p_y=problem.y,
        p_w=p_w,
        order=tuple(map(divisor, order)),
        axes=_axes(problem, im2col),
        tap_counts=tuple([divisor(axis.taps) for axis in im2col.axes]),
        x=_source(problem, im2col),
        y=_target(problem.y, im2col, problem.groups),
        w=_filter(problem),
        steps=steps,
        split_steps=cdiv(steps, num_splits),
        split_stride=split_stride,
        BLOCK_K=Const(tile.block_k),
        BLOCK_N=Const(tile.block_n),
        BLOCK_M=Const(tile.block_m),
        ONE_ROW=im2col.positions[0] % tile.block_k == 0,
        SWAP_AB=tile.swap_ab,
        TF32=problem.tf32,
        NUM_XCDS=Const(arch.num_xcds),
    )


def _axes(problem: ConvProblem, im2col: Im2col) -> tuple[Axis, ...]:
    source, weights = Addressing(problem.source), Addressing(problem.w)
    strides = zip(problem.source.strides[:1:-1], problem.w.strides[:1:-1], strict=True)
    axes = [
        Axis(axis.size, source.stride(stride), *axis[2:6], weights.stride(tap_stride))
        for axis, (stride, tap_stride) in zip(im2col.axes, strides, strict=True)
    ]
    if _pixel_vec(problem.source, im2col) > 1:  # show the compiler that no tap shifts a vector
        axes[0] = axes[0]._replace(reach=Const(0))  # type: ignore[arg-type]
    return tuple(axes)


def _source(problem: ConvProblem, im2col: Im2col) -> Source:
    view, channels = problem.source, problem.filter.shape[1]
    addressing, pixels = Addressing(view), view.shape[0] * prod(im2col.positions)
    farthest = max([n * a.step for n, a in zip(im2col.positions, im2col.axes, strict=True)])
    wide = max(pixels * max(im2col.phases), 2 * farthest) >= walks.INDEX_LIMIT
    pixel_vec, channel_vec = _pixel_vec(view, im2col), gcd(channels, view.vector_width)
    positions = (im2col.positions[0] // pixel_vec, *im2col.positions[1:])
    return Source(
        walks.index(pixels // pixel_vec, wide),
        tuple([divisor(n, wide) for n in positions]),
        addressing.stride(view.strides[0]),
        divisor(channels // channel_vec),
        addressing.stride(view.strides[1]),
        addressing.stride(channels * view.strides[1] if problem.groups > 1 else 0),
        Const(pixel_vec),
        Const(channel_vec),
    )


def _filter(problem: ConvProblem) -> Filter:
    view, addressing = problem.filter, Addressing(problem.w)
    return Filter(
        addressing.walk(view.shape[:1], view.strides[:1]),
        addressing.stride(view.strides[1]),
        addressing.stride(problem.group_stride),
    )


def _target(view: View, im2col: Im2col, groups: int) -> Target:
    addressing, outs = Addressing(view), view.shape[1] // groups
    strides = [s * n for s, n in zip(view.strides[2:], im2col.phases[::-1], strict=True)]
    phase_strides = tuple([addressing.stride(s) for s in view.strides[:1:-1]])
    return Target(
        addressing.walk((view.shape[0], *im2col.positions[::-1]), (view.strides[0], *strides)),
        addressing.walk((outs,), view.strides[1:2]),
        addressing.stride(outs * view.strides[1] if groups > 1 else 0),
        phase_strides if im2col.phasings else None,
    )
