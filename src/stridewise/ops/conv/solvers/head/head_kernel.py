"""Convolution to few channels.

A tile is a row of BLOCK_M strips, of which the last `halo` are read but give no result.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import block_index, digits, divide, line, within
from stridewise.ops.conv.common.phases_kernel import resolve_phase
from stridewise.ops.conv.common.strips.strip_kernel import (
    accumulate,
    load_rows,
    locate,
    store_results,
    zeros,
)

if TYPE_CHECKING:
    from stridewise.ops.common.epilogue import Fused
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.walks import Divisor
    from stridewise.ops.conv.common.geometry import Axis, Phasing
    from stridewise.ops.conv.common.strips.arguments import Filter, Frame, Strides, Strip
    from stridewise.ops.conv.solvers.head.arguments import Fold


@triton.jit
def _tap_of(fold: "Fold", o_shift: tl.tensor, o_phase: tl.tensor) -> "Tensors":
    o_landing = o_phase + fold.origin - o_shift * fold.phases
    o_tap = o_landing // fold.reach
    return o_tap, (o_tap * fold.reach == o_landing) & within(o_tap, fold.taps) & (
        o_phase < fold.phases
    )


@triton.jit
def stridewise_conv_head_fprop_dgrad(
    p_source,
    p_filter,
    p_result,
    p_bias,
    p_residual,
    order: "tuple[Divisor, ...]",  # grid order: the second axis's phases, then strips
    frame: "Frame",
    strip: "Strip",
    axes: "tuple[Axis, ...]",
    phasings: "tuple[Phasing, ...]",
    fold: "Fold",
    source: "Strides",
    weights: "Filter",
    result: "Strides",
    fused: "Fused",
    chunks: "Divisor",  # steps in one tap of the second axis
    runs: int,  # of VEC source channels
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    VEC: tl.constexpr,
    PIXELS_INNER: tl.constexpr,  # of the result
    TF32: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = fold.SHIFTS * fold.SLOTS
    i_phase, i_block = digits(block_index(NUM_XCDS), order)
    origins, counts, firsts, periods, phases = resolve_phase(axes, phasings, i_phase)
    i_strip = i_block * (BLOCK_M - fold.halo)
    place = locate(frame, strip, i_strip + line(BLOCK_M, False), i_strip)
    o_column = line(COLUMNS, True)
    o_phase, o_out = divide(o_column % fold.SLOTS, fold.outs)
    o_tap, m_column = _tap_of(fold, o_column // fold.SLOTS, o_phase)
    p_column = p_filter + (o_out * weights.result + o_tap * weights.first + weights.start)

    sums = zeros(strip.LENGTH, tl.zeros((BLOCK_M, COLUMNS), tl.float32))
    o_term, o_term_t = line(BLOCK_K, True), line(BLOCK_K, False)
    for i_step in range(tl.maximum(counts[1] * chunks.value, 1)):
        j, i_chunk = divide(tl.cast(i_step, tl.int32), chunks)
        left = tl.where(j < counts[1], runs - i_chunk * (BLOCK_K // VEC), 0)
        moves = (fold.lowest, origins[1] + j * axes[1].reach)
        o_in, m_in = i_chunk * BLOCK_K + o_term, o_term // VEC < left
        rows = load_rows(p_source, source, axes, strip, place, moves, o_in, m_in)
        o_weight = (i_chunk * BLOCK_K + o_term_t) * weights.source
        p_tap = p_column + (o_weight + (firsts[1] + j * periods[1]) * weights.second)
        taps = ()
        for k in tl.static_range(strip.TAPS):
            m_weight = m_column & (o_term_t // VEC < left)
            taps = taps + (tl.load(p_tap + k * weights.along, m_weight, 0.0),)
        sums = accumulate(sums, rows, taps, strip, False, "rows by factors", TF32)

    RESULTS: tl.constexpr = BLOCK_M * fold.SLOTS
    o_flat = tl.arange(0, fold.SHIFTS * RESULTS)
    o_lane, o_slot = _lane_and_slot(o_flat % RESULTS, BLOCK_M, fold.SLOTS, PIXELS_INNER)
    o_shift = o_flat // RESULTS
    m_term = _tap_of(fold, o_shift, divide(o_slot, fold.outs)[0])[1]
    o_from = (o_shift * fold.SLOTS + o_slot) * BLOCK_M + tl.minimum(o_lane + o_shift, BLOCK_M - 1)
    totals = ()
    for i in tl.static_range(strip.LENGTH):
        b_terms = tl.gather(tl.reshape(tl.trans(sums[i]), (COLUMNS * BLOCK_M,)), o_from, 0)
        b_terms = tl.reshape(tl.where(m_term, b_terms, 0.0), (fold.SHIFTS, RESULTS))
        totals = totals + (tl.sum(b_terms, 0),)

    o_own, o_own_slot = _lane_and_slot(tl.arange(0, RESULTS), BLOCK_M, fold.SLOTS, PIXELS_INNER)
    o_own_phase, o_channel = divide(o_own_slot, fold.outs)
    o_at, o_second, o_sample, o_start, o_row, m_own = locate(frame, strip, i_strip + o_own, o_own)
    o_at = o_at * fold.phases + o_own_phase
    m_own &= (o_own < BLOCK_M - fold.halo) & (o_own_phase < fold.phases) & (o_at < fold.result_size)
    store_results(
        p_result, p_bias, p_residual, result, frame, strip, phasings, phases, fused,
        (o_at, o_second, o_sample, o_start, o_row, m_own), o_channel, m_own, totals,
    )  # fmt: skip


@triton.jit
def _lane_and_slot(
    o_flat: tl.tensor, BLOCK_M: tl.constexpr, SLOTS: tl.constexpr, PIXELS_INNER: tl.constexpr
) -> "Tensors":
    if PIXELS_INNER:
        pair = (o_flat % BLOCK_M, o_flat // BLOCK_M)
    else:
        pair = (o_flat // SLOTS, o_flat % SLOTS)
    return pair
