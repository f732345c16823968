"""A call of attention, under autograd."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.tensors import unexpanded
from stridewise.ops.attention import prepare
from stridewise.ops.attention.prepare import Options
from stridewise.ops.attention.reference import dropout_factors
from stridewise.runtime import settings
from stridewise.runtime.dispatch import tracing
from stridewise.runtime.dispatch.calls import run
from stridewise.runtime.settings import Choice

OP = "scaled_dot_product_attention"


def attention(
    choice: Choice,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor | str:
    """The output, or the reason why the call falls back."""
    if replaying := settings.is_replaying():  # a checkpoint's forward pass ran our kernels
        choice = choice._replace(backend="triton")
    elif torch_api.attention_is_restricted():
        return "the program chose PyTorch's attention backends, as `sdpa_kernel` does"
    tensors, seed, library = (q, k, v, mask), None, ""
    tf32 = q.dtype is torch.float32 and torch_api.matmul_may_use_tf32()
    options, training = (dropout, causal, scale, grouped, tf32), torch_api.is_recording(*tensors)
    if training or dropout:
        verdict = run(OP, choice, prepare.verdict, tensors, (choice, *options, training))
        if type(verdict) is not str:
            library, choice = verdict
        elif not (replaying and dropout):
            return verdict
    if dropout:  # drawn on the device, so that each replay of a graph has its own
        seed = torch.empty(1, dtype=torch.int64, device=q.device).random_()
    results: Any = "the backward pass cannot be planned"
    if library or not dropout:
        results = run(OP, choice, prepare.forward, (*tensors, seed), options, k.numel())
    if type(results) is str:
        if not (replaying and dropout):
            return results
        tracing.decline(OP, "attention", results)  # no fallback: stock would draw another mask
        with torch.autocast(q.device.type, enabled=False):
            return _by_math(*tensors, seed, Options(*options))
    if not training:
        return results[0]  # type: ignore[no-any-return]
    out = _apply(*_as_stock_saves(library, *tensors), (seed, *results, choice, options))
    return out.clone() if library == "MATH" else out  # type: ignore[no-any-return]


def _as_stock_saves(
    library: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Sequence[Tensor | None]:
    """The operands to save for the backward pass. Each one that stock would not have saved itself
    is copied, since the program is free to overwrite it."""

    def copy(tensor: Tensor) -> Tensor:
        if 0 not in tensor.stride() or tensor.requires_grad:
            return tensor.clone()
        return unexpanded(tensor).clone().expand(tensor.shape)

    if mask is not None:
        padded = library == "EFFICIENT" and any(n % 16 for n in mask.stride()[:-1])
        if library == "MATH" or mask.dtype == torch.bool or padded or mask.stride(-1) > 1:
            mask = copy(mask)
    if library == "MATH" or (library == "FLASH" and q.is_cuda and q.shape[-1] % 8):
        return copy(q), copy(k), copy(v), mask
    return q, k, v, mask


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, done: Any) -> Tensor:
        """The kernels have run by now, so that a call that falls back records nothing."""
        seed, out, stats, *ctx.call = done
        ctx.save_for_backward(q, k, v, mask, seed, out, stats)
        return out  # type: ignore[no-any-return]

    @staticmethod
    @torch_api.ignoring_subclasses
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (choice, options), wanted, saved = ctx.call, ctx.needs_input_grad[:4], ctx.saved_tensors
        results: Any = "this backward pass is itself differentiated or traced"
        if not torch.is_grad_enabled() and torch_api.are_plain(grad, *saved):
            choice, fields = choice._replace(backend="triton"), (wanted[3], *options)
            results = run(f"{OP}_backward", choice, prepare.backward, (*saved, grad), fields)
            if type(results) is str:  # the kernels for the output's layout are known to work
                tracing.decline("copy", "layout", results, copies=1)
                grad = torch.empty_like(saved[5]).copy_(grad)
                results = run(f"{OP}_backward", choice, prepare.backward, (*saved, grad), fields)
        if type(results) is not str:
            return *[*results, None][:4], None
        tracing.decline(f"{OP}_backward", "attention", results)
        gradients = iter(_by_autograd(grad, saved[:4], saved[4], wanted, Options(*options)))
        return *[next(gradients) if is_wanted else None for is_wanted in wanted], None


_apply = torch_api.direct_apply(_Attention)


def _by_autograd(
    grad: Tensor,
    operands: Sequence[Any],
    seed: Tensor | None,
    wanted: Sequence[bool],
    options: Options,
) -> Sequence[Tensor]:
    """Computes attention again in PyTorch's own ops, and differentiates those. Only the math
    backend can be differentiated twice, or take our dropout mask."""
    compiling = torch.compiler.is_dynamo_compiling()
    by_math = torch.is_grad_enabled() or seed is not None
    by_math = by_math or (not compiling and torch_api.attention_is_restricted())

    def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        if by_math:
            return _by_math(q, k, v, mask, seed, options)
        with contextlib.nullcontext() if compiling else settings.passing_on():
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, 0.0, options.causal, scale=options.scale, enable_gqa=options.grouped
            )

    return torch_api.gradients_of(forward, operands, wanted, grad)


def _by_math(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None, options: Options
) -> Tensor:
    """PyTorch's math backend in fp32, with the dropout mask that our kernels draw from the seed."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=torch.float32).masked_fill_(~mask, -torch.inf)
    more: dict[str, Any] = {"scale": options.scale, "enable_gqa": options.grouped}
    v = v.float()
    out, weights = torch_api.math_attention(
        q.float(), k.float(), v, mask, 0.0, options.causal, **more
    )
    if seed is not None:
        rows = torch.arange(weights.shape[:-1].numel(), device=q.device)
        keys = torch.arange(weights.shape[-1], device=q.device)
        factors = dropout_factors(seed, options.dropout, rows[:, None], keys)
        v = v.repeat_interleave(q.shape[-3] // v.shape[-3], -3) if options.grouped else v
        out = (weights * factors.view(weights.shape)) @ v
    return out.to(q.dtype)
