"""Depthwise convolution by banded matrices.

A row is cut into pieces of BLOCK_N results, and a piece's window is the source columns that it
reads. In fprop and dgrad M is the pieces and K a window's columns. In wgrad they change places.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.arithmetic_kernel import multiply_add
from stridewise.ops.common.epilogue_kernel import activate, add_residual, load_and_add_bias
from stridewise.ops.common.indexing_kernel import along_rows, block_index, digits, line, within
from stridewise.ops.conv.common.nan_fixup_kernel import flag_any_nan
from stridewise.ops.conv.common.phases_kernel import resolve_phase

if TYPE_CHECKING:
    from stridewise.ops.common.epilogue import Fused
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.walks import Divisor
    from stridewise.ops.conv.common.geometry import Axis, Phasing
    from stridewise.ops.conv.solvers.band.arguments import Band, Plane, Rows


@triton.jit
def _locate(
    plane: "Plane",
    at: "Tensors",  # the piece, the coordinates along the other two axes, and the sample
    i_channel: tl.tensor,
    i_block: tl.tensor,
    o_block: tl.tensor,
) -> "Tensors":
    """The offsets of one block of columns, and which of them lie within their row."""
    o_start = at[0] * plane.advance + (plane.start + i_block * (o_block.numel // plane.VEC))
    o_row = at[1] * plane.first + at[2] * plane.second + at[3] * plane.sample
    o_row = o_row + i_channel * plane.channel + o_start * plane.VEC
    return o_row + o_block, within(o_start + o_block // plane.VEC, plane.runs)


@triton.jit
def _load_window(
    p_source,
    source: "Plane",
    axes: "tuple[Axis, ...]",
    at: "Tensors",
    m_rows: tl.tensor,
    moves: "Tensors",
    i_channel: tl.tensor,
    i_chunk: tl.tensor,
    o_block: tl.tensor,
) -> tl.tensor:
    o_first, o_second = at[1] * axes[0].step + moves[0], at[2] * axes[1].step + moves[1]
    m_rows = m_rows & within(o_first, axes[0].size) & within(o_second, axes[1].size)
    moved = (at[0], o_first, o_second, at[3])
    o_window, m_window = _locate(source, moved, i_channel, i_chunk, o_block)
    return tl.load(p_source + o_window, m_window & m_rows, 0.0)


@triton.jit
def stridewise_conv_band_pack_filter(
    p_w,
    p_bands,  # [channel, second tap, first tap, chunk, BLOCK_N, BLOCK_K]
    p_flag,
    order: "tuple[Divisor, ...]",  # the leading dimensions of `p_bands`, innermost first
    band: "Band",
    w: "Tensors",  # the strides of the three axes' taps, and of the channels
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    i_chunk, i, j, i_channel = digits(tl.program_id(0), order)
    o_in, o_out = line(BLOCK_K, True), line(BLOCK_N, False)
    o_landing = (i_chunk * BLOCK_K + o_in) * band.phases - o_out * band.step + band.origin
    # Any `o_landing` that falls on a tap is small, so an fp32 division of it is exact.
    o_tap = tl.floor(o_landing.to(tl.float32) * (1.0 / band.reach) + 0.5).to(tl.int32)
    m_tap = (o_tap * band.reach == o_landing) & within(o_tap, band.taps)
    b_band = tl.load(p_w + (i * w[1] + j * w[2] + i_channel * w[3]) + o_tap * w[0], m_tap, 0.0)
    tl.store(p_bands + (tl.program_id(0) * (BLOCK_N * BLOCK_K) + o_out * BLOCK_K + o_in), b_band)
    tl.store(p_flag, 0)


@triton.jit
def stridewise_conv_band_fprop_dgrad(
    p_source,
    p_bands,
    p_result,
    p_bias,
    p_residual,  # with the result's strides
    p_flag,
    order: "tuple[Divisor, ...]",  # grid order: phases, tiles of rows, channels
    steps: "tuple[Divisor, ...]",  # loop order: chunks, then a phase's most taps on each axis
    rows: "Rows",
    axes: "tuple[Axis, ...]",
    phasings: "tuple[Phasing, ...]",
    source: "Plane",
    result: "Plane",
    taps: "Tensors",  # of the filter, along each of the other two axes
    fused: "Fused",
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TF32: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    i_phase, i_rows, i_channel = digits(block_index(NUM_XCDS), order)
    origins, counts, firsts, periods, phases = resolve_phase(axes, phasings, i_phase)
    o_piece = i_rows * BLOCK_M + line(BLOCK_M, False)
    at, m_rows = digits(o_piece, rows.order), o_piece < rows.count
    o_band = line(BLOCK_N, True) * BLOCK_K + line(BLOCK_K, False)

    b_sum = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for i_step in range(tl.maximum(steps[0].value * steps[1].value * counts[1], 1)):
        i_chunk, i, j = digits(tl.cast(i_step, tl.int32), steps)
        moves = (origins[0] + i * axes[0].reach, origins[1] + j * axes[1].reach)
        is_tap = (i < counts[0]) & (j < counts[1])
        b_window = _load_window(
            p_source,
            source,
            axes,
            at,
            m_rows & is_tap,
            moves,
            i_channel,
            i_chunk,
            line(BLOCK_K, True),
        )
        i_tap = (
            (i_channel * taps[1] + firsts[1] + j * periods[1]) * taps[0]
            + firsts[0]
            + i * periods[0]
        )
        i_band = tl.where(is_tap, i_tap, 0) * steps[0].value + i_chunk
        b_sum = multiply_add(
            b_window, tl.load(p_bands + (i_band * (BLOCK_N * BLOCK_K) + o_band)), b_sum, TF32
        )

    flag_any_nan(p_flag, (b_sum,))
    o_first, o_second = at[1], at[2]
    if phasings is not None:
        o_first = o_first * phasings[0].phases.value + phases[0]
        o_second = o_second * phasings[1].phases.value + phases[1]
        m_rows = m_rows & (o_first < phasings[0].size) & (o_second < phasings[1].size)
    o_result, m_result = _locate(
        result, (at[0], o_first, o_second, at[3]), i_channel, 0, line(BLOCK_N, True)
    )
    m_result &= m_rows
    if p_bias is not None:
        b_sum = load_and_add_bias(b_sum, p_bias + i_channel * fused.bias_stride, None, fused)
    if p_residual is not None:
        b_sum = add_residual(b_sum, tl.load(p_residual + o_result, m_result), fused.alpha)
    b_result = activate(b_sum, fused.ACTIVATION, fused.slope).to(p_result.dtype.element_ty)
    SCALAR: tl.constexpr = result.VEC == 1
    p_tile = p_result + along_rows(o_result, SCALAR)
    tl.store(p_tile, along_rows(b_result, SCALAR), along_rows(m_result, SCALAR))


@triton.jit
def stridewise_conv_band_wgrad(
    p_x,
    p_y,
    p_w,  # [split, chunk] partial sums
    order: "tuple[Divisor, ...]",  # grid order: chunks, the taps of each axis, channels, splits
    rows: "Rows",
    axes: "tuple[Axis, ...]",
    band: "Band",
    x: "Plane",
    y: "Plane",
    w: "Tensors",
    steps: int,
    split_steps: int,
    split_stride: int,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TAPS: tl.constexpr,  # at least `band.taps`
    TF32: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    """Sums the product of every window column with every result, then each tap's diagonal."""
    i_chunk, i, j, i_channel, i_split = digits(block_index(NUM_XCDS), order)
    moves = (axes[0].origin + i * axes[0].reach, axes[1].origin + j * axes[1].reach)
    b_sum = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    i_first = i_split * split_steps
    for i_step in range(tl.maximum(tl.minimum(split_steps, steps - i_first), 1)):
        o_x = (i_first + i_step) * BLOCK_K + line(BLOCK_K, True)
        b_x = _load_window(
            p_x, x, axes, digits(o_x, rows.order), o_x < rows.count, moves,
            i_channel, i_chunk, line(BLOCK_M, False),
        )  # fmt: skip
        o_y = (i_first + i_step) * BLOCK_K + line(BLOCK_K, False)
        o_grad, m_grad = _locate(y, digits(o_y, rows.order), i_channel, 0, line(BLOCK_N, True))
        b_sum = multiply_add(
            b_x, tl.load(p_y + o_grad, m_grad & (o_y < rows.count), 0.0), b_sum, TF32
        )

    o_in = (
        line(TAPS, False) * band.reach
        + line(BLOCK_N, True) * band.step
        - band.origin
        - i_chunk * BLOCK_M
    )
    m_in = within(o_in, BLOCK_M) & (line(BLOCK_N, True) < y.runs * y.VEC)
    b_taps = tl.sum(tl.where(m_in, tl.gather(b_sum, tl.where(m_in, o_in, 0), 0), 0.0), 1)
    o_tap = tl.arange(0, TAPS)
    o_own = (
        i * w[1] + j * w[2] + i_channel * w[3] + (i_split * order[0].value + i_chunk) * split_stride
    )
    tl.store(p_w + o_own + o_tap * w[0], b_taps.to(p_w.dtype.element_ty), o_tap < band.taps)
