"""Wgrad as a portable implicit GEMM.

    w[out, tap, channel] = sum over pixels of y[pixel, out] * x[pixel + tap, channel]

M is the (tap, channel) pairs, called columns, N the output channels and K the pixels. One program
computes a [BLOCK_N, BLOCK_M] tile of one group, over one split of K. With SWAP_AB the tiles are
transposed.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.arithmetic_kernel import multiply_add
from stridewise.ops.common.indexing_kernel import block_index, digits, divide, line, walk
from stridewise.ops.conv.common.phases_kernel import resolve_phase
from stridewise.ops.conv.solvers.pointer.source_tile_kernel import load_source, locate_pixels

if TYPE_CHECKING:
    from stridewise.ops.common.walks import Divisor
    from stridewise.ops.conv.common.geometry import Axis
    from stridewise.ops.conv.solvers.pointer.arguments import Filter, Source, Target


@triton.jit
def stridewise_conv_implicit_gemm_wgrad(
    p_x,
    p_y,
    p_w,
    order: "tuple[Divisor, ...]",  # grid order: M tiles, N tiles, groups, splits
    axes: "tuple[Axis, ...]",
    tap_counts: "tuple[Divisor, ...]",
    x: "Source",
    y: "Target",
    w: "Filter",
    steps: int,
    split_steps: int,
    split_stride: int,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    ONE_ROW: tl.constexpr,  # a step never leaves its row of pixels
    SWAP_AB: tl.constexpr,
    TF32: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    i_columns, i_outs, i_group, i_split = digits(block_index(NUM_XCDS), order)
    origins, _, _, _, _ = resolve_phase(axes, None, i_split)
    VEC: tl.constexpr = x.CHANNEL_VEC

    o_columns = line(BLOCK_M, not SWAP_AB)
    o_tap, o_channel = divide(i_columns * (BLOCK_M // VEC) + o_columns // VEC, x.channel_runs)
    o_channel = o_channel * VEC + o_columns % VEC
    taps = digits(o_tap, tap_counts)
    m_column = taps[len(axes)] == 0
    o_column = o_channel * x.channel_stride + i_group * x.group_stride
    o_out, m_out = walk(y.outs, i_outs, line(BLOCK_N, SWAP_AB))
    o_out = o_out + i_group * y.group_stride

    b_sum = tl.zeros((BLOCK_M, BLOCK_N) if SWAP_AB else (BLOCK_N, BLOCK_M), tl.float32)
    i_first = i_split * split_steps
    # The loop always runs, so that ptxas does not serialise the wgmma instructions.
    for i in range(tl.maximum(tl.minimum(split_steps, steps - i_first), 1)):
        i_step = i_first + i
        o_pixel, m_pixel = walk(y.pixels, i_step, line(BLOCK_K, not SWAP_AB))
        b_y = tl.load(p_y + (o_pixel + o_out), m_pixel & m_out, 0.0)  # [BLOCK_N, BLOCK_K]
        corners, o_corner, m_corner = locate_pixels(
            x, axes, origins, i_step, line(BLOCK_K, SWAP_AB), ONE_ROW
        )
        b_x = load_source(p_x, axes, corners, taps, o_corner + o_column, m_corner & m_column)
        if SWAP_AB:  # b_x is [BLOCK_K, BLOCK_M]
            b_sum = multiply_add(b_x, b_y, b_sum, TF32)
        else:
            b_sum = multiply_add(b_y, b_x, b_sum, TF32)

    o_row, m_row = walk(w.outs, i_outs, line(BLOCK_N, SWAP_AB))
    o_row = o_row + i_group * w.group_stride + i_split * split_stride
    o_entry = o_channel * w.channel_stride
    for i_axis in tl.static_range(len(axes)):
        o_entry = o_entry + taps[i_axis] * axes[i_axis].tap_stride
    tl.store(p_w + (o_row + o_entry), b_sum.to(p_w.dtype.element_ty), m_row & m_column)
