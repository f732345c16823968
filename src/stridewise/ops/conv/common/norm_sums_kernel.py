"""The epilogue that `norm_sums.py` describes."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from stridewise.ops.conv.common.norm_sums import TileSums


@triton.jit
def mask_and_sum(
    p_result,
    tile_sums: "TileSums",
    i_pixels: tl.tensor,
    i_outs: tl.tensor,
    outs: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Reads back the dense tile that this block has just stored, a few rows at a time. It is still
    in the cache. Triton would put whole tiles in the accumulator's layout, and spill them."""
    ROWS: tl.constexpr = tile_sums.ROWS
    tl.debug_barrier()
    o_outs = i_outs * BLOCK_N + tl.arange(0, BLOCK_N)
    m_outs = o_outs < outs
    b_mean = tl.load(tile_sums.p_mean + o_outs, m_outs, 0.0)
    b_products, b_terms = (
        tl.zeros((ROWS, BLOCK_N), tl.float32),
        tl.zeros((ROWS, BLOCK_N), tl.float32),
    )
    for i_row in tl.range(0, BLOCK_M, ROWS, num_stages=tile_sums.STAGES):
        o_pixels = i_pixels.to(tl.int64) * BLOCK_M + i_row + tl.arange(0, ROWS)
        o_rows = o_pixels[:, None] * outs + o_outs[None, :]
        m_rows = (o_pixels < tile_sums.pixels)[:, None] & m_outs[None, :]
        b_output = tl.load(tile_sums.p_output + o_rows, m_rows, 0.0).to(tl.float32)
        b_input = tl.load(tile_sums.p_input + o_rows, m_rows, 0.0).to(tl.float32)
        b_grad = tl.load(p_result + o_rows, m_rows, 0.0).to(tl.float32)
        b_leaked = tl.where(tile_sums.slope == 0, 0.0, b_grad * tile_sums.slope)
        b_masked = tl.where(b_output <= 0, b_leaked, b_grad).to(p_result.dtype.element_ty)
        tl.store(p_result + o_rows, b_masked, m_rows)
        b_terms += b_masked.to(tl.float32)
        b_products += b_masked.to(tl.float32) * (b_input - b_mean[None, :])
    p_sums = tile_sums.p_sums + i_pixels.to(tl.int64) * 2 * outs + o_outs
    b_rstd = tl.load(tile_sums.p_rstd + o_outs, m_outs, 0.0)
    tl.store(p_sums, tl.sum(b_products, 0) * b_rstd, m_outs)
    tl.store(p_sums + outs, tl.sum(b_terms, 0), m_outs)
