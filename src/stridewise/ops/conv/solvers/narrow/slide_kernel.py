"""The narrow solver's sliding-window kernel, which moves down long strips."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.arithmetic_kernel import multiply_add
from stridewise.ops.common.indexing_kernel import block_index, digits, line, within
from stridewise.ops.conv.common.nan_fixup_kernel import flag_any_nan
from stridewise.ops.conv.common.phases_kernel import resolve_phase
from stridewise.ops.conv.common.strips.strip_kernel import load_rows, locate, store_results, zeros
from stridewise.ops.conv.solvers.narrow.packs_kernel import outs_of, terms_of

if TYPE_CHECKING:
    from stridewise.ops.common.epilogue import Fused
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.walks import Divisor
    from stridewise.ops.conv.common.geometry import Axis, Phasing
    from stridewise.ops.conv.common.strips.arguments import Frame, Strides, Strip
    from stridewise.ops.conv.solvers.narrow.arguments import Packs, Windows


@triton.jit
def _in_window(
    windows: "Windows",
    o_window: tl.tensor,
    o_lane: tl.tensor,
    start: tl.tensor,
    VEC: tl.constexpr,
) -> tl.tensor:
    """The run along its row that each lane holds."""
    o_run = o_lane // VEC % (windows.SIZE // VEC)
    return o_run + (windows.advance * o_window + start) // VEC


@triton.jit
def _shifts(
    windows: "Windows",
    reach: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    DTYPE: tl.constexpr,
) -> "Tensors":
    o_to, o_from, shifts = line(BLOCK_M, False), line(BLOCK_M, True), ()
    m_same = o_to // windows.SIZE == o_from // windows.SIZE
    for i in tl.static_range(COUNT):
        m_taken = m_same & (o_from == o_to + (windows.origin + i * reach))
        shifts = shifts + (tl.where(m_taken, 1.0, 0.0).to(DTYPE),)
    return shifts


@triton.jit
def stridewise_conv_narrow_sliding_fprop_dgrad(
    p_source,
    p_tiles,
    p_result,
    p_bias,
    p_residual,
    p_flag,
    order: "tuple[Divisor, ...]",
    frame: "Frame",
    strip: "Strip",
    axes: "tuple[Axis, ...]",
    phasings: "tuple[Phasing, ...]",
    packs: "Packs",
    source: "Strides",
    result: "Strides",
    fused: "Fused",
    steps: tl.constexpr,
    windows: "Windows",  # or None, and then each tap across loads its own row
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP_AB: tl.constexpr,
    TF32: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    """Fprop and dgrad for a stride of 1 and a filter small enough to hold whole.

    The kernel moves down its strips a row at a time. Each row is loaded once, starts one sum and
    completes another.
    """
    i_outs, i_pack, i_phase, i_strips = digits(block_index(NUM_XCDS), order)
    origins, counts, _, _, phases = resolve_phase(axes, phasings, i_phase)
    o_lane = line(BLOCK_M, SWAP_AB)
    EACH: tl.constexpr = frame.VEC if windows is None else windows.SIZE
    o_run = i_strips * (BLOCK_M // EACH) + o_lane // EACH
    o_first, o_second, o_sample, o_start, o_row, m_strip = locate(frame, strip, o_run, o_lane)
    if windows is not None:
        DTYPE: tl.constexpr = p_source.dtype.element_ty
        shifts = _shifts(windows, axes[0].reach, steps, BLOCK_M, DTYPE)
        o_in, _, _, m_in = terms_of(packs, counts, i_pack, 0, line(BLOCK_K, True))
        o_read = _in_window(windows, o_first, o_lane, windows.start, windows.IN_VEC)
        m_read = m_strip & within(o_read, windows.in_runs) & m_in
        o_read = (o_read * windows.IN_VEC + o_lane % windows.IN_VEC) * source.first
        p_read = p_source + (o_read + o_sample * source.sample + o_in * source.channel)
        o_written = _in_window(windows, o_first, o_lane, 0, windows.OUT_VEC)
        o_own = _in_window(windows, 0, o_lane, 0, windows.OUT_VEC) * windows.OUT_VEC
        m_strip &= (o_written < windows.out_runs) & (o_own < windows.advance)
        o_first = o_written * windows.OUT_VEC + o_lane % windows.OUT_VEC
    o_out, m_out = outs_of(packs, i_pack, i_outs, line(BLOCK_N, not SWAP_AB))
    i_tiles = (i_phase * order[1].value + i_pack) * order[0].value + i_outs
    o_tile = (
        line(BLOCK_N, not SWAP_AB) * BLOCK_K
        + line(BLOCK_K, SWAP_AB)
        + i_tiles * (steps * strip.TAPS * BLOCK_N * BLOCK_K)
    )
    taps = ()
    for k in tl.static_range(steps * strip.TAPS):
        taps = taps + (tl.load(p_tiles + (o_tile + k * (BLOCK_N * BLOCK_K))),)

    b_zero = tl.zeros((BLOCK_N, BLOCK_M) if SWAP_AB else (BLOCK_M, BLOCK_N), tl.float32)
    sums, b_all = zeros(strip.TAPS, b_zero), b_zero
    for i_row in range(tl.maximum(strip.LENGTH + (strip.TAPS - 1), 1)):
        o_ended = o_start + strip.spacing * (i_row - (strip.TAPS - 1))
        place = (o_first, o_second, o_sample, o_ended, o_row + strip.spacing * i_row, m_strip)
        rows = ()
        if windows is None:
            for j in tl.static_range(steps):
                o_in, o_i, o_j, m_term = terms_of(
                    packs, counts, i_pack, j, line(BLOCK_K, not SWAP_AB)
                )
                moves = (origins[0] + o_i * axes[0].reach, origins[1] + o_j * axes[1].reach)
                rows = rows + load_rows(p_source, source, axes, strip, place, moves, o_in, m_term)
        else:
            m_row = m_read & within(place[4], strip.size)
            b_row = tl.load(p_read + place[4] * source.along, m_row, 0.0)
            for j in tl.static_range(steps):
                rows = rows + (tl.dot(shifts[j], b_row).to(DTYPE),)
        moved = (b_zero,)
        for k in tl.static_range(strip.TAPS):
            b_sum = sums[k]
            for j in tl.static_range(steps):
                if SWAP_AB:
                    b_sum = multiply_add(taps[j * strip.TAPS + k], rows[j], b_sum, TF32)
                else:
                    b_sum = multiply_add(rows[j], taps[j * strip.TAPS + k], b_sum, TF32)
            if k < strip.TAPS - 1:
                moved = moved + (b_sum,)
            else:
                b_all += b_sum
                ended = (
                    o_first,
                    o_second,
                    o_sample,
                    o_ended,
                    o_row,
                    m_strip & (o_ended >= o_start),
                )
                store_results(
                    p_result, p_bias, p_residual, result, frame, strip, phasings, phases, fused,
                    ended, o_out, m_out, (b_sum,),
                )  # fmt: skip
        sums = moved
    if p_flag is not None:
        flag_any_nan(p_flag, (b_all,))
