"""Attention's gradients. With weights P and delta = out . grad for each row:

    dS = P * (grad @ v.T - delta)    dq = scale * dS @ k    dk = scale * dS.T @ q    dv = P.T @ grad

A mask's gradient is dS, summed wherever the mask is broadcast. Each kernel computes P again and
owns what it writes, so there are no atomics. `query_grad` runs first, and leaves notes for the
others: each row's statistics and delta, padded to whole tiles.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.attention.rows_kernel import (
    add_product,
    find_rows,
    load,
    load_pieces,
    pair_rows,
    store_pieces,
    times,
    zero_pieces,
)
from stridewise.ops.attention.scores_kernel import (
    differentiate,
    is_edge,
    load_stats,
    number_rows,
    to_scores,
)
from stridewise.ops.common.indexing_kernel import block_index, digits, divide, line

if TYPE_CHECKING:
    from stridewise.ops.attention.arguments import Dropout, Layout, Masking, Scoring
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.walks import Divisor


@triton.jit
def _find_notes(p_notes, padded: int, rules: "Scoring", head: "Tensors") -> tl.tensor:
    return p_notes + (head[0].to(tl.int64) * rules.heads + head[1]) * 3 * padded


@triton.jit
def _load_notes(p_first, padded: int, SIZE: tl.constexpr, AS_ROW: tl.constexpr) -> "Tensors":
    notes = ()
    for j in tl.static_range(3):
        b_note = tl.load(p_first + j * padded + tl.arange(0, SIZE))
        notes = notes + (tl.expand_dims(b_note, 0 if AS_ROW else 1),)
    return notes


@triton.jit
def stridewise_attention_backward_dq(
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
    p_grad,
    p_notes,
    padded: int,
    grad: "Layout",
    p_stats,
    p_out,
    p_dq,
    out: "Layout",
    dq: "Layout",
    order: "tuple[Divisor, ...]",  # shares of the columns, tiles and heads; then batches
    BM: tl.constexpr,
    BN: tl.constexpr,
    CHUNK: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    i_share, i_tile, i_head, i_batch = digits(block_index(NUM_XCDS), order)
    head, key_head = (i_batch, i_head), (i_batch, divide(i_head, rules.group)[0])
    o_local, i_first = line(BM, False), (order[1].value - 1 - i_tile) * BM  # the longest first
    o_query = i_first + o_local
    o_row = number_rows(rules, head, o_query)
    q_rows = find_rows(p_q, q, head, i_first, o_local, rules.queries)
    grad_rows = find_rows(p_grad, grad, head, i_first, o_local, rules.queries)
    held_q = load_pieces(q_rows, q, 0) if CHUNK == 0 else q_rows
    held_grad = load_pieces(grad_rows, grad, 0) if CHUNK == 0 else grad_rows
    stats = load_stats(p_stats, rules, o_row, q_rows[1])

    out_rows = find_rows(p_out, out, head, i_first, o_local, rules.queries)
    STEP: tl.constexpr = 64 if out.FIRST > 64 else out.FIRST
    b_products = tl.zeros((BM, STEP), tl.float32)
    for i_column in range(0, out.WIDTH, STEP):
        b_out = load(out_rows, out, i_column, STEP).to(tl.float32)
        b_products += b_out * load(grad_rows, grad, i_column, STEP).to(tl.float32)
    notes = (stats[0], stats[1], tl.sum(b_products, 1, keep_dims=True))
    p_first = _find_notes(p_notes, padded, rules, head) + i_first
    for j in tl.static_range(3):
        tl.store(p_first + j * padded + o_local, notes[j], i_share == 0)

    sums = zero_pieces(BM, k)
    i_end = tl.minimum(i_first + BM, rules.keys) if rules.CAUSAL else rules.keys
    for i in range(tl.maximum(tl.cdiv(i_end, BN), 1)):
        k_rows = find_rows(p_k, k, key_head, i * BN, line(BN, False), rules.keys)
        v_rows = find_rows(p_v, v, key_head, i * BN, line(BN, False), rules.keys)
        b_dp = pair_rows(grad_rows, grad, held_grad, v_rows, v, 0, CHUNK, rules.TF32)[0]
        b_scores, keys = pair_rows(q_rows, q, held_q, k_rows, k, i_share, CHUNK, rules.TF32)
        o_key, edge = i * BN + line(BN, True), is_edge(rules, i_first, (i + 1) * BN)
        b_scores = to_scores(b_scores, p_mask, mask, rules, head, o_query, o_key, edge)
        b_ds = differentiate(b_scores, b_dp, notes, p_seed, dropout, rules, o_row, o_key)[1]
        sums = add_product(sums, b_ds, keys, rules.TF32)
    dq_rows = find_rows(p_dq, dq, head, i_first, o_local, rules.queries)
    store_pieces(dq_rows, dq, i_share, times(sums, rules.scale))


@triton.jit
def stridewise_attention_backward_dk_dv(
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
    p_grad,
    p_notes,
    padded: int,
    grad: "Layout",
    p_dk,
    p_dv,
    dk: "Layout",
    dv: "Layout",
    order: "tuple[Divisor, ...]",  # shares of the columns, tiles and key heads; then batches
    BM: tl.constexpr,
    BN: tl.constexpr,
    CHUNK: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    """Its tiles are [BN keys, BM queries]. It walks over the queries of each head in the group."""
    i_share, i_tile, i_key_head, i_batch = digits(block_index(NUM_XCDS), order)
    key_head, i_first, o_local = (i_batch, i_key_head), i_tile * BN, line(BN, False)
    o_key = i_first + o_local
    k_rows = find_rows(p_k, k, key_head, i_first, o_local, rules.keys)
    v_rows = find_rows(p_v, v, key_head, i_first, o_local, rules.keys)
    held_k = load_pieces(k_rows, k, 0) if CHUNK == 0 else k_rows
    held_v = load_pieces(v_rows, v, 0) if CHUNK == 0 else v_rows

    key_sums, value_sums = zero_pieces(BN, q), zero_pieces(BN, grad)
    tiles = tl.cdiv(rules.queries, BM)
    i_start = tl.minimum(i_first // BM, tiles - 1) if rules.CAUSAL else tiles * 0
    i_next, i_head = i_start, i_key_head * rules.group.value
    for _ in range(tl.maximum((tiles - i_start) * rules.group.value, 1)):
        head, i_query = (i_batch, i_head), i_next * BM
        o_query = i_query + line(BM, True)
        o_row = number_rows(rules, head, o_query)
        notes = _load_notes(_find_notes(p_notes, padded, rules, head) + i_query, padded, BM, True)
        q_rows = find_rows(p_q, q, head, i_query, line(BM, False), rules.queries)
        grad_rows = find_rows(p_grad, grad, head, i_query, line(BM, False), rules.queries)
        b_scores, queries = pair_rows(k_rows, k, held_k, q_rows, q, i_share, CHUNK, rules.TF32)
        b_dp, grads = pair_rows(v_rows, v, held_v, grad_rows, grad, i_share, CHUNK, rules.TF32)
        edge = is_edge(rules, i_query, i_first + BN)
        b_scores = to_scores(b_scores, p_mask, mask, rules, head, o_query, o_key, edge)
        b_weights, b_ds = differentiate(b_scores, b_dp, notes, p_seed, dropout, rules, o_row, o_key)
        value_sums = add_product(value_sums, b_weights, grads, rules.TF32)
        key_sums = add_product(key_sums, b_ds, queries, rules.TF32)
        wraps = i_next == tiles - 1
        i_next, i_head = tl.where(wraps, i_start, i_next + 1), i_head + wraps.to(tl.int32)

    dk_rows = find_rows(p_dk, dk, key_head, i_first, o_local, rules.keys)
    store_pieces(dk_rows, dk, i_share, times(key_sums, rules.scale))
    dv_rows = find_rows(p_dv, dv, key_head, i_first, o_local, rules.keys)
    store_pieces(dv_rows, dv, i_share, value_sums)


@triton.jit
def stridewise_attention_backward_dmask(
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
    p_grad,
    p_notes,
    padded: int,
    grad: "Layout",
    p_dmask,  # contiguous [parts, batch, heads, queries, keys]
    order: "tuple[Divisor, ...]",  # its tiles of keys and queries, heads and batches; then parts
    repeats: "tuple[Divisor, ...]",  # likewise, of what is summed
    count: int,  # of those
    part_count: int,
    BM: tl.constexpr,
    BN: tl.constexpr,
    CHUNK: tl.constexpr,
    ONE_QUERY: tl.constexpr,
    ONE_KEY: tl.constexpr,
) -> None:
    i_keys, i_queries, i_head, i_batch, i_split = digits(tl.program_id(0), order)
    b_sum = tl.zeros((BM, BN), tl.float32)
    i_first = i_split * part_count
    for i in range(tl.minimum(part_count, count - i_first)):
        j_keys, j_queries, j_head, j_batch = digits(i_first + i, repeats)
        head = (i_batch + j_batch, i_head + j_head)
        key_head = (head[0], divide(head[1], rules.group)[0])
        i_query, i_key = (i_queries + j_queries) * BM, (i_keys + j_keys) * BN
        o_query, o_key = i_query + line(BM, False), i_key + line(BN, True)
        q_rows = find_rows(p_q, q, head, i_query, line(BM, False), rules.queries)
        grad_rows = find_rows(p_grad, grad, head, i_query, line(BM, False), rules.queries)
        k_rows = find_rows(p_k, k, key_head, i_key, line(BN, False), rules.keys)
        v_rows = find_rows(p_v, v, key_head, i_key, line(BN, False), rules.keys)
        o_row = number_rows(rules, head, o_query)
        notes = _load_notes(_find_notes(p_notes, padded, rules, head) + i_query, padded, BM, False)
        b_dp = pair_rows(grad_rows, grad, grad_rows, v_rows, v, 0, CHUNK, rules.TF32)[0]
        b_scores = pair_rows(q_rows, q, q_rows, k_rows, k, 0, CHUNK, rules.TF32)[0]
        edge = is_edge(rules, i_query, i_key + BN)
        b_scores = to_scores(b_scores, p_mask, mask, rules, head, o_query, o_key, edge)
        b_sum += differentiate(b_scores, b_dp, notes, p_seed, dropout, rules, o_row, o_key)[1]

    b_rows = tl.sum(b_sum, 0, keep_dims=True) if ONE_QUERY else b_sum
    b_result = tl.sum(b_rows, 1, keep_dims=True) if ONE_KEY else b_rows
    rows, columns = 1 if ONE_QUERY else rules.queries, 1 if ONE_KEY else rules.keys
    o_rows = i_queries * BM + line(b_result.shape[0], False)
    o_columns = i_keys * BN + line(b_result.shape[1], True)
    i_matrix = (i_split.to(tl.int64) * order[3].value + i_batch) * order[2].value + i_head
    p_tile = p_dmask + (i_matrix * rows + o_rows) * columns + o_columns
    tl.store(p_tile, b_result.to(p_dmask.dtype.element_ty), (o_rows < rows) & (o_columns < columns))
