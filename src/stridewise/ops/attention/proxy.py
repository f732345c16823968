"""Proxy problems: small ones that run on the same kernels as a large one, for the spot check.

Lengths, heads and batches are run-time arguments, so they grow as well as shrink: a kernel that a
call with one key compiled will serve longer ones.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import cast

from stridewise.core.family import Candidate
from stridewise.core.recipe import Const
from stridewise.core.view import View, cdiv, dense_strides, make_view
from stridewise.device.arch import Arch
from stridewise.ops.attention.arguments import layout
from stridewise.ops.attention.problem import DMASK, MASK, SEED, STATS, AttentionProblem
from stridewise.ops.attention.solver import DECODE, MIN_DMASK_SPLITS, Config


def _rows_of(view: View, leading: Sequence[int]) -> View:
    """A small operand. A compiled-in row stride is kept; a run-time one stays a run-time one."""
    (batch, heads, length), head_dim, column = leading, view.shape[3], min(view.strides[3], 2)
    row, head = layout(view).row, head_dim * max(column, 1)
    if type(row) is not Const:
        head = cdiv(head, view.vector_width) * view.vector_width
        strides = (heads * head, head, max(batch, 2) * heads * head)
    elif batch * heads * head <= row.number and batch > 1:  # batches interleave within a row
        strides = (row.number + heads * head, head, row.number)
    elif heads * head <= row.number or not row.number:
        strides = (max(length * row.number, heads * head), head, row.number)
    else:
        head += length * row.number
        strides = (heads * head, head, row.number)
    return View(view.slot, view.dtype, (*leading, head_dim), (*strides, column), view.aligned)


def _mask_of(mask: View, shape: Sequence[int], decoding: bool) -> View:
    """A small mask with aligned rows, so that both the vector and the scalar loads run."""
    column = 1 if mask.shape[3] == 1 else min(mask.strides[3], 2)
    batch, head, row, _ = dense_strides((*shape[:3], cdiv(shape[3], 8) * 16), False)
    strides = (batch, head, row if mask.strides[2] or decoding else 0, column)
    return make_view(mask.slot, mask.dtype, shape, strides, mask.aligned)


def branches(candidate: Candidate) -> list[Candidate]:
    if candidate.solver != DECODE:
        return [candidate]
    config = cast(Config, candidate.config)
    return [candidate._replace(config=config._replace(num_splits=n)) for n in (1, 2)]


def proxies(
    problem: AttentionProblem, arch: Arch, candidate: Candidate
) -> Iterator[tuple[AttentionProblem, Candidate]]:
    """Two batches of two key heads, with enough tiles to wrap the pipeline, and a ragged tile."""
    batch, key_heads = 2, 2
    if arch.platform == "interpreter":  # the interpreter is slow
        splits_dmask = cast(Config, candidate.config).num_splits > 1 and candidate.solver != DECODE
        batch, key_heads = 1, 2 if splits_dmask else 1
    elif problem.causal and problem.k.shape[1] % arch.num_xcds == 0:
        key_heads = max(key_heads, arch.num_xcds)  # each XCD then takes whole heads
    yield _proxy(problem, candidate, batch, key_heads)


def _proxy(
    problem: AttentionProblem, candidate: Candidate, batch: int, key_heads: int
) -> tuple[AttentionProblem, Candidate]:
    config = cast(Config, candidate.config)
    tiles, num_splits, decoding = config.tiles, config.num_splits, candidate.solver == DECODE
    heads = key_heads * (3 if decoding else 2)
    keys = max(tile.block_n * (2 if tile.block_k else tile.num_stages) for tile in tiles) + 37
    queries = max(tile.block_m * (tile.num_stages if problem.grad else 1) for tile in tiles) + 21
    if decoding:
        queries, keys = 7, keys + 2 * tiles[0].block_n
        steps = cdiv(keys, tiles[0].block_n)
        num_splits = cdiv(steps, cdiv(steps, 3)) if num_splits > 1 else 1
    elif num_splits > 1:
        keys, num_splits = keys + (problem.keys - keys) % 8, MIN_DMASK_SPLITS
    scores = (batch, heads, queries, keys)

    def small(view: View) -> View:
        if view.slot == SEED:
            return view
        if view.slot == STATS:
            return make_view(STATS, view.dtype, (2, prod(scores[:3])), (prod(scores[:3]), 1))
        if view.slot == MASK:
            return _mask_of(view, scores, decoding)
        if view.slot == DMASK:  # summed over the batch; over the heads too if it is one row
            kept = (False, prod(view.shape[:3]) > 1, view.shape[2] > 1, view.shape[3] > 1)
            shape = [size if keep else 1 for size, keep in zip(scores, kept, strict=True)]
            return make_view(DMASK, view.dtype, shape, dense_strides(shape, False))
        by_key = view in (problem.k, problem.v, problem.dk, problem.dv)
        return _rows_of(view, (batch, key_heads, keys) if by_key else scores[:3])

    proxy = AttentionProblem._make([small(f) if type(f) is View else f for f in problem])
    return proxy, candidate._replace(config=Config(tiles, num_splits))
