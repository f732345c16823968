"""Attention's gradients. With weights P and delta = out . grad for each row:

    dS = P * (grad @ v.T - delta)    dq = scale * dS @ k    dk = scale * dS.T @ q    dv = P.T @ grad

A mask's gradient is dS, summed wherever the mask is broadcast. Each kernel computes P again and
owns what it writes, so there are no atomics. The dq kernel runs first, and saves `lse_delta` for
the others: each row's LSE (row max and -log2 of the row sum) and delta, padded to whole tiles.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.attention.rows_kernel import (
    accumulate_dot,
    dot_rows,
    find_rows,
    load,
    load_subtiles,
    scale_subtiles,
    store_subtiles,
    zero_subtiles,
)
from stridewise.ops.attention.scores_kernel import (
    global_row,
    is_edge,
    load_stats,
    softmax_backward,
    to_scores,
)
from stridewise.ops.common.indexing_kernel import block_index, digits, divide, line

if TYPE_CHECKING:
    from stridewise.ops.attention.arguments import Dropout, Layout, Masking, Scoring
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.walks import Divisor


@triton.jit
def _find_lse_delta(p_lse_delta, padded: int, rules: "Scoring", head: "Tensors") -> tl.tensor:
    return p_lse_delta + (head[0].to(tl.int64) * rules.heads + head[1]) * 3 * padded


@triton.jit
def _load_lse_delta(p_first, padded: int, SIZE: tl.constexpr, AS_ROW: tl.constexpr) -> "Tensors":
    lse_delta = ()
    for j in tl.static_range(3):
        b_term = tl.load(p_first + j * padded + tl.arange(0, SIZE))
        lse_delta = lse_delta + (tl.expand_dims(b_term, 0 if AS_ROW else 1),)
    return lse_delta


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
    p_lse_delta,
    padded: int,
    grad: "Layout",
    p_stats,
    p_out,
    p_dq,
    out: "Layout",
    dq: "Layout",
    order: "tuple[Divisor, ...]",  # slices of head_dim, tiles and heads; then batches
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    i_slice, i_tile, i_head, i_batch = digits(block_index(NUM_XCDS), order)
    head, key_head = (i_batch, i_head), (i_batch, divide(i_head, rules.group)[0])
    # The last tile starts first, since under a causal mask it has the most keys.
    o_local, i_first = line(BLOCK_M, False), (order[1].value - 1 - i_tile) * BLOCK_M
    o_query = i_first + o_local
    o_row = global_row(rules, head, o_query)
    q_rows = find_rows(p_q, q, head, i_first, o_local, rules.queries)
    grad_rows = find_rows(p_grad, grad, head, i_first, o_local, rules.queries)
    q_subtiles = load_subtiles(q_rows, q, 0) if BLOCK_K == 0 else q_rows
    grad_subtiles = load_subtiles(grad_rows, grad, 0) if BLOCK_K == 0 else grad_rows
    stats = load_stats(p_stats, rules, o_row, q_rows[1])

    out_rows = find_rows(p_out, out, head, i_first, o_local, rules.queries)
    STEP: tl.constexpr = 64 if out.D0 > 64 else out.D0
    b_products = tl.zeros((BLOCK_M, STEP), tl.float32)
    for i_column in range(0, out.HEAD_DIM, STEP):
        b_out = load(out_rows, out, i_column, STEP).to(tl.float32)
        b_products += b_out * load(grad_rows, grad, i_column, STEP).to(tl.float32)
    lse_delta = (stats[0], stats[1], tl.sum(b_products, 1, keep_dims=True))
    p_first = _find_lse_delta(p_lse_delta, padded, rules, head) + i_first
    for j in tl.static_range(3):
        tl.store(p_first + j * padded + o_local, lse_delta[j], i_slice == 0)

    dq_acc = zero_subtiles(BLOCK_M, k)
    i_end = tl.minimum(i_first + BLOCK_M, rules.keys) if rules.CAUSAL else rules.keys
    for i in range(tl.maximum(tl.cdiv(i_end, BLOCK_N), 1)):
        k_rows = find_rows(p_k, k, key_head, i * BLOCK_N, line(BLOCK_N, False), rules.keys)
        v_rows = find_rows(p_v, v, key_head, i * BLOCK_N, line(BLOCK_N, False), rules.keys)
        b_dp = dot_rows(grad_rows, grad, grad_subtiles, v_rows, v, 0, BLOCK_K, rules.TF32)[0]
        b_scores, keys = dot_rows(q_rows, q, q_subtiles, k_rows, k, i_slice, BLOCK_K, rules.TF32)
        o_key, edge = i * BLOCK_N + line(BLOCK_N, True), is_edge(rules, i_first, (i + 1) * BLOCK_N)
        b_scores = to_scores(b_scores, p_mask, mask, rules, head, o_query, o_key, edge)
        b_ds = softmax_backward(b_scores, b_dp, lse_delta, p_seed, dropout, rules, o_row, o_key)[1]
        dq_acc = accumulate_dot(dq_acc, b_ds, keys, rules.TF32)
    dq_rows = find_rows(p_dq, dq, head, i_first, o_local, rules.queries)
    store_subtiles(dq_rows, dq, i_slice, scale_subtiles(dq_acc, rules.scale))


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
    p_lse_delta,
    padded: int,
    grad: "Layout",
    p_dk,
    p_dv,
    dk: "Layout",
    dv: "Layout",
    order: "tuple[Divisor, ...]",  # slices of head_dim, tiles and key heads; then batches
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_XCDS: tl.constexpr,
) -> None:
    """Tiles are [BLOCK_N keys, BLOCK_M queries]. A block loops over its GQA group's queries."""
    i_slice, i_tile, i_key_head, i_batch = digits(block_index(NUM_XCDS), order)
    key_head, i_first, o_local = (i_batch, i_key_head), i_tile * BLOCK_N, line(BLOCK_N, False)
    o_key = i_first + o_local
    k_rows = find_rows(p_k, k, key_head, i_first, o_local, rules.keys)
    v_rows = find_rows(p_v, v, key_head, i_first, o_local, rules.keys)
    k_subtiles = load_subtiles(k_rows, k, 0) if BLOCK_K == 0 else k_rows
    v_subtiles = load_subtiles(v_rows, v, 0) if BLOCK_K == 0 else v_rows

    dk_acc, dv_acc = zero_subtiles(BLOCK_N, q), zero_subtiles(BLOCK_N, grad)
    tiles = tl.cdiv(rules.queries, BLOCK_M)
    i_start = tl.minimum(i_first // BLOCK_M, tiles - 1) if rules.CAUSAL else tiles * 0
    i_next, i_head = i_start, i_key_head * rules.group.value
    for _ in range(tl.maximum((tiles - i_start) * rules.group.value, 1)):
        head, i_query = (i_batch, i_head), i_next * BLOCK_M
        o_query = i_query + line(BLOCK_M, True)
        o_row = global_row(rules, head, o_query)
        p_first = _find_lse_delta(p_lse_delta, padded, rules, head) + i_query
        lse_delta = _load_lse_delta(p_first, padded, BLOCK_M, True)
        q_rows = find_rows(p_q, q, head, i_query, line(BLOCK_M, False), rules.queries)
        grad_rows = find_rows(p_grad, grad, head, i_query, line(BLOCK_M, False), rules.queries)
        b_scores, queries = dot_rows(k_rows, k, k_subtiles, q_rows, q, i_slice, BLOCK_K, rules.TF32)
        b_dp, grads = dot_rows(v_rows, v, v_subtiles, grad_rows, grad, i_slice, BLOCK_K, rules.TF32)
        edge = is_edge(rules, i_query, i_first + BLOCK_N)
        b_scores = to_scores(b_scores, p_mask, mask, rules, head, o_query, o_key, edge)
        b_weights, b_ds = softmax_backward(
            b_scores, b_dp, lse_delta, p_seed, dropout, rules, o_row, o_key
        )
        dv_acc = accumulate_dot(dv_acc, b_weights, grads, rules.TF32)
        dk_acc = accumulate_dot(dk_acc, b_ds, queries, rules.TF32)
        wraps = i_next == tiles - 1
        i_next, i_head = tl.where(wraps, i_start, i_next + 1), i_head + wraps.to(tl.int32)

    dk_rows = find_rows(p_dk, dk, key_head, i_first, o_local, rules.keys)
    store_subtiles(dk_rows, dk, i_slice, scale_subtiles(dk_acc, rules.scale))
    dv_rows = find_rows(p_dv, dv, key_head, i_first, o_local, rules.keys)
    store_subtiles(dv_rows, dv, i_slice, dv_acc)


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
    p_lse_delta,
    padded: int,
    grad: "Layout",
    p_dmask,  # contiguous [splits, batch, heads, queries, keys]
    order: "tuple[Divisor, ...]",  # dmask's key and query tiles, heads and batches; then splits
    repeats: "tuple[Divisor, ...]",  # the same four counts, for the broadcast dimensions
    count: int,  # the product of those four: the tiles summed into each tile of dmask
    split_steps: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ONE_QUERY: tl.constexpr,
    ONE_KEY: tl.constexpr,
) -> None:
    i_keys, i_queries, i_head, i_batch, i_split = digits(tl.program_id(0), order)
    b_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    i_first = i_split * split_steps
    for i in range(tl.minimum(split_steps, count - i_first)):
        j_keys, j_queries, j_head, j_batch = digits(i_first + i, repeats)
        head = (i_batch + j_batch, i_head + j_head)
        key_head = (head[0], divide(head[1], rules.group)[0])
        i_query, i_key = (i_queries + j_queries) * BLOCK_M, (i_keys + j_keys) * BLOCK_N
        o_query, o_key = i_query + line(BLOCK_M, False), i_key + line(BLOCK_N, True)
        q_rows = find_rows(p_q, q, head, i_query, line(BLOCK_M, False), rules.queries)
        grad_rows = find_rows(p_grad, grad, head, i_query, line(BLOCK_M, False), rules.queries)
        k_rows = find_rows(p_k, k, key_head, i_key, line(BLOCK_N, False), rules.keys)
        v_rows = find_rows(p_v, v, key_head, i_key, line(BLOCK_N, False), rules.keys)
        o_row = global_row(rules, head, o_query)
        p_first = _find_lse_delta(p_lse_delta, padded, rules, head) + i_query
        lse_delta = _load_lse_delta(p_first, padded, BLOCK_M, False)
        b_dp = dot_rows(grad_rows, grad, grad_rows, v_rows, v, 0, BLOCK_K, rules.TF32)[0]
        b_scores = dot_rows(q_rows, q, q_rows, k_rows, k, 0, BLOCK_K, rules.TF32)[0]
        edge = is_edge(rules, i_query, i_key + BLOCK_N)
        b_scores = to_scores(b_scores, p_mask, mask, rules, head, o_query, o_key, edge)
        b_ds = softmax_backward(b_scores, b_dp, lse_delta, p_seed, dropout, rules, o_row, o_key)[1]
        b_acc += b_ds

    b_rows = tl.sum(b_acc, 0, keep_dims=True) if ONE_QUERY else b_acc
    b_result = tl.sum(b_rows, 1, keep_dims=True) if ONE_KEY else b_rows
    rows, columns = 1 if ONE_QUERY else rules.queries, 1 if ONE_KEY else rules.keys
    o_rows = i_queries * BLOCK_M + line(b_result.shape[0], False)
    o_columns = i_keys * BLOCK_N + line(b_result.shape[1], True)
    i_matrix = (i_split.to(tl.int64) * order[3].value + i_batch) * order[2].value + i_head
    p_tile = p_dmask + (i_matrix * rows + o_rows) * columns + o_columns
    tl.store(p_tile, b_result.to(p_dmask.dtype.element_ty), (o_rows < rows) & (o_columns < columns))
