"""PyTorch's own attention: what it would run for a problem, and when `auto` leaves it to."""

from __future__ import annotations

import functools
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import scaled_dot_product_attention

from stridewise.ops.attention.arguments import row_lanes
from stridewise.ops.attention.problem import GRAD, AttentionProblem
from stridewise.ops.attention.solver import MOST_DECODED
from stridewise.runtime.arch import Arch
from stridewise.runtime.family import Trial
from stridewise.runtime.handle import arch_of
from stridewise.runtime.tensors import unexpanded

_TOO_SMALL = "auto: the problem is too small to gain"
_VENDORS_OWN = "auto: the vendor's fused kernel is expected to be as fast"

_WIDEST_FOR_VENDORS = 256  # past it there is only the memory-efficient kernel, or none
_LEAST_SCORES = 1 << 20
_ON_NVIDIA = not torch.version.hip  # where every card has some fused kernel
_MOST_BRIEF = 1 << 21  # elements of the keys
_LEAST_LENGTH = 512  # on an H100, wide heads gain from 1024 tokens on and lose at 64
_LEAST_FP32_SCORES = 1 << 28  # in fp32 our gain is memory, not time


def is_brief(queries: int, key_elements: int) -> bool:
    """Decoding from a cache so short that the call is mostly host time, of which ours takes less.
    cuDNN would also build a graph for each new length."""
    return queries <= MOST_DECODED and key_elements <= _MOST_BRIEF


def quick_refusal(q: Tensor, k: Tensor, v: Tensor, masked_groups: bool) -> str | None:
    """Spares most of the vendor's calls their planning, which each new length would need."""
    shape = q.shape
    if not _ON_NVIDIA:
        if max(shape[-1:] + v.shape[-1:], default=0) > _WIDEST_FOR_VENDORS:
            return None  # see `_is_known_wrong`
    elif len(shape) == 4 and is_brief(shape[2], k.numel()):
        return None
    elif len(shape) == 4 and q.itemsize == 2 and not masked_groups:
        width = shape[3]
        if width <= _WIDEST_FOR_VENDORS and not width & 7:
            return _VENDORS_OWN
    keys = k.shape
    small = len(keys) > 1 and q.numel() * keys[-2] < _LEAST_SCORES * keys[-1]
    return _TOO_SMALL if small else None


def _is_known_wrong(problem: AttentionProblem, arch: Arch) -> bool:
    """AOTriton has corrupted such heads silently: github.com/ROCm/TheRock/issues/6561."""
    wide = problem.width > _WIDEST_FOR_VENDORS
    return wide and problem.vendor_is_fused and arch.name.startswith("gfx11")


def leave_to_vendor(problem: AttentionProblem, arch: Arch, microseconds: float) -> str | None:
    if arch.platform == "interpreter" or _is_known_wrong(problem, arch):
        return None
    half, scores = problem.q.dtype != "fp32", problem.rows * problem.keys
    vectors = all(view.aligned and row_lanes(view) == view.lanes for view in problem[:3])
    decoding = vectors and not (problem.grad or problem.dropout)
    if arch.platform == "cuda" and decoding and is_brief(problem.queries, prod(problem.k.shape)):
        return None
    if scores < _LEAST_SCORES:
        return _TOO_SMALL
    if not problem.vendor_is_fused and (scores >= _LEAST_FP32_SCORES or arch.platform == "hip"):
        return None
    if not half or (problem.vendor_is_fused and problem.width <= _WIDEST_FOR_VENDORS):
        return _VENDORS_OWN
    if problem.vendor_is_fused and arch.generation != "hopper":
        return f"auto: no timings for this on {arch.name}; `stridewise tune` takes them"
    if problem.vendor_is_fused and min(problem.queries, problem.keys) < _LEAST_LENGTH:
        return _VENDORS_OWN
    if not vectors:
        return "auto: PyTorch is expected to be faster on rows that are not whole vectors"
    return None


def vendor_call(problem: AttentionProblem, trial: Trial) -> Callable[[], object] | None:
    if not problem.vendor_is_fused and problem.rows * problem.keys >= _LEAST_FP32_SCORES:
        return None  # it may not even fit
    operands: list[Any] = trial.operands
    if operands[0].is_cuda and _is_known_wrong(problem, arch_of(operands[0].get_device())):
        return None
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
