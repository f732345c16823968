"""A call of attention, under autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.ops.attention import prepare
from stridewise.ops.attention.prepare import Options
from stridewise.runtime import torch_api, tracing
from stridewise.runtime.calls import run
from stridewise.runtime.settings import Choice
from stridewise.runtime.tensors import unexpanded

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
    """The output, or the reason why the call is not ours."""
    if torch_api.attention_is_restricted():
        return "the program chose PyTorch's attention backends, as `sdpa_kernel` does"
    tensors, seed = (q, k, v, mask), None
    tf32 = q.dtype is torch.float32 and torch_api.matmul_may_use_tf32()
    options = (dropout, causal, scale, grouped, tf32)
    training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    if training or dropout:
        fused = run(OP, choice, prepare.verdict, tensors, (choice, *options, training))
        if type(fused) is str:
            return fused
    if dropout:  # drawn on the device, so that each replay of a graph has its own
        seed = torch.empty(1, dtype=torch.int64, device=q.device).random_()
    made = run(OP, choice, prepare.forward, (*tensors, seed), options, k.numel())
    if type(made) is str:
        return made
    return _apply(*tensors, (seed, *made, fused, choice, options)) if training else made[0]  # type: ignore[no-any-return]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, done: Any) -> Tensor:
        """The kernels have run by now, so that a call that is not ours records nothing."""
        seed, out, stats, fused, *ctx.call = done
        # What stock would not have saved, the program is free to overwrite.
        if mask is not None and not mask.requires_grad and (mask.dtype == torch.bool or not fused):
            mask = unexpanded(mask).clone().expand(mask.shape)
        ctx.save_for_backward(q, k, v, mask, seed, out if fused else out.clone(), stats)
        return out  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (choice, options), wanted = ctx.call, ctx.needs_input_grad[:4]
        saved = torch_api.saved_operands(ctx, OP)
        made: Any = "this backward pass is itself differentiated or traced"
        if not torch.is_grad_enabled() and torch_api.are_plain(grad, *saved):
            choice, fields = choice._replace(backend="triton"), (wanted[3], *options)
            made = run(f"{OP}_backward", choice, prepare.backward, (*saved, grad), fields)
            if type(made) is str:  # the kernels for the output's layout are known to work
                tracing.decline("copy", "layout", made, copies=1)
                grad = torch.empty_like(saved[5]).copy_(grad)
                made = run(f"{OP}_backward", choice, prepare.backward, (*saved, grad), fields)
        if type(made) is not str:
            return *[*made, None][:4], None
        if saved[4] is not None:
            raise RuntimeError(
                f"Stridewise's attention with dropout has no backward pass here: {made}. "
                'Run it under `sdpa_kernel(SDPBackend.MATH)`, or prefer("attention", "vendor").'
            )
        tracing.decline(f"{OP}_backward", "attention", made)
        return *_by_autograd(grad, saved[:4], wanted, Options(*options)), None


_apply = torch_api.direct_apply(_Attention)


def _by_autograd(
    grad: Tensor, saved: Sequence[Any], wanted: Sequence[bool], options: Options
) -> list[Tensor | None]:
    """Computes attention again in PyTorch's own ops, and differentiates those."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view of each, since one tensor may be several of the operands.
        operands: list[Any] = [t if t is None else t.view_as(t) for t in saved]
        q, k, v, mask = operands
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -torch.inf)
        out = torch_api.math_attention(
            q, k, v, mask, 0.0, options.causal, scale=options.scale, enable_gqa=options.grouped
        )[0]
    inputs = [t for t, is_wanted in zip(operands, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(out, inputs, grad, create_graph=differentiable))
    return [next(found) if is_wanted else None for is_wanted in wanted]
