"""Runs a convolution on tensors. This is the path of every call, so it is kept short."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.core.torch_api import conv_may_use_tf32, conv_switches
from stridewise.ops.conv import prepare
from stridewise.runtime.dispatch import tracing
from stridewise.runtime.dispatch.calls import run
from stridewise.runtime.settings import Choice

Gradients = Sequence[Tensor | None]

_FP32, _BACKWARD = torch.float32, "convolution_backward"


def convolution(
    op: str,
    choice: Choice,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    geometry: Sequence[Any],
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
    keep: int = False,
) -> Tensor | str:
    """The output, or the reason why the call is not ours. `geometry` is as a `Geometry`."""
    tf32 = x.dtype is _FP32 and conv_may_use_tf32()
    options = (geometry, alpha, activation, keep, conv_switches(), tf32)
    outcome = run(op, choice, prepare.forward, (x, w, bias, residual), options)
    if type(outcome) is list:
        return outcome[0]  # type: ignore[no-any-return]
    if type(outcome) is str:
        return outcome
    tracing.record(op, "conv", "empty")
    return x.new_empty_strided(outcome.shape, outcome.strides)


def convolution_backward(
    choice: Choice,
    grad: Tensor,
    x: Tensor,
    w: Tensor,
    geometry: Sequence[Any],
    mask: Sequence[bool],
    stock: Callable[[Sequence[bool]], Gradients],
    keep: int = False,
    copies: int | None = None,
) -> Gradients:
    """The gradients of the input, weight and bias. `stock` computes those that are not ours.

    `copies` is None until a copy of the gradient has been tried.
    """
    tf32 = x.dtype is _FP32 and conv_may_use_tf32()
    options = (geometry, mask, keep, copies, choice, conv_switches(), tf32)
    outcome = run(_BACKWARD, choice, prepare.backward, (grad, x, w), options)
    if type(outcome) is list:
        if len(outcome) == len(mask):
            return outcome
    elif type(outcome) is str:
        tracing.decline(_BACKWARD, "conv", outcome)
        return stock(mask)
    else:
        try:
            copy, copies = outcome.plan.produce(outcome.results[0], [grad.data_ptr(), 0]), 1
        except torch.OutOfMemoryError:
            copy, copies = grad, 0  # each plan then finds its own way
        return convolution_backward(choice, copy, x, w, geometry, mask, stock, keep, copies)

    *outcome, (reason, others) = outcome
    if not reason:
        tracing.record(_BACKWARD, "conv", "empty")
        return [result and x.new_empty_strided(*result[:2]).zero_() for result in outcome]
    tracing.decline(_BACKWARD, "conv", reason)
    return [b if a is None else a for a, b in zip(outcome, stock(others), strict=True)]
