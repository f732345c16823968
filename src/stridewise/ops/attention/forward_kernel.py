"""out[query] = sum over keys of softmax(scores[query])[key] * v[key].

A block holds BM queries and walks over the keys, BN at a time, keeping each row's largest score
and its sum so far. For decoding, a block's rows are the queries of all the heads that share their
keys, blocks share out the keys, and `join` weighs their results. If one part has all the keys, its
blocks write the output themselves.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.attention.rows_kernel import (
    add_product,
    find_rows,
    load_pieces,
    pair_rows,
    store_pieces,
    times,
    zero_pieces,
)
from stridewise.ops.attention.scores_kernel import (
    finite,
    is_edge,
    is_kept,
    load_stats,
    number_rows,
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
    p_parts,  # it and the next two are None unless it is decoding
    p_part_stats,
    part: "Layout",
    order: "tuple[Divisor, ...]",  # shares of v's columns, parts, tiles and heads; then batches
    split_keys: int,
    BM: tl.constexpr,
    BN: tl.constexpr,
    CHUNK: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    i_share, i_split, i_tile, i_head, i_batch = digits(block_index(NUM_XCDS), order)
    if p_parts is not None:
        o_local, o_member = divide(i_tile * BM + line(BM, False), rules.group)
        head, key_head = (i_batch, i_head * rules.group.value + o_member), (i_batch, i_head)
        i_first, i_start = 0, i_split * split_keys
        i_end = tl.minimum(i_start + split_keys, rules.keys)
        p_parts += i_split * rules.rows * part.WIDTH
        p_part_stats += i_split * rules.rows * 2
    else:
        head, key_head = (i_batch, i_head), (i_batch, divide(i_head, rules.group)[0])
        o_local, i_first = line(BM, False), (order[2].value - 1 - i_tile) * BM  # the longest first
        i_start, i_end = 0, tl.minimum(i_first + BM, rules.keys) if rules.CAUSAL else rules.keys
    o_query = i_first + o_local
    o_row = number_rows(rules, head, o_query)
    q_rows = find_rows(p_q, q, head, i_first, o_local, rules.queries)
    held = load_pieces(q_rows, q, 0) if CHUNK == 0 else q_rows

    sums, b_total = zero_pieces(BM, v), tl.zeros((BM, 1), tl.float32)
    b_largest = tl.full((BM, 1), float("-inf"), tl.float32)
    for i in range(tl.maximum(tl.cdiv(i_end - i_start, BN), 1)):
        i_key = i_start + i * BN
        k_rows = find_rows(p_k, k, key_head, i_key, line(BN, False), rules.keys)
        b_scores = pair_rows(q_rows, q, held, k_rows, k, 0, CHUNK, rules.TF32)[0]
        o_key, edge = i_key + line(BN, True), is_edge(rules, i_first, i_key + BN)
        b_scores = to_scores(b_scores, p_mask, mask, rules, head, o_query, o_key, edge)

        # The difference comes before the rate: fused with it, a huge score's would not be 0.
        b_earlier = b_largest
        b_largest = tl.maximum(b_earlier, tl.max(b_scores, 1, keep_dims=True))
        b_weights = tl.exp2((b_scores - finite(b_largest)) * rules.rate)
        b_decay = tl.exp2((b_earlier - finite(b_largest)) * rules.rate)
        b_total = b_total * b_decay + tl.sum(b_weights, 1, keep_dims=True)
        if p_seed is not None:
            b_weights *= is_kept(p_seed, dropout, o_row, o_key).to(tl.float32)
        v_rows = find_rows(p_v, v, key_head, i_key, line(BN, False), rules.keys)
        values = load_pieces(v_rows, v, i_share)
        sums = add_product(times(sums, b_decay), b_weights, values, rules.TF32)

    b_factor = tl.where(b_total == 0, 0.0, 1 / b_total)
    if p_seed is not None:
        b_factor *= dropout.boost
    sums, m_stats = times(sums, b_factor), q_rows[1] & (i_share == 0)
    if p_parts is not None:  # known when compiling, unlike the next
        if order[1].value > 1:
            part_rows = find_rows(p_parts, part, head, i_first, o_local, rules.queries)
            store_pieces(part_rows, part, i_share, sums)
            store_stats(p_part_stats, rules, o_row, m_stats, b_largest, b_total)
            return
    store_pieces(find_rows(p_out, out, head, i_first, o_local, rules.queries), out, i_share, sums)
    store_stats(p_stats, rules, o_row, m_stats, b_largest, b_total)


@triton.jit
def stridewise_attention_combine_splits(
    p_parts,
    p_part_stats,
    p_out,
    p_stats,
    out: "Layout",
    rules: "Scoring",
    order: "tuple[Divisor, ...]",  # shares of the columns, queries and heads; then batches
    num_splits: int,
    MAX_SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    i_share, i_query, i_head, i_batch = digits(tl.program_id(0), order)
    i_row = number_rows(rules, (i_batch, i_head), i_query)
    o_part, o_column = tl.arange(0, MAX_SPLITS), i_share * COLUMNS + tl.arange(0, COLUMNS)
    m_part, m_column = o_part < num_splits, o_column < out.WIDTH
    b_largest, b_log = load_stats(p_part_stats, rules, o_part * 2 * rules.rows + i_row, m_part)
    b_largest = tl.where(b_log == float("-inf"), b_log, b_largest)
    largest = tl.max(b_largest)
    b_shares = tl.exp2((b_largest - finite(largest)) * rules.rate - b_log)
    b_shares = tl.where(b_log == float("-inf"), 0.0, b_shares)
    total = tl.sum(b_shares)

    o_parts = (o_part * rules.rows + i_row)[:, None] * out.WIDTH + o_column[None, :]
    b_parts = tl.load(p_parts + o_parts, m_part[:, None] & m_column[None, :], 0.0)
    b_out = tl.sum(b_parts * b_shares[:, None], 0) * tl.where(total == 0, 0.0, 1 / total)
    p_row = p_out + i_batch * out.batch + i_head * out.head + i_query.to(tl.int64) * out.row
    tl.store(p_row + o_column * out.column, b_out.to(p_out.dtype.element_ty), m_column)
    store_stats(p_stats, rules, i_row, i_share == 0, largest, total)
