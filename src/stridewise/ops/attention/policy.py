"""The heuristic by which `auto` leaves attention to PyTorch, and PyTorch's call for a problem."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from math import inf, prod
from typing import cast

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import scaled_dot_product_attention

from stridewise.core.errors import require
from stridewise.core.family import Trial
from stridewise.core.tensors import unexpanded
from stridewise.core.view import cdiv
from stridewise.device.arch import Arch
from stridewise.ops.attention.arguments import row_vector_width
from stridewise.ops.attention.problem import GRAD, MASK, AttentionProblem
from stridewise.ops.attention.solver import MAX_DECODE_QUERIES
from stridewise.ops.common import vendor_faults
from stridewise.ops.common.costs import require_timings
from stridewise.ops.common.vendor_faults import Trait
from stridewise.runtime.handle import arch_of

_TOO_SMALL = "auto: the problem is too small to gain"
_VENDORS_OWN = "auto: the vendor's fused kernel is expected to be as fast"
_OTHER_MASK = "auto: our dropout would draw another mask than stock's from the same seed"

_MAX_VENDOR_HEAD_DIM = 256  # past it there is only the memory-efficient kernel, or none
_MIN_SCORES = 1 << 20
_ON_NVIDIA = not torch.version.hip  # where every card has some fused kernel
_MAX_LAUNCH_BOUND = 1 << 21  # elements of the keys
_MAX_SHORT_HEAD_DIM, _TILE = 128, 128
# With wider heads and no mask, cuDNN pulls ahead at this fraction of a card's short volume.
_NARROW_HEAD_DIM, _WIDE_HEAD_SHARE = 64, 1 / 6
_MIN_LENGTH = 512  # on an H100, a large head_dim gains from 1024 tokens on and loses at 64
# From this many scores on, `auto` takes every call from the math backend, to save memory.
_MAX_MATH_SCORES = {"cuda": 1 << 28, "hip": _MIN_SCORES}
_MAX_STAND_IN_SCORES = 1 << 24


def is_launch_bound(queries: int, key_elements: int) -> bool:
    """Whether the call decodes from a KV cache so short that it is mostly host time. Our launch
    takes less of that, and cuDNN would also build a graph for each new length."""
    return queries <= MAX_DECODE_QUERIES and key_elements <= _MAX_LAUNCH_BOUND


def is_short(q_shape: Sequence[int], keys: int, max_volume: float) -> bool:
    """Whether our device time is within about 10% of the vendor's, so that our cheaper launch
    decides. The volume counts the multiplications of Q K^T, in whole tiles."""
    *leading, queries, head_dim = q_shape
    volume = prod(leading) * cdiv(queries, _TILE) * cdiv(keys, _TILE) * _TILE**2 * head_dim
    return queries > MAX_DECODE_QUERIES and head_dim <= _MAX_SHORT_HEAD_DIM and volume <= max_volume


def refuse_early(
    q: Tensor, k: Tensor, v: Tensor, masked_groups: bool, max_short_volume: float = 0
) -> None:
    """Refuses most of the vendor's calls before ranking, which each new length would repeat."""
    shape, keys = q.shape, k.shape
    if len(shape) < 2 or len(keys) < 2 or v.dim() < 2:
        return
    if _ON_NVIDIA and len(shape) == 4 and is_launch_bound(shape[2], k.numel()):
        return
    if max_short_volume and q.itemsize == 2 and is_short(shape, keys[-2], max_short_volume):
        return
    head_dim = shape[-1]
    usual = len(shape) == 4 and q.itemsize == 2 and head_dim <= _MAX_VENDOR_HEAD_DIM
    if _ON_NVIDIA and usual and not masked_groups and not head_dim & 7:
        reason = _VENDORS_OWN
    elif q.numel() * keys[-2] < _MIN_SCORES * keys[-1]:
        reason = _TOO_SMALL
    else:
        return
    sizes = (shape[:-2], keys[-2] % 128, max(head_dim, v.shape[-1]))
    require(_may_meet_fault(_ON_NVIDIA, torch.is_grad_enabled(), *sizes), reason)


def _size_traits(leading: Sequence[int], keys: int, head_dim: int) -> dict[str, int]:
    batch, heads = prod(leading[:-1]), prod(leading[-1:])
    sizes = {"heads": heads, "batch_or_heads": max(batch, heads)}
    return {**sizes, "keys_mod_128": keys % 128, "head_dim": head_dim}


@functools.lru_cache(1024)
def _may_meet_fault(
    nvidia: bool, grad_mode: bool, leading: tuple[int, ...], keys: int, head_dim: int
) -> bool:
    sizes = _size_traits(leading, keys, head_dim)
    traits: dict[str, Trait] = {"platform": "cuda" if nvidia else "hip", **sizes}
    if not grad_mode:
        traits["backward"] = False
    return vendor_faults.any_applies("attention", **traits)


def vendor_is_faulty(problem: AttentionProblem, arch: Arch) -> bool:
    return vendor_faults.any_applies(
        "attention",
        platform=arch.platform,
        arch=arch.name,
        library=problem.library,
        backward=problem.grad is not None,
        causal=problem.causal,
        dropout=problem.dropout > 0,
        **_size_traits(problem.q.shape[:2], problem.keys, problem.head_dim),
    )


def stock_can_stand_in(problem: AttentionProblem, arch: Arch) -> bool:
    """The math backend's memory is quadratic in the length."""
    return problem.vendor_is_fused or problem.rows * problem.keys < _MAX_STAND_IN_SCORES


def require_gain(problem: AttentionProblem, arch: Arch, microseconds: float) -> None:
    if vendor_is_faulty(problem, arch):
        return
    scores = problem.rows * problem.keys
    if not problem.vendor_is_fused and scores >= _MAX_MATH_SCORES.get(arch.platform, inf):
        return
    require(not problem.dropout, _OTHER_MASK)
    if arch.platform == "interpreter":
        return
    half = problem.q.precision == "half"
    vectors = all(v.aligned and row_vector_width(v) == v.vector_width for v in problem.qkv)
    decoding = vectors and not problem.grad
    launch_bound = is_launch_bound(problem.queries, prod(problem.k.shape))
    if arch.platform == "cuda" and decoding and launch_bound:
        return
    # Training with a mask may save a copy of it, which only Python does.
    is_plain = half and vectors and problem.vendor_is_fused and not (problem.grad and problem.mask)
    shape = (*problem.q.shape[:-1], problem.head_dim)
    share = 1 if problem.mask or problem.head_dim <= _NARROW_HEAD_DIM else _WIDE_HEAD_SHARE
    if is_plain and is_short(shape, problem.keys, share * arch.profile.max_short_attention_volume):
        return
    require(scores >= _MIN_SCORES, _TOO_SMALL)
    require(half, _VENDORS_OWN)
    if problem.vendor_is_fused:
        require(problem.head_dim > _MAX_VENDOR_HEAD_DIM, _VENDORS_OWN)
        require_timings(arch.is_timed, arch)
        require(min(problem.queries, problem.keys) >= _MIN_LENGTH, _VENDORS_OWN)
    require(vectors, "auto: PyTorch is expected to be faster on rows that are not whole vectors")


def vendor_call(problem: AttentionProblem, trial: Trial) -> Callable[[], object] | None:
    if not problem.vendor_is_fused and problem.rows * problem.keys >= _MAX_MATH_SCORES["cuda"]:
        return None  # the math backend's scores may not fit in memory
    inputs, mask = cast(list[Tensor], trial.operands[:MASK]), trial.operands[MASK]
    if inputs[0].is_cuda and vendor_is_faulty(problem, arch_of(inputs[0].get_device())):
        return None
    leaves = [t.detach().requires_grad_(bool(problem.grad)) for t in inputs]
    if mask is not None:  # stock would copy an expanded mask whole
        mask = unexpanded(mask)
        if problem.dmask:
            leaves.append(mask := mask.detach().requires_grad_())
    q, k, v, *_ = leaves
    attend = functools.partial(scaled_dot_product_attention, enable_gqa=problem.group > 1)
    options = (problem.dropout, problem.causal)
    forward = functools.partial(attend, q, k, v, mask, *options, scale=problem.scale)
    if not problem.grad:
        return forward
    # A checkpoint around the program's call must not count what this one saves.
    with torch.enable_grad(), saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        out = forward()
    return lambda: torch.autograd.grad(out, leaves, trial.operands[GRAD], retain_graph=True)
