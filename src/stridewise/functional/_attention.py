"""Attention, with the arguments of `torch.nn.functional`."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.functional._eligibility import autocast, choice_for, may_be_ours, snapshot_for
from stridewise.ops.attention.autograd import OP, attention
from stridewise.runtime import settings
from stridewise.runtime.dispatch import recomputation, tracing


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
    operands = (query, key, value, attn_mask)

    def ours() -> Any:
        if value is None or not may_be_ours(*operands):
            return NotImplemented
        q, k, v, mask = autocast(*operands)
        out = attention(
            choice_for("attention"), q, k, v, mask, dropout_p, is_causal, scale, enable_gqa
        )
        if not isinstance(out, str):
            return out
        if settings.active is None:  # or else the hook records it
            tracing.decline(OP, "attention", out)
        return NotImplemented

    numbers = isinstance(dropout_p, int | float) and isinstance(scale, int | float | None)
    flags = type(is_causal) is type(enable_gqa) is bool
    if numbers and flags and not torch.compiler.is_compiling():
        if dropout_p or torch_api.saved_tensor_hooks(False):
            now, arguments = snapshot_for("attention"), (*operands, is_causal)
            out = recomputation.follow(f"functional.{OP}", arguments, now, ours, dropout_p != 0)
        else:
            out = ours()
        if out is not NotImplemented:
            return cast("Tensor", out)
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
