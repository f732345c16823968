"""Convolution of packs of narrow groups. A tile has BP strips, BO result channels and BR terms."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.conv.mend_kernel import flag_any_nan
from stridewise.ops.conv.phases import resolve_phase
from stridewise.ops.conv.strips.strip_kernel import (
    accumulate,
    load_results,
    load_rows,
    locate,
    store_results,
    zeros,
)
from stridewise.ops.shared.arithmetic import multiply_add
from stridewise.ops.shared.indexing import digits, divide, line

if TYPE_CHECKING:
    from stridewise.ops.conv.geometry import Axis, Phasing
    from stridewise.ops.conv.narrow.arguments import Packs
    from stridewise.ops.conv.strips.arguments import Filter, Frame, Strides, Strip
    from stridewise.ops.shared.epilogue import Fused
    from stridewise.ops.shared.indexing import Tensors
    from stridewise.ops.shared.walks import Divisor


@triton.jit
def _terms(
    packs: "Packs", counts: "Tensors", i_pack: tl.tensor, i_block: tl.tensor, o_block: tl.tensor
) -> "Tensors":
    """Their source channels, their taps along each axis across, and their mask."""
    LANES: tl.constexpr = packs.IN_LANES
    o_term = o_block // LANES + i_block * (o_block.numel // LANES)
    o_run, o_i, o_j, o_past = digits(o_term, packs.terms)
    o_run += i_pack * packs.terms[0].value
    m_term = (o_past == 0) & (o_run < packs.in_runs) & (o_i < counts[0]) & (o_j < counts[1])
    return o_run * LANES + o_block % LANES, o_i, o_j, m_term


@triton.jit
def _outs(packs: "Packs", i_pack: tl.tensor, i_block: tl.tensor, o_block: tl.tensor) -> "Tensors":
    LANES: tl.constexpr = packs.OUT_LANES
    o_own = i_block * (o_block.numel // LANES) + o_block // LANES
    o_run = i_pack * packs.pack_out_runs + o_own
    return o_run * LANES + o_block % LANES, (o_own < packs.pack_out_runs) & (o_run < packs.out_runs)


@triton.jit
def _entries(
    packs: "Packs", w: "Filter", o_in: tl.tensor, o_out: tl.tensor, o_i: tl.tensor, o_j: tl.tensor
) -> "Tensors":
    """The offsets of the weights that join these channels, and where they share a group."""
    o_in_group, o_source = divide(o_in, packs.group[0])
    o_group, o_result = divide(o_out, packs.group[1])
    o_term = o_source * w.source + o_i * w.first + o_j * w.second + w.start
    return o_term + (o_group * w.group + o_result * w.result), o_in_group == o_group


@triton.jit
def arrange(
    p_w,
    p_tiles,  # [phase, pack, out tile, step, tap along, BO, BR]
    p_flag,
    order: "tuple[Divisor, ...]",  # as those, innermost first
    axes: "tuple[Axis, ...]",
    phasings: "tuple[Phasing, ...]",
    packs: "Packs",
    w: "Filter",
    BO: tl.constexpr,
    BR: tl.constexpr,
) -> None:
    """Lays the filter out as the tiles that `gather` multiplies by, zeros included."""
    i_tap, i_step, i_outs, i_pack, i_phase = digits(tl.program_id(0), order)
    _, counts, firsts, periods, _ = resolve_phase(axes, phasings, i_phase)
    o_in, o_i, o_j, m_term = _terms(packs, counts, i_pack, i_step, line(BR, True))
    o_out, m_out = _outs(packs, i_pack, i_outs, line(BO, False))
    o_i, o_j = firsts[0] + o_i * periods[0], firsts[1] + o_j * periods[1]
    o_entry, m_joined = _entries(packs, w, o_in, o_out, o_i, o_j)
    b_tile = tl.load(p_w + (o_entry + i_tap * w.along), m_joined & m_term & m_out, 0.0)
    o_tile = tl.program_id(0) * (BO * BR) + line(BO, False) * BR + line(BR, True)
    tl.store(p_tiles + o_tile, b_tile)
    if p_flag is not None:
        tl.store(p_flag, 0)


@triton.jit
def gather(
    p_source,
    p_tiles,
    p_result,
    p_bias,
    p_residual,
    p_flag,
    order: "tuple[Divisor, ...]",  # programs go by out tiles, packs, phases, strips
    frame: "Frame",
    strip: "Strip",
    axes: "tuple[Axis, ...]",
    phasings: "tuple[Phasing, ...]",
    packs: "Packs",
    source: "Strides",
    result: "Strides",
    fused: "Fused",
    steps: int,
    BP: tl.constexpr,
    BO: tl.constexpr,
    BR: tl.constexpr,
    SWAP: tl.constexpr,  # the strips are the product's columns
    TF32: tl.constexpr,
) -> None:
    i_outs, i_pack, i_phase, i_strips = digits(tl.program_id(0), order)
    origins, counts, _, _, phases = resolve_phase(axes, phasings, i_phase)
    o_lane = line(BP, SWAP)
    place = locate(frame, strip, i_strips * (BP // frame.LANES) + o_lane // frame.LANES, o_lane)
    i_tiles = (i_phase * order[1].value + i_pack) * order[0].value + i_outs
    o_tile = line(BO, not SWAP) * BR + line(BR, SWAP) + i_tiles * steps * (strip.TAPS * BO * BR)

    sums = zeros(strip.LENGTH, tl.zeros((BO, BP) if SWAP else (BP, BO), tl.float32))
    for i_step in range(tl.maximum(steps, 1)):  # a loop that may not run would be serialised
        o_in, o_i, o_j, m_term = _terms(packs, counts, i_pack, i_step, line(BR, not SWAP))
        moves = (origins[0] + o_i * axes[0].reach, origins[1] + o_j * axes[1].reach)
        rows = load_rows(p_source, source, axes, strip, place, moves, o_in, m_term)
        taps = ()
        for k in tl.static_range(strip.TAPS):
            taps = taps + (tl.load(p_tiles + (o_tile + (i_step * strip.TAPS + k) * (BO * BR))),)
        sums = accumulate(
            sums, rows, taps, strip, False, "factors by rows" if SWAP else "rows by factors", TF32
        )

    if p_flag is not None:
        flag_any_nan(p_flag, sums)
    o_out, m_out = _outs(packs, i_pack, i_outs, line(BO, not SWAP))
    store_results(
        p_result, p_bias, p_residual, result, frame, strip, phasings, phases, fused,
        place, o_out, m_out, sums,
    )  # fmt: skip


@triton.jit
def slide(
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
    BP: tl.constexpr,
    BO: tl.constexpr,
    BR: tl.constexpr,
    SWAP: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    """As `gather`, for a stride of 1 and a small filter, which it holds whole.

    It goes down long strips, a row at a time. Each row is loaded once, starts one sum and ends one.
    """
    i_outs, i_pack, i_phase, i_strips = digits(tl.program_id(0), order)
    origins, counts, _, _, phases = resolve_phase(axes, phasings, i_phase)
    o_lane = line(BP, SWAP)
    o_run = i_strips * (BP // frame.LANES) + o_lane // frame.LANES
    o_first, o_second, o_sample, o_start, o_row, m_strip = locate(frame, strip, o_run, o_lane)
    o_out, m_out = _outs(packs, i_pack, i_outs, line(BO, not SWAP))
    i_tiles = (i_phase * order[1].value + i_pack) * order[0].value + i_outs
    o_tile = line(BO, not SWAP) * BR + line(BR, SWAP) + i_tiles * (steps * strip.TAPS * BO * BR)
    taps = ()
    for k in tl.static_range(steps * strip.TAPS):
        taps = taps + (tl.load(p_tiles + (o_tile + k * (BO * BR))),)

    b_zero = tl.zeros((BO, BP) if SWAP else (BP, BO), tl.float32)
    sums, b_all = zeros(strip.TAPS, b_zero), b_zero
    for i_row in range(tl.maximum(strip.LENGTH + (strip.TAPS - 1), 1)):
        o_ended = o_start + strip.spacing * (i_row - (strip.TAPS - 1))
        place = (o_first, o_second, o_sample, o_ended, o_row + strip.spacing * i_row, m_strip)
        rows = ()
        for j in tl.static_range(steps):
            o_in, o_i, o_j, m_term = _terms(packs, counts, i_pack, j, line(BR, not SWAP))
            moves = (origins[0] + o_i * axes[0].reach, origins[1] + o_j * axes[1].reach)
            rows = rows + load_rows(p_source, source, axes, strip, place, moves, o_in, m_term)
        moved = (b_zero,)
        for k in tl.static_range(strip.TAPS):
            b_sum = sums[k]
            for j in tl.static_range(steps):
                if SWAP:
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


@triton.jit
def weight_grad(
    p_x,
    p_y,
    p_w,
    order: "tuple[Divisor, ...]",  # programs go by term tiles, out tiles, packs, parts
    frame: "Frame",
    strip: "Strip",
    axes: "tuple[Axis, ...]",
    packs: "Packs",
    x: "Strides",
    y: "Strides",
    w: "Filter",
    steps: int,
    part_steps: int,
    part_stride: int,
    BP: tl.constexpr,
    BO: tl.constexpr,
    BR: tl.constexpr,
    SWAP: tl.constexpr,  # the terms are the product's columns
    TF32: tl.constexpr,
) -> None:
    """Sums between channels of different groups are formed too, and never stored."""
    i_terms, i_outs, i_pack, i_part = digits(tl.program_id(0), order)
    counts = (axes[0].taps, axes[1].taps)
    o_in, o_i, o_j, m_term = _terms(packs, counts, i_pack, i_terms, line(BR, SWAP))
    o_out, m_out = _outs(packs, i_pack, i_outs, line(BO, not SWAP))
    moves = (axes[0].origin + o_i * axes[0].reach, axes[1].origin + o_j * axes[1].reach)
    o_x, o_y = line(BP, not SWAP), line(BP, SWAP)

    sums = zeros(strip.TAPS, tl.zeros((BO, BR) if SWAP else (BR, BO), tl.float32))
    i_first = i_part * part_steps
    for i in range(tl.maximum(tl.minimum(part_steps, steps - i_first), 1)):
        i_run = (i_first + i) * (BP // frame.LANES)
        place = locate(frame, strip, i_run + o_x // frame.LANES, o_x)
        rows = load_rows(p_x, x, axes, strip, place, moves, o_in, m_term)
        place_t = locate(frame, strip, i_run + o_y // frame.LANES, o_y)
        grads = load_results(p_y, y, frame, strip, place_t, o_out, m_out)
        sums = accumulate(
            sums, rows, grads, strip, True, "factors by rows" if SWAP else "rows by factors", TF32
        )

    o_entry, m_joined = _entries(packs, w, o_in, o_out, o_i, o_j)
    p_entry, m_entry = p_w + (o_entry + i_part * part_stride), m_joined & m_term & m_out
    for k in tl.static_range(strip.TAPS):
        tl.store(p_entry + k * w.along, sums[k].to(p_w.dtype.element_ty), m_entry)
