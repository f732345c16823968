"""A linear layer, with the arguments of `torch.nn.functional`."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from stridewise.functional._eligibility import autocast, dispatched, may_be_ours
from stridewise.functional._epilogue import Activation, epilogue_of
from stridewise.ops.families import choice_for
from stridewise.ops.gemm.operator import LINEAR, LinearArgs
from stridewise.runtime.dispatch import autograd


@dispatched("gemm")
def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: Activation = None,
) -> Tensor:
    """`activation(torch.nn.functional.linear(...) + alpha * residual)` in one kernel.

    `activation` is as for `conv2d`.
    """
    epilogue = epilogue_of(residual, alpha, activation)
    if not (may_be_ours(input, weight, bias, residual) and _is_layer(input, weight, bias)):
        return epilogue.after(torch.nn.functional.linear(input, weight, bias))
    args = LinearArgs(*autocast(input, weight, bias))
    run = functools.partial(autograd.call, LINEAR, "linear", "linear_backward", choice_for("gemm"))
    return epilogue.fused_into(run, args, (*input.shape[:-1], len(weight)))


def _is_layer(x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
    if not (x.dim() and x.numel() and w.dim() == 2 and w.numel() and x.shape[-1] == w.shape[1]):
        return False
    return bias is None or bias.shape == w.shape[:1]
