"""Our attention operators in PyTorch's own ops, for a call that the planner refuses at run time.

Either pass may run here while the other runs in our kernels. Queries are taken a block at a time,
since all the scores of a call that stock's fused kernels serve may not fit in memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor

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


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> list[Tensor]:
    """The output, and the two terms of the LSE as `ops/attention/scores_kernel.py` stores them."""
    scale, k, v = _scale(q, scale), k.float(), v.float()
    out, stats = q.new_zeros(*q.shape[:3], v.shape[3]), k.new_zeros(2, *q.shape[:3], 1)
    # Unless they add a mask, the kernels take the row max before they scale the scores.
    is_scaled = scale < 1e-6 or (mask is not None and mask.dtype != torch.bool)
    with torch.autocast(q.device.type, enabled=False):
        for at, weights, row_max, row_sum in _blocks(q, k, mask, causal, scale):
            out[:, :, at] = _grouped_matmul(weights, v)
            stats[0, :, :, at] = row_max if is_scaled else row_max / scale
            stats[1, :, :, at] = (-row_sum.log2()).masked_fill(row_sum == 0, -inf)
    return [out, stats.flatten(1)]


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    grad: Tensor,
    causal: bool,
    scale: float | None,
) -> list[Tensor]:
    """Recomputes the weights, and so needs nothing that the forward pass saved."""
    scale, k, v = _scale(q, scale), k.float(), v.float()
    dq, dk, dv = (t.new_zeros(t.shape) for t in (q, k, v))
    with torch.autocast(q.device.type, enabled=False):
        for at, weights, _, _ in _blocks(q, k, mask, causal, scale):
            rows, rows_grad = q[:, :, at].float(), grad[:, :, at].float()
            ds = _grouped_matmul(rows_grad, v.mT)
            ds.sub_((ds * weights).sum(3, keepdim=True)).mul_(weights).mul_(scale)
            dq[:, :, at] = _grouped_matmul(ds, k)
            for acc, a, b in ((dk, ds, rows), (dv, weights, rows_grad)):
                acc += _by_group(a, acc.shape[1]).mT @ _by_group(b, acc.shape[1])
    return [dq, dk.to(q.dtype), dv.to(q.dtype)]
