"""out[query] = sum over keys of softmax(scores[query])[key] * v[key].

This is flash attention. A block holds BLOCK_M queries and loops over the keys, BLOCK_N at a time,
with an online softmax: it keeps a running row max and row sum. Decoding is split-KV: a block's rows
are the queries of all the heads in a GQA group, the keys are split among blocks, and a second
kernel combines the partial results. With one split, the blocks write the output themselves.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.attention.rows_kernel import (
    accumulate_dot,
    dot_rows,
    find_rows,
    load_subtiles,
    scale_subtiles,
    store_subtiles,
    zero_subtiles,
)
from stridewise.ops.attention.scores_kernel import (
    dropout_keep,
    global_row,
    is_edge,
    load_stats,
    safe_max,
    store_stats,
    to_scores,
)
from stridewise.ops.common.indexing_kernel import block_index, digits, divide, line

if TYPE_CHECKING:
    from stridewise.ops.attention.arguments import Dropout, Layout, Masking, Scoring
    from stridewise.ops.common.walks import Divisor


@triton.jit
def stridewise_attention_forward(
    p_q,
    p_k,
    p_v,
    p_mask,
    p_seed,
    q: "Layout",
    k: "Layout",
    v: "Layout",
    mask: "Masking",
    dropout: "Dropout",
    rules: "Scoring",
    p_out,
    p_stats,
    out: "Layout",
    p_partials,  # this and the next two are None except in decoding
    p_partial_stats,
    partial: "Layout",
    order: "tuple[Divisor, ...]",  # slices of v's head_dim, splits, tiles and heads; then batches
    split_keys: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    i_slice, i_split, i_tile, i_head, i_batch = digits(block_index(NUM_XCDS), order)
    if p_partials is not None:
        o_local, o_member = divide(i_tile * BLOCK_M + line(BLOCK_M, False), rules.group)
        head, key_head = (i_batch, i_head * rules.group.value + o_member), (i_batch, i_head)
        i_first, i_start = 0, i_split * split_keys
        i_end = tl.minimum(i_start + split_keys, rules.keys)
        p_partials += i_split * rules.rows * partial.HEAD_DIM
        p_partial_stats += i_split * rules.rows * 2
    else:
        head, key_head = (i_batch, i_head), (i_batch, divide(i_head, rules.group)[0])
        # The last tile starts first, since under a causal mask it has the most keys.
        o_local, i_first = line(BLOCK_M, False), (order[2].value - 1 - i_tile) * BLOCK_M
        i_start = 0
        i_end = tl.minimum(i_first + BLOCK_M, rules.keys) if rules.CAUSAL else rules.keys
    o_query = i_first + o_local
    o_row = global_row(rules, head, o_query)
    q_rows = find_rows(p_q, q, head, i_first, o_local, rules.queries)
    q_subtiles = load_subtiles(q_rows, q, 0) if BLOCK_K == 0 else q_rows

    acc, b_row_sum = zero_subtiles(BLOCK_M, v), tl.zeros((BLOCK_M, 1), tl.float32)
    b_row_max = tl.full((BLOCK_M, 1), float("-inf"), tl.float32)
    for i in range(tl.maximum(tl.cdiv(i_end - i_start, BLOCK_N), 1)):
        i_key = i_start + i * BLOCK_N
        k_rows = find_rows(p_k, k, key_head, i_key, line(BLOCK_N, False), rules.keys)
        b_scores = dot_rows(q_rows, q, q_subtiles, k_rows, k, 0, BLOCK_K, rules.TF32)[0]
        o_key, edge = i_key + line(BLOCK_N, True), is_edge(rules, i_first, i_key + BLOCK_N)
        b_scores = to_scores(b_scores, p_mask, mask, rules, head, o_query, o_key, edge)

        # Subtract before scaling: in a fused multiply-add, a huge score minus itself is not 0.
        b_old_max = b_row_max
        b_row_max = tl.maximum(b_old_max, tl.max(b_scores, 1, keep_dims=True))
        b_weights = tl.exp2((b_scores - safe_max(b_row_max)) * rules.exp2_scale)
        b_rescale = tl.exp2((b_old_max - safe_max(b_row_max)) * rules.exp2_scale)
        b_row_sum = b_row_sum * b_rescale + tl.sum(b_weights, 1, keep_dims=True)
        if p_seed is not None:
            b_weights *= dropout_keep(p_seed, dropout, o_row, o_key).to(tl.float32)
        v_rows = find_rows(p_v, v, key_head, i_key, line(BLOCK_N, False), rules.keys)
        values = load_subtiles(v_rows, v, i_slice)
        acc = accumulate_dot(scale_subtiles(acc, b_rescale), b_weights, values, rules.TF32)

    b_factor = tl.where(b_row_sum == 0, 0.0, 1 / b_row_sum)
    if p_seed is not None:
        b_factor *= dropout.keep_scale
    acc, m_stats = scale_subtiles(acc, b_factor), q_rows[1] & (i_slice == 0)
    if p_partials is not None:  # This test is static, so it cannot join the next one.
        if order[1].value > 1:
            partial_rows = find_rows(p_partials, partial, head, i_first, o_local, rules.queries)
            store_subtiles(partial_rows, partial, i_slice, acc)
            store_stats(p_partial_stats, rules, o_row, m_stats, b_row_max, b_row_sum)
            return
    store_subtiles(find_rows(p_out, out, head, i_first, o_local, rules.queries), out, i_slice, acc)
    store_stats(p_stats, rules, o_row, m_stats, b_row_max, b_row_sum)


@triton.jit
def stridewise_attention_combine_splits(
    p_partials,
    p_partial_stats,
    p_out,
    p_stats,
    out: "Layout",
    rules: "Scoring",
    order: "tuple[Divisor, ...]",  # slices of head_dim, queries and heads; then batches
    num_splits: int,
    MAX_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    i_slice, i_query, i_head, i_batch = digits(tl.program_id(0), order)
    i_row = global_row(rules, (i_batch, i_head), i_query)
    o_split, o_column = tl.arange(0, MAX_SPLITS), i_slice * BLOCK_D + tl.arange(0, BLOCK_D)
    m_split, m_column = o_split < num_splits, o_column < out.HEAD_DIM
    b_row_max, b_log = load_stats(p_partial_stats, rules, o_split * 2 * rules.rows + i_row, m_split)
    b_row_max = tl.where(b_log == float("-inf"), b_log, b_row_max)
    row_max = tl.max(b_row_max)
    b_split_sums = tl.exp2((b_row_max - safe_max(row_max)) * rules.exp2_scale - b_log)
    b_split_sums = tl.where(b_log == float("-inf"), 0.0, b_split_sums)
    row_sum = tl.sum(b_split_sums)

    o_partials = (o_split * rules.rows + i_row)[:, None] * out.HEAD_DIM + o_column[None, :]
    b_partials = tl.load(p_partials + o_partials, m_split[:, None] & m_column[None, :], 0.0)
    b_out = tl.sum(b_partials * b_split_sums[:, None], 0) * tl.where(row_sum == 0, 0.0, 1 / row_sum)
    p_row = p_out + i_batch * out.batch + i_head * out.head + i_query.to(tl.int64) * out.row
    tl.store(p_row + o_column * out.column, b_out.to(p_out.dtype.element_ty), m_column)
    store_stats(p_stats, rules, i_row, i_slice == 0, row_max, row_sum)
