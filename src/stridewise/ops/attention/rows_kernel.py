"""Tiles of an attention operand's rows, and their products.

`rows` is a pair of [R, 1] tiles: pointers to the rows' starts, and which rows exist. `pieces` are
one or two [R, *] tiles, side by side.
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
    p_tensor, at: "Layout", head: "Tensors", i_first: tl.tensor, o_row: tl.tensor, count: int
) -> "Tensors":
    """Rows `i_first + o_row` of `head`, a (batch, head) pair. Its head may differ by the row."""
    p_first = p_tensor + (head[0] * at.batch + tl.cast(i_first, tl.int64) * at.row)
    return p_first + head[1] * at.head + o_row * at.row, o_row < count - i_first


@triton.jit
def load(rows: "Tensors", at: "Layout", i_column: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    o_column = i_column + line(SIZE, True)
    return tl.load(rows[0] + o_column * at.column, rows[1] & (o_column < at.WIDTH), 0.0)


@triton.jit
def store(rows: "Tensors", at: "Layout", i_column: tl.tensor, b_tile: tl.tensor) -> None:
    o_column = i_column + line(b_tile.shape[1], True)
    b_tile = b_tile.to(rows[0].dtype.element_ty)
    tl.store(rows[0] + o_column * at.column, b_tile, rows[1] & (o_column < at.WIDTH))


@triton.jit
def load_pieces(rows: "Tensors", at: "Layout", i_share: tl.tensor) -> "Tensors":
    i_column = i_share * (at.FIRST + at.SECOND)
    pieces = (load(rows, at, i_column, at.FIRST),)
    if at.SECOND > 0:
        pieces = pieces + (load(rows, at, i_column + at.FIRST, at.SECOND),)
    return pieces


@triton.jit
def store_pieces(rows: "Tensors", at: "Layout", i_share: tl.tensor, pieces: "Tensors") -> None:
    for i in tl.static_range(len(pieces)):
        store(rows, at, i_share * (at.FIRST + at.SECOND) + i * at.FIRST, pieces[i])


@triton.jit
def zero_pieces(ROWS: tl.constexpr, at: "Layout") -> "Tensors":
    pieces = (tl.zeros((ROWS, at.FIRST), tl.float32),)
    if at.SECOND > 0:
        pieces = pieces + (tl.zeros((ROWS, at.SECOND), tl.float32),)
    return pieces


@triton.jit
def times(pieces: "Tensors", b_factor: tl.tensor) -> "Tensors":
    found = ()
    for i in tl.static_range(len(pieces)):
        found = found + (pieces[i] * b_factor,)
    return found


@triton.jit
def add_product(
    sums: "Tensors", b_weights: tl.tensor, pieces: "Tensors", TF32: tl.constexpr
) -> "Tensors":
    """sums + b_weights @ pieces."""
    b_left, found = b_weights.to(pieces[0].dtype), ()
    for i in tl.static_range(len(pieces)):
        found = found + (multiply_add(b_left, pieces[i], sums[i], TF32),)
    return found


@triton.jit
def pair_rows(
    own: "Tensors",
    own_at: "Layout",
    held: "Tensors",
    other: "Tensors",
    other_at: "Layout",
    i_share: tl.tensor,
    CHUNK: tl.constexpr,
    TF32: tl.constexpr,
) -> "tuple[tl.tensor, Tensors]":
    """own @ other.T, and a share of other's pieces.

    With no CHUNK, `held` has own's pieces. With one, both are read CHUNK columns at a time, so
    that no width is too much for shared memory.
    """
    b_sum = tl.zeros((own[0].shape[0], other[0].shape[0]), tl.float32)
    if CHUNK > 0:
        for i in range(tl.maximum(tl.cdiv(own_at.width, CHUNK), 1)):
            i_column = i * CHUNK
            b_own, b_other = (
                load(own, own_at, i_column, CHUNK),
                load(other, other_at, i_column, CHUNK),
            )
            b_sum = multiply_add(b_own, tl.trans(b_other), b_sum, TF32)
        pieces = load_pieces(other, other_at, i_share)
    else:
        pieces = load_pieces(other, other_at, 0)
        for i in tl.static_range(len(pieces)):
            b_sum = multiply_add(held[i], tl.trans(pieces[i]), b_sum, TF32)
    return b_sum, pieces
