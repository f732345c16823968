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
    """With the rows of all the query heads that share one of `heads` in one matrix."""
    return torch.unflatten(rows, 1, (heads, -1)).flatten(2, 3)


def _times(rows: Tensor, shared: Tensor) -> Tensor:
    return (_by_group(rows, shared.shape[1]) @ shared).view(*rows.shape[:3], shared.shape[3])


def _scale(q: Tensor, scale: float | None) -> float:
    return float(q.shape[3] ** -0.5 if scale is None else scale)


def _blocks(
    q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Each block's queries and weights, and its rows' largest score and sum of exponentials."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if not batch * heads * keys:
        return
    step = max(1, _BLOCK_SCORES // (batch * heads * keys))
    for first in range(0, queries, step):
        at = slice(first, first + step)
        scores = _times(q[:, :, at].float(), k.mT).mul_(scale)
        if mask is not None:
            part = mask.expand(batch, heads, queries, keys)[:, :, at]
            scores += torch.where(part, 0.0, -inf) if part.dtype == torch.bool else part
        if causal:
            later = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(first + 1)
            scores.masked_fill_(later, -inf)
        largest = scores.amax(3, keepdim=True)
        largest.masked_fill_(largest == -inf, 0)  # a row that sees no key gets weights of 0
        total = scores.sub_(largest).exp_().sum(3, keepdim=True)
        yield at, scores.div_(total.masked_fill(total == 0, 1)), largest, total


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> list[Tensor]:
    """The output, and the statistics as `ops/attention/scores_kernel.py` stores them."""
    scale, k, v = _scale(q, scale), k.float(), v.float()
    out, stats = q.new_zeros(*q.shape[:3], v.shape[3]), k.new_zeros(2, *q.shape[:3], 1)
    # Unless they add a mask, the kernels find the largest score before they scale it.
    is_scaled = scale < 1e-6 or (mask is not None and mask.dtype != torch.bool)
    with torch.autocast(q.device.type, enabled=False):
        for at, weights, largest, total in _blocks(q, k, mask, causal, scale):
            out[:, :, at] = _times(weights, v)
            stats[0, :, :, at] = largest if is_scaled else largest / scale
            stats[1, :, :, at] = (-total.log2()).masked_fill(total == 0, -inf)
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
    """The weights are found afresh, so it needs nothing that the forward pass saved."""
    scale, k, v = _scale(q, scale), k.float(), v.float()
    dq, dk, dv = (t.new_zeros(t.shape) for t in (q, k, v))
    with torch.autocast(q.device.type, enabled=False):
        for at, weights, _, _ in _blocks(q, k, mask, causal, scale):
            rows, rows_grad = q[:, :, at].float(), grad[:, :, at].float()
            slopes = _times(rows_grad, v.mT)
            slopes.sub_((slopes * weights).sum(3, keepdim=True)).mul_(weights).mul_(scale)
            dq[:, :, at] = _times(slopes, k)
            for total, left, right in ((dk, slopes, rows), (dv, weights, rows_grad)):
                total += _by_group(left, total.shape[1]).mT @ _by_group(right, total.shape[1])
    return [dq, dk.to(q.dtype), dv.to(q.dtype)]
