"""Attention in PyTorch's own ops, for a pass that is too late to leave to stock's kernels.

In a compiled graph either pass may run here while the other runs in our kernels. There the queries
are taken a block at a time, since all the scores of a call may not fit in memory.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor

from stridewise.core import torch_api, torch_switches
from stridewise.ops.attention.reference import dropout_factors
from stridewise.ops.attention.signature import AttentionArgs, AttentionGradArgs, Options
from stridewise.runtime import settings
from stridewise.runtime.launch.plan import Outputs

_BLOCK_SCORES = 1 << 25


def _by_group(rows: Tensor, heads: int) -> Tensor:
    """Stacks the rows of each GQA group's query heads into one matrix. `heads` counts key heads."""
    return torch.unflatten(rows, 1, (heads, -1)).flatten(2, 3)


def _grouped_matmul(rows: Tensor, shared: Tensor) -> Tensor:
    return (_by_group(rows, shared.shape[1]) @ shared).view(*rows.shape[:3], shared.shape[3])


def _scale(q: Tensor, scale: float | None) -> float:
    return float(q.shape[3] ** -0.5 if scale is None else scale)


def _blocks(
    q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Yields each block's slice of the queries, its weights, its row max and its row sum."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if not batch * heads * keys:
        return
    step = max(1, _BLOCK_SCORES // (batch * heads * keys))
    for first in range(0, queries, step):
        at = slice(first, first + step)
        scores = _grouped_matmul(q[:, :, at].float(), k.mT).mul_(scale)
        if mask is not None:
            mask_block = mask.expand(batch, heads, queries, keys)[:, :, at]
            scores += (
                torch.where(mask_block, 0.0, -inf) if mask_block.dtype == torch.bool else mask_block
            )
        if causal:
            later = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(first + 1)
            scores.masked_fill_(later, -inf)
        row_max = scores.amax(3, keepdim=True)
        row_max.masked_fill_(row_max == -inf, 0)  # a row that sees no key gets weights of 0
        row_sum = scores.sub_(row_max).exp_().sum(3, keepdim=True)
        yield at, scores.div_(row_sum.masked_fill(row_sum == 0, 1)), row_max, row_sum


def forward(args: AttentionArgs) -> Outputs:
    """For 4-D operands and no dropout. The two terms of the LSE are as the kernels store them."""
    q, k, v, mask, causal = args.q, args.k.float(), args.v.float(), args.mask, args.options.causal
    scale = _scale(q, args.options.scale)
    out, stats = q.new_zeros(*q.shape[:3], v.shape[3]), k.new_zeros(2, *q.shape[:3], 1)
    # Unless they add a mask, the kernels take the row max before they scale the scores.
    is_scaled = scale < 1e-6 or (mask is not None and mask.dtype != torch.bool)
    with torch.autocast(q.device.type, enabled=False):
        for at, weights, row_max, row_sum in _blocks(q, k, mask, causal, scale):
            out[:, :, at] = _grouped_matmul(weights, v)
            stats[0, :, :, at] = row_max if is_scaled else row_max / scale
            stats[1, :, :, at] = (-row_sum.log2()).masked_fill(row_sum == 0, -inf)
    return out, stats.flatten(1), None


def backward(args: AttentionGradArgs) -> Outputs:
    """Follows `forward`. It recomputes the weights, and so needs nothing that that saved."""
    q, k, v, mask, causal = args.q, args.k.float(), args.v.float(), args.mask, args.options.causal
    scale, grad = _scale(q, args.options.scale), args.grad
    dq, dk, dv = (t.new_zeros(t.shape) for t in (q, k, v))
    with torch.autocast(q.device.type, enabled=False):
        for at, weights, _, _ in _blocks(q, k, mask, causal, scale):
            rows, rows_grad = q[:, :, at].float(), grad[:, :, at].float()
            ds = _grouped_matmul(rows_grad, v.mT)
            ds.sub_((ds * weights).sum(3, keepdim=True)).mul_(weights).mul_(scale)
            dq[:, :, at] = _grouped_matmul(ds, k)
            for acc, a, b in ((dk, ds, rows), (dv, weights, rows_grad)):
                acc += _by_group(a, acc.shape[1]).mT @ _by_group(b, acc.shape[1])
    return dq, dk.to(q.dtype), dv.to(q.dtype), None


def by_autograd(args: AttentionGradArgs) -> Outputs:
    """Computes attention again in PyTorch's own ops, and differentiates those. Only the math
    backend can be differentiated twice, or take our dropout mask."""
    seed, options, operands = args.seed, args.options, (args.q, args.k, args.v, args.mask)
    compiling = torch.compiler.is_dynamo_compiling()
    needs_math = torch.is_grad_enabled() or seed is not None
    needs_math = needs_math or (not compiling and torch_switches.attention_is_restricted())

    def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        if needs_math:
            return by_math(q, k, v, mask, seed, options)
        with contextlib.nullcontext() if compiling else settings.passing_on():
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, 0.0, options.causal, scale=options.scale, enable_gqa=options.grouped
            )

    gradients = iter(torch_api.gradients_of(forward, operands, args.wanted, args.grad))
    return [next(gradients) if is_wanted else None for is_wanted in args.wanted]


def by_math(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None, options: Options
) -> Tensor:
    """PyTorch's math backend in fp32, with the dropout mask that our kernels draw from the seed."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=torch.float32).masked_fill_(~mask, -torch.inf)
    q, k, v = q.float(), k.float(), v.float()
    out, weights = torch_api.math_attention(
        q, k, v, mask, 0.0, options.causal, scale=options.scale, enable_gqa=options.grouped
    )
    if seed is not None:
        rows = torch.arange(weights.shape[:-1].numel(), device=q.device)
        keys = torch.arange(weights.shape[-1], device=q.device)
        factors = dropout_factors(seed, options.dropout, rows[:, None], keys)
        v = v.repeat_interleave(q.shape[-3] // v.shape[-3], -3) if options.grouped else v
        out = (weights * factors.view(weights.shape)) @ v
    return out.to(q.dtype)
