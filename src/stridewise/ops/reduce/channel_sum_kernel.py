"""sums[split, channel] = the sum of src[pixel, channel] over every `num_splits`-th pixel tile."""

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import divide, line, walk
from stridewise.ops.common.walks import Divisor, Matrix


@triton.jit
def stridewise_channel_sum(
    p_src,
    p_sums,
    src: "Matrix",
    channels: int,
    channel_tiles: "Divisor",
    pixel_tiles: int,
    num_splits: int,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    PIXELS_INNER: tl.constexpr,
) -> None:
    i_split, i_channels = divide(tl.program_id(0), channel_tiles)
    o_channel, m_channel = walk(src.channels, i_channels, line(BLOCK_CHANNELS, not PIXELS_INNER))
    o_tile = line(BLOCK_PIXELS, PIXELS_INNER)
    b_sum = tl.zeros((o_tile + o_channel).shape, tl.float32)  # [BC, BP] or [BP, BC]
    for i_step in range(tl.cdiv(pixel_tiles - i_split, num_splits)):
        o_pixel, m_pixel = walk(src.pixels, i_split + i_step * num_splits, o_tile)
        b_sum += tl.load(p_src + (o_pixel + o_channel), m_pixel & m_channel, 0.0).to(tl.float32)
    b_total = tl.sum(b_sum, 1 if PIXELS_INNER else 0).to(p_sums.dtype.element_ty)
    o_sum = i_channels * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    tl.store(p_sums + (i_split * channels + o_sum), b_total, o_sum < channels)
