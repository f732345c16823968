"""Attention, with the arguments of `torch.nn.functional`."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.functional._eligibility import autocast, may_be_ours, may_enter_core, snapshot_for
from stridewise.ops.attention.aten import attention
from stridewise.ops.attention.signature import OP, AttentionArgs, Options
from stridewise.ops.families import choice_for
from stridewise.runtime.dispatch import dispatcher, recomputation
from stridewise.runtime.native import sites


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
    given = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if not may_enter_core():
        return _attention(*given)
    return cast(Tensor, sites.call(_attention, choice_for("attention"), given, {}))


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float,
    is_causal: bool, scale: float | None, enable_gqa: bool,
) -> Tensor:  # fmt: skip
    operands = (query, key, value, attn_mask)

    def stock() -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    def ours() -> Tensor | None:
        if value is None or not may_be_ours(*operands):
            return None
        args = AttentionArgs(*autocast(*operands))
        options = Options(dropout_p, is_causal, scale, enable_gqa)
        return attention(args._replace(options=options), choice_for("attention"))

    def followed() -> Tensor | None:
        if not (dropout_p or torch_api.saved_tensor_hooks(False)):
            return ours()
        now, arguments = snapshot_for("attention"), (*operands, is_causal)
        return recomputation.follow(f"functional.{OP}", arguments, now, ours, dropout_p != 0)

    numbers = isinstance(dropout_p, int | float) and isinstance(scale, int | float | None)
    if (
        not (numbers and type(is_causal) is type(enable_gqa) is bool)
        or torch.compiler.is_compiling()
    ):
        return stock()
    return dispatcher.or_else(OP, "attention", followed, stock)
