"""PyTorch's own attention: what it would run for a problem, and when `auto` leaves it to."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import scaled_dot_product_attention

from stridewise.ops.attention.problem import GRAD, AttentionProblem
from stridewise.runtime.arch import Arch
from stridewise.runtime.family import Trial
from stridewise.runtime.tensors import unexpanded

TOO_SMALL = "auto: the problem is too small to gain"
VENDORS_OWN = "auto: the vendor's fused kernel is expected to be as fast"

WIDEST_FOR_VENDORS = 256  # past it there is only the memory-efficient kernel, or none
LEAST_SCORES = 1 << 20
_LEAST_FP32_SCORES = 1 << 28  # in fp32 our gain is memory, not time


def leave_to_vendor(problem: AttentionProblem, arch: Arch, microseconds: float) -> str | None:
    if arch.platform == "interpreter":
        return None
    half, scores = problem.q.dtype != "fp32", problem.rows * problem.keys
    if scores < LEAST_SCORES:
        return TOO_SMALL
    if not problem.vendor_is_fused and scores >= _LEAST_FP32_SCORES:
        return None
    if not half or (problem.vendor_is_fused and problem.width <= WIDEST_FOR_VENDORS):
        return VENDORS_OWN
    if arch.generation != "hopper" and problem.vendor_is_fused:
        return f"auto: no timings for this on {arch.name}; `stridewise tune` takes them"
    if any(view.strides[3] != 1 or view.shape[3] % view.lanes for view in problem[:3]):
        return "auto: PyTorch is expected to be faster on rows that are not whole vectors"
    return None


def vendor_call(problem: AttentionProblem, trial: Trial) -> Callable[[], object] | None:
    if not problem.vendor_is_fused and problem.rows * problem.keys >= _LEAST_FP32_SCORES:
        return None  # it may not even fit
    operands: list[Any] = trial.operands
    leaves = [t.detach().requires_grad_(bool(problem.grad)) for t in operands[:3]]
    mask = operands[3]
    if mask is not None:  # stock would copy an expanded one whole
        mask = unexpanded(mask)
    if problem.dmask:
        leaves.append(mask := mask.detach().requires_grad_())
    forward = functools.partial(
        scaled_dot_product_attention,
        leaves[0],
        leaves[1],
        leaves[2],
        mask,
        problem.dropout,
        problem.causal,
        scale=problem.scale,
        enable_gqa=problem.group > 1,
    )
    if not problem.grad:
        return forward
    # A checkpoint around the program's call must not count what this one saves.
    with torch.enable_grad(), saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        out = forward()
    return lambda: torch.autograd.grad(out, leaves, operands[GRAD], retain_graph=True)
