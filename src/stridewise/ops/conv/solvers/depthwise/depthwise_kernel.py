"""Depthwise convolution. A thread holds one strip of up to a vector's worth of groups."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import block_index, digits, divide, line
from stridewise.ops.conv.common.phases_kernel import resolve_phase
from stridewise.ops.conv.common.strips.strip_kernel import (
    accumulate,
    load_results,
    load_rows,
    locate,
    store_results,
    widened,
    zeros,
)

if TYPE_CHECKING:
    from stridewise.ops.common.epilogue import Fused
    from stridewise.ops.common.walks import Divisor
    from stridewise.ops.conv.common.geometry import Axis, Phasing
    from stridewise.ops.conv.common.strips.arguments import Filter, Frame, Strides, Strip


@triton.jit
def stridewise_conv_depthwise_fprop_dgrad(
    p_source,
    p_filter,
    p_result,
    p_bias,
    p_residual,
    order: "tuple[Divisor, ...]",  # grid order: phases, a group's result channels, threads
    threads: "tuple[Divisor, ...]",  # by near groups, near strips, far groups, far strips
    frame: "Frame",
    strip: "Strip",
    axes: "tuple[Axis, ...]",
    phasings: "tuple[Phasing, ...]",
    source: "Strides",
    weights: "Filter",
    result: "Strides",
    fused: "Fused",
    ins: int,  # a group's source channels: the constant 1, or more
    outs: int,  # its result channels: None for 1, or more
    THREADS: tl.constexpr,
    VEC: tl.constexpr,
    PAIRS: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    i_phase, i_out, i_block = digits(block_index(NUM_XCDS), order)
    origins, counts, firsts, periods, phases = resolve_phase(axes, phasings, i_phase)
    o_thread, o_lane = i_block * THREADS + line(THREADS, False), line(VEC, True)
    o_low, o_near, o_high, o_far = digits(o_thread, threads)
    o_group = (o_high * threads[0].value + o_low) * VEC + o_lane
    place = locate(frame, strip, o_far * threads[1].value + o_near, o_lane)
    m_all = tl.full((1, 1), 1, tl.int1)
    p_group = p_filter + (o_group * weights.group + (i_out * weights.result + weights.start))

    sums = zeros(strip.LENGTH, tl.zeros((THREADS, VEC), tl.float32))
    for i_in in range(ins):
        for j in range(counts[1]):
            for i in range(counts[0]):
                moves = (origins[0] + i * axes[0].reach, origins[1] + j * axes[1].reach)
                o_in = o_group * ins + i_in
                rows = load_rows(p_source, source, axes, strip, place, moves, o_in, m_all)
                o_tap = (firsts[0] + i * periods[0]) * weights.first + i_in * weights.source
                p_tap = p_group + (o_tap + (firsts[1] + j * periods[1]) * weights.second)
                taps = ()
                for k in tl.static_range(strip.TAPS):
                    taps = taps + (tl.load(p_tap + k * weights.along),)
                sums = accumulate(
                    sums,
                    widened(rows, PAIRS),
                    widened(taps, False),
                    strip,
                    False,
                    "elements",
                    False,
                )

    o_out = o_group if outs is None else o_group * outs + i_out
    store_results(
        p_result, p_bias, p_residual, result, frame, strip, phasings, phases, fused,
        place, o_out, o_out >= 0, sums,
    )  # fmt: skip


@triton.jit
def stridewise_conv_depthwise_wgrad(
    p_x,
    p_y,
    p_w,
    order: "tuple[Divisor, ...]",  # grid order: column tiles, a group's ins and outs, splits
    columns: "tuple[Divisor, ...]",  # by near groups, the taps of each axis across, far groups
    pieces: "Divisor",  # of the taps along a strip; None for one
    last_piece: int,  # its first tap: it may overlap the one before
    frame: "Frame",
    strip: "Strip",
    axes: "tuple[Axis, ...]",
    x: "Strides",
    y: "Strides",
    w: "Filter",
    far_groups: int,
    ins: int,  # None for 1, as is `outs`
    outs: int,
    steps: int,
    split_steps: int,
    split_stride: int,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    VEC: tl.constexpr,
    PAIRS: tl.constexpr,
    PLANAR: tl.constexpr,  # tiles are [BLOCK_K, BLOCK_M], and otherwise [BLOCK_M, BLOCK_K]
    NUM_XCDS: tl.constexpr,
) -> None:
    """A column is one group under one tap across. Each column sums the taps along the strip, over
    BLOCK_K strips at a step."""
    i_columns, i_in, i_out, i_split = digits(block_index(NUM_XCDS), order)
    o_lane, o_strips = line(BLOCK_M, PLANAR), line(BLOCK_K, not PLANAR)
    o_low, o_i, o_j, o_high = digits(i_columns * (BLOCK_M // VEC) + o_lane // VEC, columns)
    if pieces is not None:
        o_high, o_piece = divide(o_high, pieces)
        o_tap = tl.minimum(o_piece * strip.TAPS, last_piece)
    o_group, m_group = (
        (o_high * columns[0].value + o_low) * VEC + o_lane % VEC,
        o_high < far_groups,
    )
    o_in = o_group if ins is None else o_group * ins + i_in
    o_out = o_group if outs is None else o_group * outs + i_out
    moves = (axes[0].origin + o_i * axes[0].reach, axes[1].origin + o_j * axes[1].reach)

    sums = zeros(strip.TAPS, tl.zeros((o_lane + o_strips).shape, tl.float32))
    i_first = i_split * split_steps
    for i_step in range(i_first, tl.minimum(i_first + split_steps, steps)):
        place = locate(frame, strip, i_step * BLOCK_K + o_strips, o_strips)
        if pieces is not None:
            o_row = place[4] + o_tap * (strip.REACH * strip.spacing)
            place = (place[0], place[1], place[2], place[3], o_row, place[5])
        rows = load_rows(p_x, x, axes, strip, place, moves, o_in, m_group)
        grads = load_results(p_y, y, frame, strip, place, o_out, m_group)
        sums = accumulate(
            sums, widened(rows, PAIRS), widened(grads, PAIRS), strip, True, "elements", False
        )

    o_entry = o_group * w.group + o_i * w.first + o_j * w.second
    if pieces is not None:
        o_entry += o_tap * w.along
    p_entry = p_w + (
        o_entry + (i_in * w.source + i_out * w.result + w.start + i_split * split_stride)
    )
    for k in tl.static_range(strip.TAPS):
        b_sum = tl.sum(sums[k], 0 if PLANAR else 1, keep_dims=True)
        tl.store(p_entry + k * w.along, b_sum.to(p_w.dtype.element_ty), m_group)
