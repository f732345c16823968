"""The device side of `wgrad_nan_fixup.py`. One program checks, recomputes and stores a column."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import digits, line

if TYPE_CHECKING:
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.walks import Divisor
    from stridewise.ops.conv.common.wgrad_nan_fixup import Window


@triton.jit
def _first_entry(axes: "tuple[Window, ...]", w: "Tensors", column: "Tensors") -> tl.tensor:
    """The offset of a column's first output channel. A column is its taps, channel and group."""
    o_entry = column[3] * w[2] + column[4] * w[0]
    for i in tl.static_range(3):
        o_entry += column[i] * axes[i].tap_stride
    return o_entry


@triton.jit
def _non_finite_sample(
    p_channel,
    axes: "tuple[Window, ...]",
    column: "Tensors",
    samples: tl.tensor,
    sample_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A sample with a non-finite value before or past the tap's reach along some axis, or -1."""
    i_sample = tl.full((), -1, tl.int64)
    for i in tl.static_range(3):
        axis, near, far = axes[i], axes[(i + 1) % 3], axes[(i + 2) % 3]
        start = axis.origin + column[i] * axis.reach
        before = tl.minimum(tl.maximum(start, 0), axis.size)
        past = tl.minimum(tl.maximum(start + axis.positions * axis.step, 0), axis.size)
        edge = before + axis.size - past
        count, i_first = edge * near.size * far.size * samples, tl.zeros((), tl.int64)
        while (i_first < count) & (i_sample < 0):
            o_flat = i_first + tl.arange(0, BLOCK)
            o_rest, o_edge = o_flat // edge, o_flat % edge
            o_x = tl.where(o_edge < before, o_edge, o_edge - before + past) * axis.x_stride
            o_x += o_rest % near.size * near.x_stride
            o_rest //= near.size
            o_sample = o_rest // far.size
            o_x += o_rest % far.size * far.x_stride + o_sample * sample_stride
            b_x = tl.load(p_channel + o_x, o_flat < count, 0.0).to(tl.float32)
            i_sample = tl.max(tl.where(tl.abs(b_x) < float("inf"), -1, o_sample), 0)
            i_first += BLOCK
    return i_sample


@triton.jit
def _column_sums(
    p_channel,
    p_outs,
    m_outs: tl.tensor,
    axes: "tuple[Window, ...]",
    column: "Tensors",
    pixel_order: "tuple[Divisor, ...]",
    pixels: tl.tensor,
    samples: tl.tensor,
    sample_strides: "Tensors",
    i_start: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Recomputes a column. The loop stops once every sum is NaN, so it starts at `i_start`, the
    sample with a non-finite value, and wraps around."""
    b_sum = tl.zeros(m_outs.shape, tl.float32)
    i_first = tl.zeros((), pixels.dtype)
    while i_first < pixels:
        o_pixel = i_first + line(BLOCK, True)
        at, m_pixel = digits(o_pixel, pixel_order), o_pixel < pixels
        o_sample = at[3] + i_start
        o_sample = tl.where(o_sample < samples, o_sample, o_sample - samples)
        o_x, o_y = o_sample * sample_strides[0], o_sample * sample_strides[1]
        for i in tl.static_range(3):
            o_at = at[i] * axes[i].step + (axes[i].origin + column[i] * axes[i].reach)
            m_pixel &= (o_at >= 0) & (o_at < axes[i].size)
            o_x += o_at * axes[i].x_stride
            o_y += at[i] * axes[i].y_stride
        b_x = tl.load(p_channel + o_x, m_pixel, 0.0).to(tl.float32)
        b_y = tl.load(p_outs + o_y, m_outs & m_pixel, 0.0).to(tl.float32)
        b_sum += tl.sum(b_x * b_y, 1, keep_dims=True)
        is_open = tl.max((m_outs & (b_sum == b_sum)).to(tl.int32)) > 0
        i_first = tl.where(is_open, i_first + BLOCK, pixels)
    return b_sum


@triton.jit
def stridewise_conv_wgrad_nan_fixup(
    p_x,
    p_y,
    p_w,
    axes: "tuple[Window, ...]",  # innermost first, as are the next two
    column_order: "tuple[Divisor, ...]",  # the taps of each axis, and a group's channels
    pixel_order: "tuple[Divisor, ...]",  # of y
    columns: int,
    pixels: tl.tensor,
    sizes: "Tensors",  # the samples, and a group's output and input channels
    x: "Tensors",  # the strides of sample and channel
    y: "Tensors",
    w: "Tensors",  # of group, output channel and input channel
    forced_column: int,  # a column to recompute even without a NaN (`force_fixup`), or -1
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    apart = tl.num_programs(0)
    for i_first in range(tl.program_id(0), columns, apart * BLOCK):
        o_column = i_first + apart * tl.arange(0, BLOCK)
        o_entry = _first_entry(axes, w, digits(o_column, column_order))
        b_first = tl.load(p_w + o_entry, o_column < columns, 0.0).to(tl.float32)
        m_wanted = (b_first != b_first) | (o_column == forced_column)
        i_column = tl.min(tl.where(m_wanted, o_column, columns), 0)
        while i_column < columns:
            column = digits(i_column, column_order)
            p_channel = p_x + (column[4] * sizes[2] + column[3]) * x[1]
            i_sample = _non_finite_sample(p_channel, axes, column, sizes[0], x[0], BLOCK)
            if (i_sample >= 0) | (i_column == forced_column):
                p_column = p_w + _first_entry(axes, w, column)
                for i_out in range(0, sizes[1], BLOCK_N):
                    o_out = i_out + line(BLOCK_N, False)
                    b_sum = _column_sums(
                        p_channel, p_y + (column[4] * sizes[1] + o_out) * y[1], o_out < sizes[1],
                        axes, column, pixel_order, pixels, sizes[0], (x[0], y[0]),
                        tl.maximum(i_sample, 0), BLOCK,
                    )  # fmt: skip
                    b_result = b_sum.to(p_w.dtype.element_ty)
                    tl.store(p_column + o_out * w[1], b_result, o_out < sizes[1])
            i_column = tl.min(tl.where(m_wanted & (o_column > i_column), o_column, columns), 0)
