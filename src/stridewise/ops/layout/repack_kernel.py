"""dst[pixel, channel] = epilogue(sum over splits of src[split, pixel, channel]), for any strides.

With one split and no epilogue this is a change of layout. With several it is the split-K reduction,
which always adds in the same order.
"""

import triton
import triton.language as tl

from stridewise.ops.common.epilogue import Fused
from stridewise.ops.common.epilogue_kernel import activate, add_bias, add_residual, load_scale
from stridewise.ops.common.indexing_kernel import along_rows, divide, line, walk
from stridewise.ops.common.walks import Divisor, Matrix


@triton.jit
def _locate(
    matrix: "Matrix",
    i_pixels: tl.tensor,
    i_channels: tl.tensor,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    PIXELS_INNER: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """A tile's offsets and mask: [BC, BP] if PIXELS_INNER, else [BP, BC]."""
    o_pixel, m_pixel = walk(matrix.pixels, i_pixels, line(BLOCK_PIXELS, PIXELS_INNER))
    o_channel, m_channel = walk(matrix.channels, i_channels, line(BLOCK_CHANNELS, not PIXELS_INNER))
    return o_pixel + o_channel, m_pixel & m_channel


@triton.jit
def stridewise_repack(
    p_src,
    p_dst,
    p_bias,
    p_residual,
    src: "Matrix",
    dst: "Matrix",
    residual: "Matrix",
    fused: "Fused",
    channels: int,
    channel_tiles: "Divisor",
    num_splits: int,
    split_stride: int,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    UNROLL: tl.constexpr,  # splits loaded at once; 0 when there is only one
    SRC_PIXELS_INNER: tl.constexpr,
    DST_PIXELS_INNER: tl.constexpr,
) -> None:
    i_pixels, i_channels = divide(tl.program_id(0), channel_tiles)
    o_src, m_src = _locate(
        src, i_pixels, i_channels, BLOCK_PIXELS, BLOCK_CHANNELS, SRC_PIXELS_INNER
    )
    if UNROLL == 0:
        SCALAR_SRC: tl.constexpr = src.pixels.VEC * src.channels.VEC == 1
        b_value = tl.load(p_src + along_rows(o_src, SCALAR_SRC), along_rows(m_src, SCALAR_SRC))
        b_value = tl.reshape(b_value, o_src.shape)
    else:
        b_value = tl.zeros(o_src.shape, tl.float32)
        for i_first in range(0, num_splits, UNROLL):
            for i in tl.static_range(UNROLL):
                o_split = o_src + (i_first + i) * split_stride
                b_value += tl.load(p_src + o_split, m_src & (i_first + i < num_splits), 0.0)
    if SRC_PIXELS_INNER != DST_PIXELS_INNER:
        b_value = tl.trans(b_value)

    if p_bias is not None:
        o_bias = i_channels * BLOCK_CHANNELS + line(BLOCK_CHANNELS, not DST_PIXELS_INNER)
        p_own, m_bias = p_bias + o_bias * fused.bias_stride, o_bias < channels
        b_bias = tl.load(p_own, m_bias)
        b_value = add_bias(b_value, b_bias, load_scale(p_own, m_bias) if fused.SCALED else None)
    if p_residual is not None:
        o_residual, m_residual = _locate(
            residual, i_pixels, i_channels, BLOCK_PIXELS, BLOCK_CHANNELS, DST_PIXELS_INNER
        )
        b_residual = tl.load(p_residual + o_residual, m_residual)
        b_value = add_residual(b_value, b_residual, fused.alpha)
    if fused.ACTIVATION is not None:
        b_value = activate(b_value.to(tl.float32), fused.ACTIVATION, fused.slope)
    o_dst, m_dst = _locate(
        dst, i_pixels, i_channels, BLOCK_PIXELS, BLOCK_CHANNELS, DST_PIXELS_INNER
    )
    SCALAR: tl.constexpr = dst.pixels.VEC * dst.channels.VEC == 1
    b_dst = along_rows(b_value.to(p_dst.dtype.element_ty), SCALAR)
    tl.store(p_dst + along_rows(o_dst, SCALAR), b_dst, along_rows(m_dst, SCALAR))
