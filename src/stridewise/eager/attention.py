"""Takes over `scaled_dot_product_attention`, above PyTorch's choice of a backend."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from stridewise.eager.registry import override_composite
from stridewise.ops.attention.autograd import OP, attention
from stridewise.ops.attention.stock import LEAST_SCORES, TOO_SMALL
from stridewise.runtime import settings
from stridewise.runtime.handle import interpreting
from stridewise.runtime.planner import goes_by_rule
from stridewise.runtime.settings import choice_here
from stridewise.runtime.tracing import decline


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
    out: Any = TOO_SMALL
    if not (goes_by_rule(choice, q.get_device()) and _is_small(q, k)):
        out = attention(choice, q, k, v, mask, dropout, causal, scale, enable_gqa)
    if type(out) is not str:
        return out
    decline(OP, "attention", out)
    return NotImplemented


def _is_small(q: Tensor, k: Tensor) -> bool:
    """Spares a decoding step the planning of each new length."""
    shape = k.shape
    return len(shape) > 1 and q.numel() * shape[-2] < LEAST_SCORES * shape[-1]


def install(active: settings.Settings) -> None:
    override_composite(OP, _kernel)
