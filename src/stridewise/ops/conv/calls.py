"""Runs a convolution on tensors. This is the path of every call, so it is kept short."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.ops.conv import prepare
from stridewise.ops.conv.prepare import Output
from stridewise.runtime import tracing
from stridewise.runtime.calls import run
from stridewise.runtime.settings import Choice
from stridewise.runtime.torch_api import conv_may_use_tf32, cudnn_enabled

Gradients = Sequence[Tensor | None]

_FP32 = torch.float32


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
    options = (geometry, alpha, activation, keep, cudnn_enabled(), tf32)
    made = run(op, choice, prepare.forward, (x, w, bias, residual), options)
    if type(made) is list:
        return made[0]  # type: ignore[no-any-return]
    if type(made) is str:
        return made
    tracing.record(op, "conv", "empty")
    return x.new_empty_strided(made.shape, made.strides)


def convolution_backward(
    choice: Choice,
    grad: Tensor,
    x: Tensor,
    w: Tensor,
    geometry: Sequence[Any],
    mask: Sequence[bool],
    stock: Callable[[Sequence[bool]], Gradients],
    keep: int = False,
    copies: int = 0,
    may_copy: bool = True,
) -> Gradients:
    """The gradients of the input, weight and bias. `stock` computes those that are not ours."""
    at_grad, at_x, at_w = grad.data_ptr(), x.data_ptr(), w.data_ptr()
    switches = cudnn_enabled(), x.dtype is _FP32 and conv_may_use_tf32()
    options = (geometry, tuple(mask), keep, may_copy, choice, *switches)
    prepared = run("", choice, prepare.backward, (grad, x, w), options)
    if type(prepared) is str:
        tracing.decline("convolution_backward", "conv", prepared)
        return stock(mask)
    if prepared.shared_copy is not None:
        result, plan = prepared.shared_copy
        try:
            copy, copies = plan.produce(result, [at_grad, 0])[0], 1
        except torch.OutOfMemoryError:
            copy, copies = grad, 0  # each plan then finds its own way
        return convolution_backward(choice, copy, x, w, geometry, mask, stock, keep, copies, False)

    results: list[Tensor | None] = [None, None, None]
    solvers, reason = [], None
    for i, output in enumerate(prepared.gradients):
        if type(output) is not Output:
            reason = reason or output
            continue
        if output.plan is None:
            results[i] = x.new_empty_strided(*output.result[:2]).zero_()
            solvers.append("empty")
            continue
        addresses = [at_grad, at_w, at_x] if geometry[3] and i < 2 else [at_x, at_w, at_grad]
        results[i], plan = output.plan.produce(output.result, addresses)
        solvers.append(plan.solver)
        copies += plan.copies
    if tracing.open_traces and solvers:
        tracing.record(
            "convolution_backward", "conv", "+".join(dict.fromkeys(solvers)), copies=copies
        )
    if reason:
        tracing.decline("convolution_backward", "conv", reason)
        others = [type(output) is str for output in prepared.gradients]
        results = [
            a if theirs else b for theirs, a, b in zip(others, stock(others), results, strict=True)
        ]
    return results
