"""Attention, with the arguments of `torch.nn.functional`."""

from __future__ import annotations

import torch
from torch import Tensor

from stridewise.functional._eligibility import autocast, choice_for, may_be_ours, recomputable
from stridewise.ops.attention.autograd import OP, attention
from stridewise.runtime import settings, tracing


@recomputable("attention")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, in memory linear in the lengths."""
    numbers = isinstance(dropout_p, int | float) and isinstance(scale, int | float | None)
    flags = type(is_causal) is type(enable_gqa) is bool
    if numbers and flags and value is not None and may_be_ours(query, key, value, attn_mask):
        tensors = autocast(query, key, value, attn_mask)
        out = attention(choice_for("attention"), *tensors, dropout_p, is_causal, scale, enable_gqa)  # type: ignore[call-arg]
        if not isinstance(out, str):
            return out
        if settings.active is None:  # or else the hook records it
            tracing.decline(OP, "attention", out)
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
