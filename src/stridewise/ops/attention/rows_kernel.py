"""Tiles of an attention operand's rows, and the GEMMs on them.

`rows` is a pair of [R, 1] tiles: pointers to the rows' starts, and which rows exist. `subtiles` are
one slice of head_dim, as an [R, D0] tile and perhaps an [R, D1] tile beside it.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.arithmetic_kernel import multiply_add
from stridewise.ops.common.indexing_kernel import line

if TYPE_CHECKING:
    from stridewise.ops.attention.arguments import Layout
    from stridewise.ops.common.indexing_kernel import Tensors


@triton.jit
def find_rows(
    p_tensor, layout: "Layout", head: "Tensors", i_first: tl.tensor, o_row: tl.tensor, count: int
) -> "Tensors":
    """Rows `i_first + o_row` of `head`, a (batch, head) pair. The head may differ for each row."""
    p_first = p_tensor + (head[0] * layout.batch + tl.cast(i_first, tl.int64) * layout.row)
    return p_first + head[1] * layout.head + o_row * layout.row, o_row < count - i_first


@triton.jit
def load(rows: "Tensors", layout: "Layout", i_column: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    o_column = i_column + line(SIZE, True)
    return tl.load(rows[0] + o_column * layout.column, rows[1] & (o_column < layout.HEAD_DIM), 0.0)


@triton.jit
def store(rows: "Tensors", layout: "Layout", i_column: tl.tensor, b_tile: tl.tensor) -> None:
    o_column = i_column + line(b_tile.shape[1], True)
    b_tile = b_tile.to(rows[0].dtype.element_ty)
    tl.store(rows[0] + o_column * layout.column, b_tile, rows[1] & (o_column < layout.HEAD_DIM))


@triton.jit
def load_subtiles(rows: "Tensors", layout: "Layout", i_slice: tl.tensor) -> "Tensors":
    i_column = i_slice * (layout.D0 + layout.D1)
    subtiles = (load(rows, layout, i_column, layout.D0),)
    if layout.D1 > 0:
        subtiles = subtiles + (load(rows, layout, i_column + layout.D0, layout.D1),)
    return subtiles


@triton.jit
def store_subtiles(
    rows: "Tensors", layout: "Layout", i_slice: tl.tensor, subtiles: "Tensors"
) -> None:
    for i in tl.static_range(len(subtiles)):
        store(rows, layout, i_slice * (layout.D0 + layout.D1) + i * layout.D0, subtiles[i])


@triton.jit
def zero_subtiles(ROWS: tl.constexpr, layout: "Layout") -> "Tensors":
    subtiles = (tl.zeros((ROWS, layout.D0), tl.float32),)
    if layout.D1 > 0:
        subtiles = subtiles + (tl.zeros((ROWS, layout.D1), tl.float32),)
    return subtiles


@triton.jit
def scale_subtiles(subtiles: "Tensors", b_factor: tl.tensor) -> "Tensors":
    results = ()
    for i in tl.static_range(len(subtiles)):
        results = results + (subtiles[i] * b_factor,)
    return results


@triton.jit
def accumulate_dot(
    acc: "Tensors", b_weights: tl.tensor, subtiles: "Tensors", TF32: tl.constexpr
) -> "Tensors":
    """acc + b_weights @ subtiles."""
    b_a, results = b_weights.to(subtiles[0].dtype), ()
    for i in tl.static_range(len(subtiles)):
        results = results + (multiply_add(b_a, subtiles[i], acc[i], TF32),)
    return results


@triton.jit
def dot_rows(
    a: "Tensors",
    a_layout: "Layout",
    a_subtiles: "Tensors",
    b: "Tensors",
    b_layout: "Layout",
    i_slice: tl.tensor,
    BLOCK_K: tl.constexpr,
    TF32: tl.constexpr,
) -> "tuple[tl.tensor, Tensors]":
    """a @ b.T, and the subtiles of b's slice `i_slice`.

    If BLOCK_K is 0, `a_subtiles` holds all of a. Otherwise both are read BLOCK_K columns at a time,
    so that any head_dim fits in shared memory.
    """
    b_acc = tl.zeros((a[0].shape[0], b[0].shape[0]), tl.float32)
    if BLOCK_K > 0:
        for i in range(tl.maximum(tl.cdiv(a_layout.head_dim, BLOCK_K), 1)):
            i_column = i * BLOCK_K
            b_a = load(a, a_layout, i_column, BLOCK_K)
            b_b = load(b, b_layout, i_column, BLOCK_K)
            b_acc = multiply_add(b_a, tl.trans(b_b), b_acc, TF32)
        subtiles = load_subtiles(b, b_layout, i_slice)
    else:
        subtiles = load_subtiles(b, b_layout, 0)
        for i in tl.static_range(len(subtiles)):
            b_acc = multiply_add(a_subtiles[i], tl.trans(subtiles[i]), b_acc, TF32)
    return b_acc, subtiles
