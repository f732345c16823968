"""result[row, column] = epilogue(scale * sum over terms of left[row, term] * right[term, column]).

Each index may run through several dimensions of its tensor, so any strides are read in place.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.arithmetic_kernel import activate, multiply_add
from stridewise.ops.common.indexing_kernel import along_rows, block_index, divide, line, walk

if TYPE_CHECKING:
    from stridewise.ops.common.epilogue import Fused
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.walks import Walk
    from stridewise.ops.gemm.product import Batch, Order, Walks


@triton.jit
def find_tile(i_tile: tl.tensor, order: "Order") -> "Tensors":
    """Its row and column among the tiles, its part of the sum, and its matrix."""
    i_rest, i_within = divide(i_tile, order.tiles)
    i_batch, i_split = divide(i_rest, order.num_splits)
    i_band, i_within = divide(i_within, order.band)
    whole, last = divide(i_within, order.height), divide(i_within, order.last_height)
    is_whole = i_band < order.whole_bands
    i_rows = i_band * order.height.value + tl.where(is_whole, whole[1], last[1])
    return i_rows, tl.where(is_whole, whole[0], last[0]), i_split, i_batch


@triton.jit
def _locate(
    walks: "Walks",
    i_rows: tl.tensor,
    i_columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> "Tensors":
    o_row, m_row = walk(walks.rows, i_rows, line(ROWS, False))
    o_column, m_column = walk(walks.columns, i_columns, line(COLUMNS, True))
    return along_rows(o_row + o_column, walks.FLAT), along_rows(m_row & m_column, walks.FLAT)


@triton.jit
def _load(
    p_tensor,
    walks: "Walks",
    i_rows: tl.tensor,
    i_columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    o_tile, m_tile = _locate(walks, i_rows, i_columns, ROWS, COLUMNS)
    b_tile = tl.load(p_tensor + o_tile, m_tile, 0.0)
    return tl.reshape(b_tile, (ROWS, COLUMNS)) if walks.FLAT else b_tile


@triton.jit
def _one_row(
    p_left, left: "Walks", i_row: tl.tensor, i_terms: tl.tensor, TERMS: tl.constexpr
) -> tl.tensor:
    """Stood on end, so that it lines up with the other factor's columns."""
    o_term, m_term = walk(left.columns, i_terms, line(TERMS, False))
    o_row = walk(left.rows, i_row, line(1, False))[0]
    return tl.load(p_left + (o_row + o_term), m_term, 0.0)


@triton.jit
def stridewise_gemm(
    p_left,
    p_right,
    left: "Walks",
    right: "Walks",
    p_result,
    p_bias,
    p_residual,
    order: "Order",
    batch: "Batch | None",
    result: "Walks",
    residual: "Walks",
    bias: "Walk",  # along the columns
    fused: "Fused",
    steps: int,
    split_steps: int,
    split_stride: int,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TF32: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    i_rows, i_columns, i_split, i_batch = find_tile(block_index(NUM_XCDS), order)
    if batch is not None:
        p_left += i_batch * batch.left
        p_right += i_batch * batch.right
        p_result += i_batch * batch.result
        if p_residual is not None:
            p_residual += i_batch * batch.residual
    # A tile of one row has no use for the matrix units, and adds up its terms at the end.
    b_sum = tl.zeros((BM if BM > 1 else BK, BN), tl.float32)
    i_first = i_split * split_steps
    # An empty sum takes a masked step: a loop that may not run makes ptxas serialise the products.
    for i in range(tl.maximum(tl.minimum(split_steps, steps - i_first), 1)):
        if BM > 1:
            b_left = _load(p_left, left, i_rows, i_first + i, BM, BK)
            b_right = _load(p_right, right, i_first + i, i_columns, BK, BN)
            b_sum = multiply_add(b_left, b_right, b_sum, TF32)
        else:
            b_right = _load(p_right, right, i_first + i, i_columns, BK, BN)
            b_left = _one_row(p_left, left, i_rows, i_first + i, BK)
            b_sum += b_left.to(tl.float32) * b_right.to(tl.float32)
    if BM == 1:
        b_sum = tl.sum(b_sum, 0, keep_dims=True)

    if batch is not None:
        b_sum *= batch.scale
    if p_bias is not None:
        o_bias, m_bias = walk(bias, i_columns, line(BN, True))
        if fused.SCALED:
            b_sum *= tl.load(p_bias + o_bias + 1, m_bias)
        b_sum += tl.load(p_bias + o_bias, m_bias).to(tl.float32)
    if p_residual is not None:
        b_residual = _load(p_residual, residual, i_rows, i_columns, BM, BN)
        b_sum += fused.alpha * b_residual.to(tl.float32)
    o_result, m_result = _locate(result, i_rows, i_columns, BM, BN)
    b_result = activate(b_sum, fused.ACTIVATION).to(p_result.dtype.element_ty)
    tl.store(
        p_result + (o_result + i_split * split_stride), along_rows(b_result, result.FLAT), m_result
    )
