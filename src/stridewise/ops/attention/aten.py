"""Takes over `scaled_dot_product_attention`, above PyTorch's choice of a backend."""

from __future__ import annotations

import torch
from torch import Tensor

from stridewise.core import torch_switches
from stridewise.core.errors import require
from stridewise.core.tensors import compact_copy
from stridewise.ops.attention.fallback import by_math
from stridewise.ops.attention.operator import ATTENTION, stocks_library
from stridewise.ops.attention.signature import OP, AttentionArgs, Options
from stridewise.runtime import settings
from stridewise.runtime.dispatch import dispatcher, hooks
from stridewise.runtime.dispatch.autograd import eagerly
from stridewise.runtime.native import memos
from stridewise.runtime.settings import Choice


def attention(args: AttentionArgs, choice: Choice) -> Tensor:
    """Raises `Unsupported` if the call is not ours."""
    forced, replaying = choice._replace(backend="triton"), settings.is_replaying()
    require(
        replaying or not torch_switches.attention_is_restricted(),
        "the program chose PyTorch's attention backends, as `sdpa_kernel` does",
    )
    if torch_switches.attention_order():  # it decides the output's strides, and no memo guards it
        memos.abandon()
    args = args._replace(training=ATTENTION.is_recording(args))

    def ours() -> Tensor:
        """When a checkpoint replays the call, its forward pass has run our kernels."""
        outputs = dispatcher.attempt(ATTENTION, OP, args, forced if replaying else choice)
        library = stocks_library(args) if args.training else ""
        saved = _as_stock_saves(library, args) if args.training else args
        out = ATTENTION.apply(saved, lambda _: outputs, eagerly(f"{OP}_backward", forced))
        # The math backend does not save its output, so the program may overwrite it.
        return out.clone() if library == "MATH" else out

    def with_our_mask() -> Tensor:
        seed = torch.empty(1, dtype=torch.int64, device=args.q.device).random_()
        with torch.autocast(args.q.device.type, enabled=False):
            return by_math(args.q, args.k, args.v, args.mask, seed, args.options)

    if replaying and args.options.dropout:  # stock would draw another mask
        return dispatcher.or_else(OP, "attention", ours, with_our_mask, above_hooks=False)
    return ours()


def _as_stock_saves(library: str, args: AttentionArgs) -> AttentionArgs:
    """The operands to save for the backward pass. Each one that stock would not have saved itself
    is copied, since the program is free to overwrite it."""

    def copy(tensor: Tensor) -> Tensor:
        is_broadcast = 0 in tensor.stride() and not tensor.requires_grad
        return compact_copy(tensor) if is_broadcast else tensor.clone()

    q, mask = args.q, args.mask
    if mask is not None:
        padded = library == "EFFICIENT" and any(n % 16 for n in mask.stride()[:-1])
        if library == "MATH" or mask.dtype == torch.bool or padded or mask.stride(-1) > 1:
            args = args._replace(mask=copy(mask))
    if library == "MATH" or (library == "FLASH" and q.is_cuda and q.shape[-1] % 8):
        return args._replace(q=copy(q), k=copy(args.k), v=copy(args.v))
    return args


def _composite(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0.0,
    causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor | None:  # fmt: skip
    choice = settings.choice_here("attention")
    args = AttentionArgs(q, k, v, mask, Options(dropout, causal, scale, enable_gqa))
    return None if choice is None else attention(args, choice)


def _has_dropout(
    q: Tensor, k: Tensor, v: Tensor, mask: object = None, p: float = 0, *_: object
) -> bool:
    return p != 0


def install(active: settings.Settings, ours: bool) -> None:
    if ours:
        hooks.override_composite(OP, "attention", _composite, _has_dropout, may_keep=False)
