"""Takes over `scaled_dot_product_attention`, above PyTorch's choice of a backend."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from stridewise.eager.registry import override_composite
from stridewise.ops.attention.autograd import OP, attention
from stridewise.ops.attention.policy import quick_refusal
from stridewise.runtime import settings
from stridewise.runtime.dispatch.planner import goes_by_rule
from stridewise.runtime.dispatch.tracing import decline, open_traces
from stridewise.runtime.handle import interpreting
from stridewise.runtime.settings import choice_here


def _kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    choice = choice_here("attention")
    if choice is None or not (q.is_cuda or interpreting()):
        return NotImplemented
    out = attention(choice, q, k, v, mask, dropout, causal, scale, enable_gqa)
    if type(out) is not str:
        return out
    decline(OP, "attention", out)
    return NotImplemented


def _refuses(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    q, k, choice = args[0], args[1], choice_here("attention")
    if not (choice and type(q) is type(k) is Tensor and goes_by_rule(choice, q.get_device())):
        return False
    masked_groups = "enable_gqa" in kwargs and len(args) > 3 and args[3] is not None
    try:
        reason = quick_refusal(q, k, args[2], masked_groups)
    except RuntimeError:  # a nested tensor has no shape, and asking first would slow every call
        return False
    if reason and open_traces:
        decline(OP, "attention", reason)
    return reason is not None


def _has_dropout(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return len(args) > 4 and args[4] != 0


def install(active: settings.Settings) -> None:
    override_composite(OP, _kernel, _refuses, _has_dropout, may_keep=False)
