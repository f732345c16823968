"""The structured arguments of the attention kernels.

No sequence length is compiled in, and no divisibility hint depends on one.
"""

from __future__ import annotations

from math import e, gcd, log2
from typing import NamedTuple

from stridewise.core.recipe import Const, Int
from stridewise.core.view import FLOATS, View, cdiv, next_power_of_2
from stridewise.ops.attention.problem import AttentionProblem
from stridewise.ops.common.walks import Divisor, Stride, divisor

_MAX_CONST_STRIDE = 1 << 16  # a proxy problem has to keep a stride that is compiled in
_MIN_SUBTILE = 16  # the smallest K of a tensor core instruction


class Layout(NamedTuple):
    """A [batch, heads, length, head_dim] tensor. A block takes a slice of D0 + D1 columns, as two
    power-of-two subtiles, so that a head_dim of 80 costs 80 and not 128."""

    batch: Int
    head: Int
    row: Stride
    column: Stride
    head_dim: int  # a run-time loop bound: with HEAD_DIM the compiler would unroll and spill
    HEAD_DIM: Const
    D0: Const
    D1: Const  # may be 0


class Scoring(NamedTuple):
    """A weight is exp2(exp2_scale * (score - row max)).

    A score is q . k, times `scale` if SCALED.
    """

    queries: int
    keys: int
    heads: int
    group: Divisor
    rows: Int  # in all heads and batches
    scale: float
    exp2_scale: float
    SCALED: bool  # a mask is added, or the scale would turn the largest score into the smallest
    CAUSAL: bool
    TF32: bool


class Masking(NamedTuple):
    batch: Int
    head: Int
    row: Int
    column: Stride
    whole: int  # 1 if every row starts on a vector of VEC
    VEC: Const
    ONE_ROW: bool  # all queries share it


class Dropout(NamedTuple):
    threshold: Int  # a score is kept if its hash is no less
    keep_scale: float  # 1 / (1 - p)


def subtile_sizes(head_dim: int, block_d: int = 0) -> tuple[int, int]:
    """D0 and D1, when head_dim is cut into equal slices of at most `block_d` columns."""
    columns = cdiv(head_dim, cdiv(head_dim, block_d or head_dim))
    d0 = max(_MIN_SUBTILE, next_power_of_2(columns + 1) // 2)
    d1 = max(_MIN_SUBTILE, next_power_of_2(columns - d0)) if columns > d0 else 0
    return (2 * d0, 0) if d1 == d0 else (d0, d1)


def row_vector_width(view: View) -> int:
    """The columns that one access can take, if the tensor itself is aligned."""
    *outer, column = view.strides
    return gcd(view.vector_width, view.shape[3], *outer) if column == 1 else 1


def layout(view: View, block_d: int = 0, dynamic_stride: bool = False) -> Layout:
    """The row stride is compiled in, which saves a pointer for each load, unless the caller asks
    for a `dynamic_stride` or the stride could depend on a length or on the batch size."""
    (batch, head, row, column), (*_, length, head_dim) = view.strides, view.shape
    row = row if length > 1 else head_dim
    is_const = column == 1 and not (dynamic_stride or 0 < batch < row or row > _MAX_CONST_STRIDE)
    vector_width = row_vector_width(view)
    return Layout(
        Int(batch, "i64", vector_width),
        Int(head, "i64", vector_width),
        Const(row) if is_const else Int(row, "i32", vector_width),
        Const(1) if column == 1 else Int(column),
        head_dim,
        *map(Const, (head_dim, *subtile_sizes(head_dim, block_d))),
    )


def _masking(mask: View, packed: bool) -> Masking:
    *outer, column = mask.strides
    whole = mask.aligned and column == 1 and gcd(*outer) % mask.vector_width == 0
    strides = [Int(stride, "i64") for stride in outer]
    step = Const(1) if column == 1 or mask.shape[3] == 1 else Int(column, "i64")
    one_row = outer[2] == 0 and not packed
    return Masking._make([*strides, step, int(whole), Const(mask.vector_width), one_row])


def scoring(problem: AttentionProblem) -> Scoring:
    scaled = problem.scale < 1e-6 or (problem.mask is not None and problem.mask.dtype in FLOATS)
    return Scoring(
        problem.queries,
        problem.keys,
        problem.q.shape[1],
        divisor(problem.group),
        Int(problem.rows, "i64"),
        problem.scale,
        log2(e) * (1 if scaled else problem.scale),
        scaled,
        problem.causal,
        problem.tf32,
    )


def threshold(dropout: float) -> int:
    return int(dropout * 2**32)


def inputs(problem: AttentionProblem, block_d: int, packed: bool = False) -> dict[str, object]:
    """The arguments that every kernel starts with. The forward pass slices only v's head_dim."""
    dropout = Dropout(Int(threshold(problem.dropout), "u32"), 1 / (1 - problem.dropout))
    key_block_d = block_d if problem.grad else 0
    return {
        "p_q": problem.q,
        "p_k": problem.k,
        "p_v": problem.v,
        "p_mask": problem.mask,
        "p_seed": problem.seed,
        "q": layout(problem.q, key_block_d, packed),
        "k": layout(problem.k, key_block_d),
        "v": layout(problem.v, block_d),
        "mask": problem.mask and _masking(problem.mask, packed),
        "dropout": problem.seed and dropout,
        "rules": scoring(problem),
    }
