"""result[m, n] = epilogue(scale * sum over k of A[m, k] * B[k, n]).

A is `left` and B is `right`. Each of m, n and k may run through several dimensions of its tensor,
so any strides are read in place.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.arithmetic_kernel import multiply_add
from stridewise.ops.common.epilogue_kernel import activate, add_residual, load_and_add_bias
from stridewise.ops.common.indexing_kernel import along_rows, block_index, divide, line, walk

if TYPE_CHECKING:
    from stridewise.ops.common.epilogue import Fused
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.walks import Walk
    from stridewise.ops.gemm.product import Batch, Order, Walks


@triton.jit
def find_tile(i_tile: tl.tensor, order: "Order") -> "Tensors":
    """The tile's index along M and along N, its split-K index, and its batch index."""
    i_rest, i_within = divide(i_tile, order.tiles)
    i_batch, i_split = divide(i_rest, order.splits)
    i_group, i_within = divide(i_within, order.group)
    whole, last = divide(i_within, order.group_m), divide(i_within, order.last_group_m)
    is_whole = i_group < order.whole_groups
    i_m = i_group * order.group_m.value + tl.where(is_whole, whole[1], last[1])
    return i_m, tl.where(is_whole, whole[0], last[0]), i_split, i_batch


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
def _load_tile(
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
def _load_row(
    p_a, left: "Walks", i_row: tl.tensor, i_k: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """One row of A, shaped [BLOCK_K, 1] so that it broadcasts against a tile of B."""
    o_k, m_k = walk(left.columns, i_k, line(BLOCK_K, False))
    o_row = walk(left.rows, i_row, line(1, False))[0]
    return tl.load(p_a + (o_row + o_k), m_k, 0.0)


@triton.jit
def stridewise_gemm(
    p_a,
    p_b,
    left: "Walks",
    right: "Walks",
    p_result,
    p_bias,
    p_residual,
    order: "Order",
    batch: "Batch | None",
    result: "Walks",
    residual: "Walks",
    bias: "Walk",  # along N
    fused: "Fused",
    steps: int,
    split_steps: int,
    split_stride: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TF32: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    i_m, i_n, i_split, i_batch = find_tile(block_index(NUM_XCDS), order)
    if batch is not None:
        p_a += i_batch * batch.a
        p_b += i_batch * batch.b
        p_result += i_batch * batch.result
        if p_residual is not None:
            p_residual += i_batch * batch.residual
    # A GEMV tile (one row) does not use the tensor cores, and reduces over K after the loop.
    b_acc = tl.zeros((BLOCK_M if BLOCK_M > 1 else BLOCK_K, BLOCK_N), tl.float32)
    i_first = i_split * split_steps
    # An empty K range takes one masked step: if the loop might not run, ptxas serialises wgmma.
    for i in range(tl.maximum(tl.minimum(split_steps, steps - i_first), 1)):
        if BLOCK_M > 1:
            b_a = _load_tile(p_a, left, i_m, i_first + i, BLOCK_M, BLOCK_K)
            b_b = _load_tile(p_b, right, i_first + i, i_n, BLOCK_K, BLOCK_N)
            b_acc = multiply_add(b_a, b_b, b_acc, TF32)
        else:
            b_b = _load_tile(p_b, right, i_first + i, i_n, BLOCK_K, BLOCK_N)
            b_a = _load_row(p_a, left, i_m, i_first + i, BLOCK_K)
            b_acc += b_a.to(tl.float32) * b_b.to(tl.float32)
    if BLOCK_M == 1:
        b_acc = tl.sum(b_acc, 0, keep_dims=True)

    if batch is not None:
        b_acc *= batch.scale
    if p_bias is not None:
        o_bias, m_bias = walk(bias, i_n, line(BLOCK_N, True))
        b_acc = load_and_add_bias(b_acc, p_bias + o_bias, m_bias, fused)
    if p_residual is not None:
        b_residual = _load_tile(p_residual, residual, i_m, i_n, BLOCK_M, BLOCK_N)
        b_acc = add_residual(b_acc, b_residual, fused.alpha)
    o_result, m_result = _locate(result, i_m, i_n, BLOCK_M, BLOCK_N)
    b_result = activate(b_acc, fused.ACTIVATION, fused.slope).to(p_result.dtype.element_ty)
    tl.store(
        p_result + (o_result + i_split * split_stride), along_rows(b_result, result.FLAT), m_result
    )
