"""The structured arguments of the attention kernels.

No length is compiled in, and no promise is made that a length could break.
"""

from __future__ import annotations

from math import e, gcd, log2
from typing import Any, NamedTuple

from stridewise.core.recipe import Const, Int
from stridewise.core.view import View, cdiv, next_power_of_2
from stridewise.ops.attention.problem import AttentionProblem
from stridewise.ops.common.walks import Divisor, Stride, divisor

_WIDEST_FIXED = 1 << 16  # a miniature has to keep such a stride
_MIN_PIECE = 16  # the matrix units' shortest sum


class Layout(NamedTuple):
    """A [batch, heads, length, width] tensor. A block takes FIRST + SECOND of a row's columns, in
    two tiles, so that a width of 80 costs 80 and not 128."""

    batch: Int
    head: Int
    row: Stride
    column: Stride
    width: int  # for a loop that the compiler would otherwise unroll, and spill in
    WIDTH: Const
    FIRST: Const
    SECOND: Const  # may be 0


class Scoring(NamedTuple):
    """A weight is exp2(rate * (score - largest)). A score is q . k, times `scale` if SCALED."""

    queries: int
    keys: int
    heads: int
    group: Divisor
    rows: Int  # in all heads and batches
    scale: float
    rate: float
    SCALED: bool  # a mask is added, or the scale would turn the largest score into the least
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
    boost: float


def pieces(width: int, span: int = 0) -> tuple[int, int]:
    """FIRST and SECOND for blocks that share out a row, each taking at most `span` columns."""
    share = cdiv(width, cdiv(width, span or width))
    first = max(_MIN_PIECE, next_power_of_2(share + 1) // 2)
    second = max(_MIN_PIECE, next_power_of_2(share - first)) if share > first else 0
    return (2 * first, 0) if second == first else (first, second)


def row_vector_width(view: View) -> int:
    """The columns that one access can take, if the tensor itself is aligned."""
    *outer, column = view.strides
    return gcd(view.vector_width, view.shape[3], *outer) if column == 1 else 1


def layout(view: View, span: int = 0, free: bool = False) -> Layout:
    """A row's stride is compiled in, which saves a pointer for each load, unless it is to stay
    `free`, or could depend on a length or on the batch size."""
    (batch, head, row, column), (*_, length, width) = view.strides, view.shape
    row = row if length > 1 else width
    fixed = column == 1 and not (free or 0 < batch < row or row > _WIDEST_FIXED)
    vector_width = row_vector_width(view)
    return Layout(
        Int(batch, "i64", vector_width),
        Int(head, "i64", vector_width),
        Const(row) if fixed else Int(row, "i32", vector_width),
        Const(1) if column == 1 else Int(column),
        width,
        *map(Const, (width, *pieces(width, span))),
    )


def _masking(mask: View, packed: bool) -> Masking:
    *outer, column = mask.strides
    whole = mask.aligned and column == 1 and gcd(*outer) % mask.vector_width == 0
    return Masking._make(
        [
            *[Int(stride, "i64") for stride in outer],
            Const(1) if column == 1 or mask.shape[3] == 1 else Int(column, "i64"),
            int(whole),
            Const(mask.vector_width),
            outer[2] == 0 and not packed,
        ]
    )


def scoring(problem: AttentionProblem) -> Scoring:
    scaled = problem.scale < 1e-6 or (problem.mask is not None and problem.mask.dtype != "u8")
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


def inputs(problem: AttentionProblem, span: int, packed: bool = False) -> dict[str, Any]:
    """The arguments that every kernel starts with. A forward pass shares out only v's columns."""
    dropout = Dropout(Int(threshold(problem.dropout), "u32"), 1 / (1 - problem.dropout))
    key_span = span if problem.grad else 0
    return {
        "p_q": problem.q,
        "p_k": problem.k,
        "p_v": problem.v,
        "p_mask": problem.mask,
        "p_seed": problem.seed,
        "q": layout(problem.q, key_span, packed),
        "k": layout(problem.k, key_span),
        "v": layout(problem.v, span),
        "mask": problem.mask and _masking(problem.mask, packed),
        "dropout": problem.seed and dropout,
        "rules": scoring(problem),
    }
