"""Turns a call's tensors into its problem. Invalid calls fall back, so stock raises the error."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, isfinite, prod
from typing import NamedTuple

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.errors import Unsupported
from stridewise.core.tensors import DTYPE_NAMES, expanded_view, require_float, view_of
from stridewise.core.view import View, dense_strides, make_view
from stridewise.ops.attention.family import family
from stridewise.ops.attention.problem import (
    DK,
    DMASK,
    DQ,
    DV,
    GRAD,
    MASK,
    MAX_HEAD_DIM,
    OUT,
    SEED,
    STATS,
    AttentionProblem,
    K,
    Q,
    V,
)
from stridewise.ops.common.walks import merge_dimensions
from stridewise.runtime.dispatch import planner
from stridewise.runtime.dispatch.calls import Call
from stridewise.runtime.handle import arch_of, handle_for
from stridewise.runtime.launch.plan import Result
from stridewise.runtime.libraries import tf32_is_on
from stridewise.runtime.settings import Choice


class Options(NamedTuple):
    dropout: float
    causal: bool
    scale: float | None
    grouped: bool
    tf32: bool


class Verdict(NamedTuple):
    library: str  # the backend that stock would have run
    choice: Choice  # both passes run with this


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> None:
    require_float(q)
    given = [t for t in (q, k, v, mask) if t is not None]
    _require(all(map(torch_api.is_ordinary, given)), "an operand is not a plain tensor")
    _require(
        q.dtype == k.dtype == v.dtype and all(t.device == q.device for t in given),
        "invalid arguments: the dtypes or devices differ",
    )
    _require(
        q.dim() == k.dim() == v.dim() >= 2 + options.grouped, "the ranks differ, or are too low"
    )
    _require(
        q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2],
        "invalid arguments: the sizes do not match",
    )
    _require(k.shape[:-2] == v.shape[:-2], "the keys' and the values' leading sizes differ")
    _require(all(t.numel() for t in given), "an operand is empty")
    _require(max(q.shape[-1], v.shape[-1]) <= MAX_HEAD_DIM, f"the head size is over {MAX_HEAD_DIM}")
    _require(0 <= options.dropout < 1, "the dropout probability is not in [0, 1)")
    scale = options.scale
    _require(scale is None or (isfinite(scale) and abs(scale) < 1e30), "the scale is out of range")
    if mask is not None:
        _require(not options.causal, "there is both a mask and is_causal")
        _require(
            mask.dim() >= 2 and mask.dtype in (torch.bool, torch.float32, q.dtype),
            "invalid arguments: the mask's rank or dtype",
        )


def _leading(q: Tensor, k: Tensor, grouped: bool) -> tuple[tuple[int, ...], ...]:
    """The broadcast sizes before the last two dimensions: those of q, and those of k and v."""
    if q.dim() == 2:
        return (), ()
    batch, heads, key_heads = tuple(map(max, q.shape[:-3], k.shape[:-3])), q.shape[-3], k.shape[-3]
    shared = heads % key_heads == 0 if grouped else key_heads in (1, heads)
    _require(shared, "the keys' heads do not divide the queries' as the call allows")
    return (*batch, heads), (*batch, key_heads)


def _as_4d(q: Tensor, k: Tensor, view: View) -> View:
    """An operand of the call on q and k, as [batch, heads, length, head_dim]."""
    shape, strides = (1, 1, *view.shape), (0, 0, *view.strides)
    (batch, *others) = merge_dimensions(shape[:-3], strides[:-3])
    _require(not others, "one stride cannot walk the batch dimensions")
    view = view._replace(shape=(batch[0], *shape[-3:]), strides=(batch[1], *strides[-3:]))
    # The first of three dimensions may be the batch, and not the heads.
    return view.swapped() if q.dim() == 3 and len(q) == len(k) else view


def _like(shape: Sequence[int], order: Sequence[int], dtype: torch.dtype, slot: int) -> Result:
    """A dense result with contiguous rows, whose other dimensions follow the strides `order`."""
    strides, stride = [1] * len(shape), shape[-1]
    for dim in sorted(range(len(shape) - 1), key=lambda d: (order[d] or inf, -d)):
        strides[dim], stride = stride, stride * shape[dim]
    return Result(tuple(shape), tuple(strides), dtype, slot)


def _view(result: Result) -> View:
    return make_view(result.slot, DTYPE_NAMES[result.dtype], result.shape, result.strides)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    *fields: object,
    like_queries: bool = False,
) -> Call:
    options = Options._make(fields)
    _check(q, k, v, mask, options)
    leading, key_leading = _leading(q, k, options.grouped)
    queries, keys, values = [
        _as_4d(q, k, expanded_view(t, slot, (*first, *t.shape[-2:])))
        for t, slot, first in ((q, Q, leading), (k, K, key_leading), (v, V, key_leading))
    ]
    rows, masking = (*leading, q.shape[-2]), None
    if mask is not None:
        masking = _as_4d(q, k, expanded_view(mask, MASK, (*rows, k.shape[-2])))

    # Unless `like_queries` is set, the output has the strides of stock's backend.
    shape, backend = (*rows, v.shape[-1]), torch_api.attention_backend(q, k, v, mask, *options[:4])
    order = list(dense_strides(shape, False) if backend in ("MATH", "EFFICIENT") else q.stride())
    if backend == "EFFICIENT":
        order[-3], order[-2] = 1, 2
    out = _like(shape, q.stride() if like_queries else order, q.dtype, OUT)
    stats = Result((2, prod(rows)), (prod(rows), 1), torch.float32, STATS)
    # Only the math backend follows PyTorch's setting. The fused ones keep fp32's accuracy.
    tf32 = options.tf32 and backend == "MATH" and q.is_cuda and tf32_is_on(arch_of(q.get_device()))
    problem = AttentionProblem(
        queries,
        keys,
        values,
        masking,
        make_view(SEED, "i64", (1,), (1,)) if options.dropout else None,
        _as_4d(q, k, _view(out)),
        _view(stats),
        causal=options.causal,
        scale=q.shape[-1] ** -0.5 if options.scale is None else float(options.scale),
        dropout=options.dropout,
        tf32=tf32,
        library=backend,
    )
    return Call(family, problem, [out, stats])


def _with_gradients(
    problem: AttentionProblem, grad: View, tensors: Sequence[Tensor], mask: Tensor | None
) -> Call:
    """Autograd sums the gradient of a broadcast q, k or v. `mask` is given if it needs one."""
    q, k, v = tensors
    leading, key_leading = _leading(q, k, True)
    results = [
        _like((*first, *t.shape[-2:]), t.stride(), t.dtype, slot)
        for t, slot, first in ((q, DQ, leading), (k, DK, key_leading), (v, DV, key_leading))
    ]
    if mask is not None:
        shape = (*(1,) * (q.dim() - mask.dim()), *mask.shape)
        shape = shape if prod(shape[:-3]) == 1 else (*leading[:-1], *shape[-3:])
        results.append(Result(shape, dense_strides(shape, False), mask.dtype, DMASK))
    dq, dk, dv, dmask = [*[_as_4d(q, k, _view(result)) for result in results], None][:4]
    return Call(family, problem._replace(grad=grad, dq=dq, dk=dk, dv=dv, dmask=dmask), results)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    out: Tensor,
    stats: Tensor,
    grad: Tensor,
    mask_needs_grad: bool,
    *fields: object,
) -> Call:
    problem = forward(q, k, v, mask, seed, *fields).problem
    _require(stats.is_contiguous(), "the saved statistics were rearranged")
    problem = problem._replace(out=_as_4d(q, k, view_of(out, OUT)), stats=view_of(stats, STATS))
    return _with_gradients(
        problem, _as_4d(q, k, view_of(grad, GRAD)), (q, k, v), mask if mask_needs_grad else None
    )


def verdict(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, choice: Choice, *fields: object
) -> Verdict:
    """Plans the forward pass, and the backward pass too if there will be one.

    Stock cannot run the backward pass of our forward pass, and a call that falls back must not
    draw our dropout seed.
    """
    *options, training = fields
    first = forward(q, k, v, mask, None, *options)
    calls = [first]
    if training:
        mask_with_grad = mask if mask is not None and mask.requires_grad else None
        grad = first.problem.out._replace(slot=GRAD)
        calls.append(_with_gradients(first.problem, grad, (q, k, v), mask_with_grad))
    handle = handle_for(q.get_device())
    if choice.backend == "auto" and family.vendor_is_faulty(calls[-1].problem, handle.arch):
        choice = choice._replace(backend="triton")  # a faulty backward pass decides both
    for call in reversed(calls):  # the likelier refusal first, before anything is compiled
        planner.plan_for(handle, call.family, call.problem, choice)
    return Verdict(first.problem.library, choice)
