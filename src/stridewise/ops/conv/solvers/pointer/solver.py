"""Ranks and launches the portable implicit GEMM."""

from __future__ import annotations

from math import gcd, prod

from stridewise.core.errors import require
from stridewise.core.recipe import Const, Int
from stridewise.core.view import View, cdiv
from stridewise.device.arch import Arch
from stridewise.ops.common import walks
from stridewise.ops.common.costs import Work, lower_bound
from stridewise.ops.common.options import block_sizes
from stridewise.ops.common.walks import Addressing, divisor, vector_width_of
from stridewise.ops.conv.common import moments, norm_sums
from stridewise.ops.conv.common.geometry import Axis, Im2col, im2col_of
from stridewise.ops.conv.configs import tiles_for
from stridewise.ops.conv.problem import ConvProblem
from stridewise.ops.conv.solvers.interface import Choices, Launcher, MayWin, one_split
from stridewise.ops.conv.solvers.pointer.arguments import Filter, Source, Target
from stridewise.ops.layout.repack import pixels_inner

NAME = "pointer"

# A step's extra time by the bytes in one load, on an H100. Loads under 4 bytes cannot be
# asynchronous.
_SLOWDOWN = {16: 0.0, 8: 0.25, 4: 1.5, 2: 6.0}
_STORE_SLOWDOWN = {16: 0.1, 8: 0.3, 4: 0.8, 2: 1.5}  # to a channels-first result
_SCATTERED = 12.0  # to a channels-first filter, whose every element is a store of its own
_PARTIAL_LINES = 1.7  # for groups narrower than a cache line
_STRIDED_ROWS = 1.5  # for a weight gradient that reads every n-th fp32 value of a row


def require_class(problem: ConvProblem, arch: Arch) -> None:
    """It takes every class of convolution."""


def choices(problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices:
    taps, im2col = problem.taps, im2col_of(problem)
    slowdown = _slowdown(problem, im2col, arch)
    inner_taps, max_channels = max(problem.w.shape[3:], default=1), max(problem.w.shape[:2])
    fits = taps * inner_taps < 1 << 31 and taps * max_channels < 1 << 30
    require(fits, "the filter is too large")
    farthest = max(map(abs, problem.dilation + problem.padding)) * max(problem.w.shape[2:])
    fits = farthest < 1 << 28 and prod(problem.stride) < 1 << 24
    require(fits, "the stride, padding or dilation is too large")
    (outs, channels), nbytes = problem.filter.shape[:2], problem.nbytes
    pixels, terms = problem.x.shape[0] * prod(im2col.positions), taps * channels
    if slowdown > 1 + _SLOWDOWN[4]:  # scalar loads also keep memory from its full rate
        nbytes += 2 * problem.source.nbytes
    if problem.groups > 1 and channels * problem.y.item_bytes < 128:
        slowdown *= _PARTIAL_LINES
    stores = 0.0
    # A step is cheaper while it stays within one `run`: a row of pixels, or a tap's channels.
    if problem.is_wgrad:
        gemm_m, gemm_k, run, copies = terms, pixels, im2col.positions[0], problem.groups
        if taps > 1 and pixels_inner(problem.y):  # every M tile reads y's far-apart rows again
            slowdown *= 1.15
        if problem.x.item_bytes == 4 and problem.stride[-1] > 1 and pixels_inner(problem.x):
            slowdown *= _STRIDED_ROWS
        if taps > 1 and pixels_inner(problem.w):
            stores = _SCATTERED * problem.w.nbytes
    else:
        phases = prod(im2col.phases)
        gemm_m, gemm_k, run, copies = pixels, cdiv(terms, phases), channels, problem.groups * phases
        if pixels_inner(result := problem.result):  # each phase writes a part of every sector
            width = 1 if im2col.phasings else vector_width_of(result, 1, prod(result.shape[2:]))
            store_slowdown = _STORE_SLOWDOWN[width * result.item_bytes]
            stores = store_slowdown * min(im2col.phases[0], 16) * result.nbytes
    split_bytes = 4 * prod(problem.result.shape)
    apart = problem.moments and problem.moments.samples > 1
    for tile, cost in tiles_for(arch, NAME, problem.kernel, problem.precision):
        if apart and prod(im2col.positions) % tile.block_m:  # a tile would mix two samples
            continue
        blocks = copies * -(-outs // tile.block_n) * -(-gemm_m // tile.block_m)
        steps = -(-gemm_k // tile.block_k)
        if blocks < 1 << 31 and may_win(lower_bound(cost, blocks, steps * slowdown, arch.num_sms)):
            misalignment = len(im2col.axes) if run % tile.block_k else 0
            work = Work(blocks, steps, nbytes, misalignment, slowdown, split_bytes, False, stores)
            yield tile, cost, work


def _slowdown(problem: ConvProblem, im2col: Im2col, arch: Arch) -> float:
    if arch.platform == "interpreter":
        return 1.0
    source, weights = problem.source, problem.filter
    channel_vec = vector_width_of(source, source.strides[1], weights.shape[1])
    vector_width = max(_pixel_vec(source, im2col), channel_vec)
    if problem.is_wgrad:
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


def build(launcher: Launcher) -> None:
    inner = launcher._replace(problem=one_split(launcher.problem, launcher.num_splits))
    add = _add_wgrad if launcher.problem.is_wgrad else _add_fprop_dgrad
    add(inner, *launcher.reserve_splits(launcher.num_splits))
    launcher.reduce_splits(launcher.num_splits)


def _add_fprop_dgrad(launcher: Launcher, p_result: View, split_stride: Int) -> None:
    problem, tile, num_splits = launcher.problem, launcher.tile, launcher.num_splits
    im2col, epilogue, groups = im2col_of(problem), problem.epilogue, problem.groups
    outs, channels = problem.filter.shape[:2]
    pixel_tiles = cdiv(problem.x.shape[0] * prod(im2col.positions), tile.block_m)
    order = (cdiv(outs, tile.block_n), groups, prod(im2col.phases), pixel_tiles)
    max_taps = problem.taps
    if im2col.phasings:
        axes = zip(im2col.axes, im2col.phasings, strict=True)
        max_taps = prod([axis.taps + (phasing.longer > 0) for axis, phasing in axes])
    partials = None
    if problem.moments:
        each = order[2] * pixel_tiles // problem.moments.samples
        partials = moments.reserve_partials(launcher.recipe, problem, each, each)
    tile_sums = problem.norm and norm_sums.reserve(
        launcher.recipe, problem, problem.norm, tile, pixel_tiles
    )
    launcher.fprop_dgrad(
        "stridewise.ops.conv.solvers.pointer.fprop_dgrad_kernel:stridewise_conv_implicit_gemm_fprop_dgrad",
        prod(order) * num_splits,
        {"p_filter": problem.w},
        p_result=p_result,
        order=tuple(map(divisor, order)),
        axes=_axes(problem, im2col),
        phasings=im2col.phasings,
        source=_source(problem, im2col),
        weights=_filter(problem),
        result=_target(problem.result, im2col, groups),
        residual=epilogue.residual and _target(epilogue.residual, im2col, groups),
        fused=epilogue.fused,
        partials=partials,
        tile_sums=tile_sums,
        split_steps=cdiv(cdiv(max_taps * channels, tile.block_k), num_splits),
        split_stride=split_stride,
        **block_sizes(tile),
        ONE_TAP=channels % tile.block_k == 0,
        SWAP_AB=tile.swap_ab,
        PIXELS_INNER=pixels_inner(problem.result),
        TF32=problem.tf32,
    )
    if partials:
        moments.add_welford_merge(launcher.recipe, problem, launcher.arch, partials)
    if tile_sums:
        norm_sums.add_total(launcher.recipe, launcher.arch, tile_sums)


def _add_wgrad(launcher: Launcher, p_w: View, split_stride: Int) -> None:
    problem, tile, num_splits = launcher.problem, launcher.tile, launcher.num_splits
    im2col, (outs, channels) = im2col_of(problem), problem.filter.shape[:2]
    steps = cdiv(problem.x.shape[0] * prod(im2col.positions), tile.block_k)
    order = (cdiv(problem.taps * channels, tile.block_m), cdiv(outs, tile.block_n), problem.groups)
    launcher.launch(
        "stridewise.ops.conv.solvers.pointer.wgrad_kernel:stridewise_conv_implicit_gemm_wgrad",
        prod(order) * num_splits,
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
        **block_sizes(tile, "KNM"),
        ONE_ROW=im2col.positions[0] % tile.block_k == 0,
        SWAP_AB=tile.swap_ab,
        TF32=problem.tf32,
    )


def _axes(problem: ConvProblem, im2col: Im2col) -> tuple[Axis, ...]:
    source, weights = Addressing(problem.source), Addressing(problem.w)
    strides = zip(problem.source.strides[:1:-1], problem.w.strides[:1:-1], strict=True)
    axes = [
        Axis(a.size, source.stride(gap), a.step, a.origin, a.reach, a.taps, weights.stride(tap))
        for a, (gap, tap) in zip(im2col.axes, strides, strict=True)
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
