"""Attention in plain PyTorch, a block of rows at a time: seeded inputs and reference results."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import inf
from typing import cast

import torch
from torch import Tensor

from stridewise.core.family import Answer, Trial
from stridewise.core.tensors import DTYPES, random_tensor
from stridewise.core.view import cdiv
from stridewise.ops.attention.arguments import scoring, threshold
from stridewise.ops.attention.problem import (
    DK,
    DMASK,
    DQ,
    DV,
    GRAD,
    MASK,
    OUT,
    STATS,
    AttentionProblem,
)

_BLOCK_SCORES = 1 << 25
_MIN_TYPICAL = 0.05  # with one key, gradients cancel to nothing
_SEED = 0x1234_5678_9ABC_DEF1
_BITS = 0xFFFF_FFFF


def _mix(bits: Tensor) -> Tensor:
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ bits >> shift) * factor & _BITS
    return bits ^ bits >> 16


def dropout_factors(seed: Tensor | int, dropout: float, rows: Tensor, keys: Tensor) -> Tensor:
    """What our dropout multiplies each weight by. `rows` count through all heads and batches."""
    bits = _mix(_mix((rows ^ seed) & _BITS) ^ _mix(keys + (seed >> 32) & _BITS))
    return (bits >= threshold(dropout)).float() / (1 - dropout)


def _keep_scales(problem: AttentionProblem, rows: Tensor, keys: Tensor) -> Tensor | float:
    return dropout_factors(_SEED, problem.dropout, rows, keys).double() if problem.seed else 1.0


def _blocks(problem: AttentionProblem) -> Iterator[tuple[slice, slice, slice]]:
    """Slices of the batches, heads and queries. A block's heads are whole GQA groups."""
    batch, heads, queries, _ = problem.q.shape
    rows = max(1, _BLOCK_SCORES // (problem.group * problem.keys))
    groups = max(1, rows // queries)
    steps = (max(1, groups * problem.group // heads), groups * problem.group, rows)
    counts = map(cdiv, (batch, heads, queries), steps)
    for at in product(*map(range, counts)):
        yield tuple(slice(i * n, i * n + n) for i, n in zip(at, steps, strict=True))  # type: ignore[misc]


def _solve(problem: AttentionProblem, given: list[Tensor | None]) -> dict[int, Tensor]:
    """Maps each result's slot to a [2, ...] tensor: the result, and the sum of its terms' squares,
    which bounds their rounding error. Gradients use the output rounded as the kernels read it."""
    (q, k, v), mask, grad = cast(list[Tensor], given[:MASK]), given[MASK], given[GRAD]
    slots = [OUT, STATS, *([DQ, DK, DV] * (grad is not None)), *([DMASK] * bool(problem.dmask))]
    results = {s: q.new_zeros(2, *view.shape) for s in slots if (view := problem.operands[s])}
    stats, rules = results[STATS][0].view(2, *q.shape[:3], 1), scoring(problem)
    numbers = torch.arange(problem.rows, device=q.device).view(*q.shape[:3], 1)
    keys = torch.arange(problem.keys, device=q.device)

    def add(slot: int, at: tuple[slice, ...], a: Tensor, b: Tensor) -> None:
        for target, power in zip(results[slot], (1, 2), strict=True):
            terms = (a**power @ b**power).unflatten(1, (target[at].shape[1], -1))
            target[at] += terms.sum(2)

    for at in _blocks(problem):
        shared = (at[0], slice(at[1].start // problem.group, at[1].stop // problem.group))
        own_k, own_v = (t[shared].repeat_interleave(problem.group, 1) for t in (k, v))
        scores = q[at] @ own_k.mT * problem.scale
        if mask is not None:
            is_boolean = mask.dtype == torch.bool
            scores = scores.masked_fill(~mask[at], -inf) if is_boolean else scores + mask[at]
        if problem.causal:
            scores = scores.masked_fill(keys > numbers[at] % problem.queries, -inf)
        row_max = scores.amax(-1, keepdim=True).nan_to_num(neginf=0)
        weights = (scores - row_max).exp()
        row_sum = weights.sum(-1, keepdim=True)
        stats[0][at] = row_max / (1 if rules.SCALED else problem.scale)
        stats[1][at] = (-row_sum.log2()).masked_fill(row_sum == 0, -inf)
        weights = (weights / row_sum).nan_to_num(0)
        keep_scales = _keep_scales(problem, numbers[at], keys)
        used = (weights * keep_scales).to(q.dtype)
        add(OUT, at, used, own_v)
        if grad is not None:
            out = results[OUT][0][at].to(DTYPES[problem.out.dtype])
            delta = (out * grad[at]).sum(-1, keepdim=True)
            ds = used * (grad[at] @ own_v.mT) - weights * delta
            add(DQ, at, ds * problem.scale, own_k)
            add(DK, shared, ds.mT * problem.scale, q[at])
            add(DV, shared, used.mT, grad[at])
            if problem.dmask:
                sizes = zip(at, problem.dmask.shape, strict=False)
                target = results[DMASK][0][tuple(s if n > 1 else slice(None) for s, n in sizes)]
                target += ds.sum_to_size(target.shape)
    return results


def make_trial(problem: AttentionProblem, device: torch.device, on_host: bool = False) -> Trial:
    """Scores have a spread near 1, whatever the scale. A mask hides a third of the keys."""
    generator = torch.Generator(device).manual_seed(0)
    spread = (max(abs(problem.scale), 1e-4) * problem.q.shape[3] ** 0.5) ** -0.5
    scales = (spread, spread, *[1] * (DMASK - 1))
    pairs = zip(problem.operands, scales, strict=True)
    operands = [view and random_tensor(view, generator, s) for view, s in pairs]
    mask, seed = (view and operands[view.slot] for view in (problem.mask, problem.seed))
    if mask is not None:
        memory = mask.as_strided([mask.untyped_storage().nbytes() // mask.itemsize], [1], 0)
        hidden = torch.rand(memory.shape, generator=generator, device=device) < 1 / 3
        memory.copy_(memory.masked_fill(hidden, -inf) if mask.is_floating_point() else ~hidden)
    if seed is not None:
        seed.fill_(_SEED)

    dtype = torch.float64 if on_host or problem.q.precision == "fp32" else torch.float32
    given = [t if t is None else t.to("cpu" if on_host else device) for t in operands[:DQ]]
    given = [t.to(dtype) if t is not None and t.is_floating_point() else t for t in given]
    with torch.autocast(device.type, enabled=False):
        results = _solve(problem, given)
    # The weights and their gradients are rounded to the operands' type before each GEMM.
    limits = torch.finfo(torch.float16 if problem.tf32 else DTYPES[problem.q.dtype])
    if problem.grad:
        for slot in (OUT, STATS):
            cast(Tensor, operands[slot]).copy_(results.pop(slot)[0])
    answers = [
        Answer(slot, exact, _MIN_TYPICAL, squares.sqrt() * (2 * limits.eps))
        for slot, (exact, squares) in results.items()
    ]
    return Trial(operands, answers, problem.tf32)
