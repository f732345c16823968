"""Convolution of packs of narrow groups.

N is the result's channels. In fprop and dgrad M is the strips and K a pack's terms. In wgrad they
change places.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import block_index, digits, line
from stridewise.ops.conv.common.nan_fixup_kernel import flag_any_nan
from stridewise.ops.conv.common.phases_kernel import resolve_phase
from stridewise.ops.conv.common.strips.strip_kernel import (
    accumulate,
    load_results,
    load_rows,
    locate,
    store_results,
    zeros,
)
from stridewise.ops.conv.solvers.narrow.packs_kernel import entries_of, outs_of, terms_of

if TYPE_CHECKING:
    from stridewise.ops.common.epilogue import Fused
    from stridewise.ops.common.walks import Divisor
    from stridewise.ops.conv.common.geometry import Axis, Phasing
    from stridewise.ops.conv.common.strips.arguments import Filter, Frame, Strides, Strip
    from stridewise.ops.conv.solvers.narrow.arguments import Packs


@triton.jit
def stridewise_conv_narrow_fprop_dgrad(
    p_source,
    p_tiles,
    p_result,
    p_bias,
    p_residual,
    p_flag,
    order: "tuple[Divisor, ...]",  # grid order: N tiles, packs, phases, strips
    frame: "Frame",
    strip: "Strip",
    axes: "tuple[Axis, ...]",
    phasings: "tuple[Phasing, ...]",
    packs: "Packs",
    source: "Strides",
    result: "Strides",
    fused: "Fused",
    steps: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP_AB: tl.constexpr,  # the strips are the product's columns
    TF32: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    i_outs, i_pack, i_phase, i_strips = digits(block_index(NUM_XCDS), order)
    origins, counts, _, _, phases = resolve_phase(axes, phasings, i_phase)
    o_lane = line(BLOCK_M, SWAP_AB)
    place = locate(frame, strip, i_strips * (BLOCK_M // frame.VEC) + o_lane // frame.VEC, o_lane)
    i_tiles = (i_phase * order[1].value + i_pack) * order[0].value + i_outs
    o_tile = (
        line(BLOCK_N, not SWAP_AB) * BLOCK_K
        + line(BLOCK_K, SWAP_AB)
        + i_tiles * steps * (strip.TAPS * BLOCK_N * BLOCK_K)
    )

    sums = zeros(
        strip.LENGTH, tl.zeros((BLOCK_N, BLOCK_M) if SWAP_AB else (BLOCK_M, BLOCK_N), tl.float32)
    )
    # If the loop might not run, ptxas would serialise the wgmma instructions.
    for i_step in range(tl.maximum(steps, 1)):
        o_in, o_i, o_j, m_term = terms_of(packs, counts, i_pack, i_step, line(BLOCK_K, not SWAP_AB))
        moves = (origins[0] + o_i * axes[0].reach, origins[1] + o_j * axes[1].reach)
        rows = load_rows(p_source, source, axes, strip, place, moves, o_in, m_term)
        taps = ()
        for k in tl.static_range(strip.TAPS):
            taps = taps + (
                tl.load(p_tiles + (o_tile + (i_step * strip.TAPS + k) * (BLOCK_N * BLOCK_K))),
            )
        sums = accumulate(
            sums,
            rows,
            taps,
            strip,
            False,
            "factors by rows" if SWAP_AB else "rows by factors",
            TF32,
        )

    if p_flag is not None:
        flag_any_nan(p_flag, sums)
    o_out, m_out = outs_of(packs, i_pack, i_outs, line(BLOCK_N, not SWAP_AB))
    store_results(
        p_result, p_bias, p_residual, result, frame, strip, phasings, phases, fused,
        place, o_out, m_out, sums,
    )  # fmt: skip


@triton.jit
def stridewise_conv_narrow_wgrad(
    p_x,
    p_y,
    p_w,
    order: "tuple[Divisor, ...]",  # grid order: M tiles, N tiles, packs, splits
    frame: "Frame",
    strip: "Strip",
    axes: "tuple[Axis, ...]",
    packs: "Packs",
    x: "Strides",
    y: "Strides",
    w: "Filter",
    steps: int,
    split_steps: int,
    split_stride: int,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    SWAP_AB: tl.constexpr,  # the terms are the product's columns
    TF32: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    """Sums between channels of different groups are formed too, and never stored."""
    i_terms, i_outs, i_pack, i_split = digits(block_index(NUM_XCDS), order)
    counts = (axes[0].taps, axes[1].taps)
    o_in, o_i, o_j, m_term = terms_of(packs, counts, i_pack, i_terms, line(BLOCK_M, SWAP_AB))
    o_out, m_out = outs_of(packs, i_pack, i_outs, line(BLOCK_N, not SWAP_AB))
    moves = (axes[0].origin + o_i * axes[0].reach, axes[1].origin + o_j * axes[1].reach)
    o_x, o_y = line(BLOCK_K, not SWAP_AB), line(BLOCK_K, SWAP_AB)

    sums = zeros(
        strip.TAPS, tl.zeros((BLOCK_N, BLOCK_M) if SWAP_AB else (BLOCK_M, BLOCK_N), tl.float32)
    )
    i_first = i_split * split_steps
    for i in range(tl.maximum(tl.minimum(split_steps, steps - i_first), 1)):
        i_run = (i_first + i) * (BLOCK_K // frame.VEC)
        place = locate(frame, strip, i_run + o_x // frame.VEC, o_x)
        rows = load_rows(p_x, x, axes, strip, place, moves, o_in, m_term)
        place_t = locate(frame, strip, i_run + o_y // frame.VEC, o_y)
        grads = load_results(p_y, y, frame, strip, place_t, o_out, m_out)
        sums = accumulate(
            sums,
            rows,
            grads,
            strip,
            True,
            "factors by rows" if SWAP_AB else "rows by factors",
            TF32,
        )

    o_entry, m_joined = entries_of(packs, w, o_in, o_out, o_i, o_j)
    p_entry, m_entry = p_w + (o_entry + i_split * split_stride), m_joined & m_term & m_out
    for k in tl.static_range(strip.TAPS):
        tl.store(p_entry + k * w.along, sums[k].to(p_w.dtype.element_ty), m_entry)
