"""Fprop and dgrad as a portable implicit GEMM.

    result[pixel, out] = sum over (tap, c) of source[pixel + tap, c] * filter[out, tap, c]

M is the pixels, N the result's channels and K the (tap, channel) pairs. One program computes
BLOCK_M pixels of one phase by BLOCK_N channels of one group, over one split of K. With SWAP_AB the
tiles are transposed, which makes the pixels the product's columns.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.arithmetic_kernel import multiply_add
from stridewise.ops.common.epilogue_kernel import activate, add_residual, load_and_add_bias
from stridewise.ops.common.indexing_kernel import (
    along_rows,
    block_index,
    digits,
    divide,
    line,
    walk,
)
from stridewise.ops.conv.common.moments_kernel import store_welford, welford_of
from stridewise.ops.conv.common.norm_sums_kernel import mask_and_sum
from stridewise.ops.conv.common.phases_kernel import resolve_phase
from stridewise.ops.conv.solvers.pointer.source_tile_kernel import load_source, locate_pixels

if TYPE_CHECKING:
    from stridewise.ops.common.epilogue import Fused
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.walks import Divisor
    from stridewise.ops.conv.common.geometry import Axis, Phasing
    from stridewise.ops.conv.common.moments import WelfordPartials
    from stridewise.ops.conv.common.norm_sums import TileSums
    from stridewise.ops.conv.solvers.pointer.arguments import Filter, Source, Target


@triton.jit
def _tap_digits(i_tap: tl.tensor, counts: "Tensors", inverses: "Tensors") -> "Tensors":
    """A flat tap's index along each axis. The counts depend on the phase, so the host cannot
    prepare their divisors; `inverses` holds 2**31 / count, rounded up."""
    indices = ()
    for i in tl.static_range(len(counts) - 1):
        i_rest = ((i_tap.to(tl.uint32).to(tl.uint64) * inverses[i]) >> 31).to(tl.int32)
        indices = indices + (i_tap - i_rest * counts[i],)
        i_tap = i_rest
    return indices + (i_tap,)


@triton.jit
def _locate(
    target: "Target",
    i_pixels: tl.tensor,
    i_outs: tl.tensor,
    i_group: tl.tensor,
    phases: "Tensors",
    o_pixels: tl.tensor,
    o_outs: tl.tensor,
) -> "tuple[tl.tensor, tl.tensor]":
    o_pixel, m_pixel = walk(target.pixels, i_pixels, o_pixels)
    o_out, m_out = walk(target.outs, i_outs, o_outs)
    o_out = o_out + i_group * target.group_stride
    if target.phase_strides is not None:
        for i in tl.static_range(len(phases)):
            o_out = o_out + phases[i] * target.phase_strides[i]
    return o_pixel + o_out, m_pixel & m_out


@triton.jit
def stridewise_conv_implicit_gemm_fprop_dgrad(
    p_source,
    p_filter,
    p_result,
    p_bias,
    p_residual,
    order: "tuple[Divisor, ...]",  # grid order: N tiles, groups, phases, M tiles, splits
    axes: "tuple[Axis, ...]",
    phasings: "tuple[Phasing, ...]",
    source: "Source",
    weights: "Filter",
    result: "Target",
    residual: "Target",
    fused: "Fused",
    partials: "WelfordPartials",
    tile_sums: "TileSums",
    split_steps: int,
    split_stride: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ONE_TAP: tl.constexpr,  # a step never crosses from one tap to the next
    SWAP_AB: tl.constexpr,
    PIXELS_INNER: tl.constexpr,  # of the result
    TF32: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    i_outs, i_group, i_phase, i_pixels, i_split = digits(block_index(NUM_XCDS), order)
    origins, counts, firsts, periods, phases = resolve_phase(axes, phasings, i_phase)
    VEC: tl.constexpr = source.CHANNEL_VEC

    corners, o_pixel, m_pixel = locate_pixels(
        source, axes, origins, i_pixels, line(BLOCK_M, SWAP_AB), False
    )
    o_pixel = o_pixel + i_group * source.group_stride
    o_out, m_out = walk(weights.outs, i_outs, line(BLOCK_N, not SWAP_AB))
    o_out = o_out + i_group * weights.group_stride
    runs = source.channel_runs.value
    inverses = ()
    for i in tl.static_range(len(axes)):
        runs = runs * counts[i]
        o_out = o_out + firsts[i] * axes[i].tap_stride
        inverse = 0x7FFFFFFF // tl.maximum(counts[i], 1).to(tl.uint32) + 1
        inverses = inverses + (inverse.to(tl.uint64),)

    o_terms = line(BLOCK_K, not SWAP_AB)  # shaped for the source; the filter takes its transpose
    o_terms_t = line(BLOCK_K, SWAP_AB)
    b_sum = tl.zeros((BLOCK_N, BLOCK_M) if SWAP_AB else (BLOCK_M, BLOCK_N), tl.float32)
    i_first = i_split * split_steps
    # An empty sum takes one masked step. If the loop might not run, ptxas would serialise the wgmma
    # instructions.
    for i_step in range(
        tl.maximum(tl.minimum(split_steps, tl.cdiv(runs, BLOCK_K // VEC) - i_first), 1)
    ):
        i_run = (i_first + i_step) * (BLOCK_K // VEC)
        if ONE_TAP:
            i_tap, i_channel = divide(i_run, source.channel_runs)
            taps = _tap_digits(i_tap, counts, inverses)
            taps_t = taps
            o_channel = i_channel * VEC + o_terms
            o_channel_t = i_channel * VEC + o_terms_t
            m_source, m_filter = m_pixel & (i_run < runs), m_out & (i_run < runs)
        else:
            o_run, o_run_t = i_run + o_terms // VEC, i_run + o_terms_t // VEC
            o_tap, o_channel = divide(o_run, source.channel_runs)
            o_tap_t, o_channel_t = divide(o_run_t, source.channel_runs)
            taps = _tap_digits(o_tap, counts, inverses)
            taps_t = _tap_digits(o_tap_t, counts, inverses)
            o_channel = o_channel * VEC + o_terms % VEC
            o_channel_t = o_channel_t * VEC + o_terms_t % VEC
            m_source, m_filter = m_pixel & (o_run < runs), m_out & (o_run_t < runs)
        o_source = o_pixel + o_channel * source.channel_stride
        b_source = load_source(p_source, axes, corners, taps, o_source, m_source)  # [M, K]
        o_term = o_channel_t * weights.channel_stride
        for i in tl.static_range(len(axes)):
            o_term = o_term + taps_t[i] * periods[i] * axes[i].tap_stride
        b_filter = tl.load(p_filter + (o_out + o_term), m_filter, 0.0)  # [K, N]
        if SWAP_AB:
            b_sum = multiply_add(b_filter, b_source, b_sum, TF32)
        else:
            b_sum = multiply_add(b_source, b_filter, b_sum, TF32)

    if p_bias is not None:
        outs = weights.outs.runs * weights.outs.VEC
        o_bias = i_outs * BLOCK_N + line(BLOCK_N, not SWAP_AB)
        p_own = p_bias + (i_group * outs + o_bias) * fused.bias_stride
        b_sum = load_and_add_bias(b_sum, p_own, o_bias < outs, fused)
    if SWAP_AB != PIXELS_INNER:
        b_sum = tl.trans(b_sum)
    o_pixels, o_outs = line(BLOCK_M, PIXELS_INNER), line(BLOCK_N, not PIXELS_INNER)
    o_result, m_result = _locate(result, i_pixels, i_outs, i_group, phases, o_pixels, o_outs)
    m_pixels = walk(result.pixels, i_pixels, o_pixels)[1]
    if phasings is not None:  # the last position of a phase may lie past the end
        o_at = digits(i_pixels.to(source.pixel_runs.dtype) * BLOCK_M + o_pixels, source.positions)
        for i in tl.static_range(len(axes)):
            m_pixels &= o_at[i] * phasings[i].phases.value + phases[i] < phasings[i].size
        m_result &= m_pixels
    if p_residual is not None:
        o_other, m_other = _locate(residual, i_pixels, i_outs, i_group, phases, o_pixels, o_outs)
        if phasings is not None:
            m_other = m_result
        b_sum = add_residual(b_sum, tl.load(p_residual + o_other, m_other), fused.alpha)
    b_result = activate(b_sum, fused.ACTIVATION, fused.slope).to(p_result.dtype.element_ty)
    SCALAR: tl.constexpr = result.pixels.VEC * result.outs.VEC == 1
    o_result = along_rows(o_result + i_split * split_stride, SCALAR)
    tl.store(p_result + o_result, along_rows(b_result, SCALAR), along_rows(m_result, SCALAR))
    if partials is not None:
        i_sample, i_own = divide(i_pixels * order[2].value + i_phase, partials.tiles)
        welford, outs = welford_of(b_result, m_pixels), weights.outs.runs * weights.outs.VEC
        store_welford(partials, welford, i_sample, i_own, i_outs * BLOCK_N + o_outs, outs)
    if tile_sums is not None:
        outs = weights.outs.runs * weights.outs.VEC
        mask_and_sum(p_result, tile_sums, i_pixels, i_outs, outs, BLOCK_M, BLOCK_N)
