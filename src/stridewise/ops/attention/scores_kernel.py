"""From a tile of q . k to its scores, weights and their gradients.

A tile is [queries, keys] or [keys, queries]: `o_query` and `o_key` are a column and a row of
positions, either way round. `o_row` numbers a query among those of all heads and batches.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from stridewise.ops.attention.arguments import Dropout, Masking, Scoring
    from stridewise.ops.common.indexing_kernel import Tensors


@triton.jit
def global_row(rules: "Scoring", head: "Tensors", o_query: tl.tensor) -> tl.tensor:
    return (head[0].to(tl.int64) * rules.heads + head[1]) * rules.queries + o_query


@triton.jit
def is_edge(rules: "Scoring", i_query: tl.tensor, i_end: tl.tensor) -> tl.tensor:
    """Whether keys up to `i_end` pass the last one, or the last that query `i_query` sees."""
    return i_end > (tl.minimum(rules.keys, i_query + 1) if rules.CAUSAL else rules.keys)


@triton.jit
def _load_mask(
    p_mask,
    mask: "Masking",
    rules: "Scoring",
    head: "Tensors",
    o_query: tl.tensor,
    o_key: tl.tensor,
    edge: tl.tensor,
) -> tl.tensor:
    """A mask row's alignment depends on the length, so it is tested at run time, not hinted."""
    o_start, m_key = head[0] * mask.batch + head[1] * mask.head, o_key < rules.keys
    if mask.ONE_ROW:
        b_mask = tl.load(p_mask + o_start + o_key * mask.column, m_key, 0)
    else:
        o_rows, m_query = o_start + o_query * mask.row, o_query < rules.queries
        if (mask.whole != 0) & (edge == 0):
            b_mask = tl.load(p_mask + o_rows // mask.VEC * mask.VEC + o_key, m_query, 0)
        else:
            b_mask = tl.load(p_mask + o_rows + o_key * mask.column, m_query & m_key, 0)
    if p_mask.dtype.element_ty == tl.uint8:
        b_mask = tl.where(b_mask != 0, 0.0, float("-inf"))
    return b_mask.to(tl.float32)


@triton.jit
def to_scores(
    b_tile: tl.tensor,
    p_mask,
    mask: "Masking",
    rules: "Scoring",
    head: "Tensors",
    o_query: tl.tensor,
    o_key: tl.tensor,
    edge: tl.tensor,
) -> tl.tensor:
    if rules.SCALED:
        b_tile *= rules.scale
    if p_mask is not None:
        b_tile += _load_mask(p_mask, mask, rules, head, o_query, o_key, edge)
    if edge:
        o_last = tl.minimum(o_query, rules.keys - 1) if rules.CAUSAL else rules.keys - 1
        b_tile = tl.where(o_key <= o_last, b_tile, float("-inf"))
    return b_tile


@triton.jit
def _mix(b_bits: tl.tensor) -> tl.tensor:
    """MurmurHash3's last step: a bijection in which each bit changes half of the others."""
    b_bits = (b_bits ^ (b_bits >> 16)) * 0x85EBCA6B
    b_bits = (b_bits ^ (b_bits >> 13)) * 0xC2B2AE35
    return b_bits ^ (b_bits >> 16)


@triton.jit
def dropout_keep(p_seed, dropout: "Dropout", o_row: tl.tensor, o_key: tl.tensor) -> tl.tensor:
    """The keep mask hashes the seed and the position, so all kernels and tiles agree on it."""
    seed = tl.load(p_seed)
    b_row = _mix(o_row.to(tl.uint32) ^ seed.to(tl.uint32))
    b_key = _mix(o_key.to(tl.uint32) + (seed >> 32).to(tl.uint32))
    return _mix(b_row ^ b_key) >= dropout.threshold


@triton.jit
def load_stats(p_stats, rules: "Scoring", o_row: tl.tensor, m_row: tl.tensor) -> "Tensors":
    """The LSE in two terms: the row max, and -log2 of the row sum. Added into one fp32 number, a
    row max of -1e9 would swallow the second."""
    b_row_max = tl.load(p_stats + o_row, m_row, 0.0)
    return b_row_max, tl.load(p_stats + rules.rows + o_row, m_row, float("-inf"))


@triton.jit
def store_stats(
    p_stats,
    rules: "Scoring",
    o_row: tl.tensor,
    m_row: tl.tensor,
    b_row_max: tl.tensor,
    b_row_sum: tl.tensor,
) -> None:
    """A row that sees no key gets weights of exp2(-inf)."""
    tl.store(p_stats + o_row, safe_max(b_row_max), m_row)
    b_log = tl.where(b_row_sum == 0, float("-inf"), -tl.log2(b_row_sum))
    tl.store(p_stats + rules.rows + o_row, b_log, m_row)


@triton.jit
def safe_max(b_row_max: tl.tensor) -> tl.tensor:
    """The row max, or 0 for a fully masked row, where -inf minus -inf would be NaN."""
    return tl.where(b_row_max == float("-inf"), 0.0, b_row_max)


@triton.jit
def softmax_backward(
    b_scores: tl.tensor,
    b_dp: tl.tensor,
    lse_delta: "Tensors",
    p_seed,
    dropout: "Dropout",
    rules: "Scoring",
    o_row: tl.tensor,
    o_key: tl.tensor,
) -> "Tensors":
    """The weights after dropout, and dS. `lse_delta` is (row max, -log2 of the row sum, delta)."""
    b_weights = tl.exp2((b_scores - lse_delta[0]) * rules.exp2_scale + lse_delta[1])
    b_dropped = b_weights
    if p_seed is not None:
        b_keep_scale = tl.where(
            dropout_keep(p_seed, dropout, o_row, o_key), dropout.keep_scale, 0.0
        )
        b_dropped, b_dp = b_weights * b_keep_scale, b_dp * b_keep_scale
    return b_dropped, b_weights * (b_dp - lse_delta[2])
