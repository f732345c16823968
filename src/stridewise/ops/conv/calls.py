"""Runs a convolution on tensors. This is the path of every call, so it is kept short."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.ops.conv import prepare
from stridewise.ops.conv.prepare import Geometry, Output
from stridewise.runtime import tracing
from stridewise.runtime.family import NotNow, Unsupported
from stridewise.runtime.handle import handle_for
from stridewise.runtime.settings import Choice
from stridewise.runtime.torch_api import conv_may_use_tf32, cudnn_enabled

Gradients = Sequence[Tensor | None]

_FP32 = torch.float32


def _traits(t: Tensor, address: int) -> tuple[Any, ...]:
    return t.shape, t.stride(), t.dtype, t.get_device(), not address & 15


def _prepared(
    make: Callable[..., Any],
    choice: Choice,
    key: tuple[Any, ...],
    x: Tensor,
    geometry: Sequence[Any],
    *arguments: Any,
) -> Any:
    """What `make` gives for this kind of call, or the reason why the call is not ours."""
    try:
        handle = handle_for(x.get_device())
    except Unsupported as reason:
        return str(reason)
    stride, padding, dilation, transposed, extra, groups = geometry
    key = (
        *key,
        (*stride, None, *padding, None, *dilation, None, *extra, transposed, groups),
        choice,
        cudnn_enabled(),
        x.dtype is _FP32 and conv_may_use_tf32(),
    )
    found = handle.calls.get(key)
    if found is None:
        try:
            found = make(handle, choice, Geometry._make(geometry), *arguments)
        except NotNow as reason:
            return str(reason)
        except Unsupported as reason:
            found = str(reason)
        handle.calls.remember(key, found)
    return found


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
    keep: bool = False,
) -> Tensor | str:
    """The output, or the reason why the call is not ours. `geometry` is as a `Geometry`."""
    at_x, at_w = x.data_ptr(), w.data_ptr()
    at_bias = 0 if bias is None else bias.data_ptr()
    at_residual = 0 if residual is None else residual.data_ptr()
    key = (
        _traits(x, at_x),
        _traits(w, at_w),
        bias is not None and _traits(bias, at_bias),
        residual is not None and (_traits(residual, at_residual), alpha),
        activation,
        keep,
    )
    output = _prepared(
        prepare.forward, choice, key, x, geometry, x, w, bias, residual, alpha, activation, keep
    )
    if type(output) is str:
        return output
    shape, strides, plan = output
    y = x.new_empty_strided(shape, strides)
    if plan is not None:
        at_x, at_y = (y.data_ptr(), at_x) if geometry[3] else (at_x, y.data_ptr())
        plan = plan.run([at_x, at_w, at_y, at_bias, at_residual])
    if tracing.open_traces:
        tracing.record(
            op, "conv", plan.solver if plan else "empty", copies=plan.copies if plan else 0
        )
    return y


def convolution_backward(
    choice: Choice,
    grad: Tensor,
    x: Tensor,
    w: Tensor,
    geometry: Sequence[Any],
    mask: Sequence[bool],
    stock: Callable[[Sequence[bool]], Gradients],
    keep: bool = False,
    copies: int = 0,
    may_copy: bool = True,
) -> Gradients:
    """The gradients of the input, weight and bias. `stock` computes those that are not ours."""
    at_grad, at_x, at_w = grad.data_ptr(), x.data_ptr(), w.data_ptr()
    key = (_traits(grad, at_grad), _traits(x, at_x), _traits(w, at_w), tuple(mask), keep, may_copy)
    prepared = _prepared(
        prepare.backward, choice, key, x, geometry, grad, x, w, mask, keep, may_copy
    )
    if type(prepared) is str:
        decline("convolution_backward", prepared)
        return stock(mask)
    if prepared.shared_copy is not None:
        shape, strides, plan = prepared.shared_copy
        try:
            copy, copies = grad.new_empty_strided(shape, strides), 1
            plan.run([at_grad, copy.data_ptr()])
        except torch.OutOfMemoryError:
            copy, copies = grad, 0  # each plan then finds its own way
        return convolution_backward(choice, copy, x, w, geometry, mask, stock, keep, copies, False)

    results: list[Tensor | None] = [None, None, None]
    solvers, reason = [], None
    for i, output in enumerate(prepared.gradients):
        if type(output) is not Output:
            reason = reason or output
            continue
        results[i] = result = x.new_empty_strided(output.shape, output.strides)
        if output.plan is None:
            result.zero_()
            solvers.append("empty")
            continue
        at = result.data_ptr()
        addresses = [at, at_w, at_grad] if i == 0 else [at_x, at, at_grad]
        plan = output.plan.run(addresses[::-1] if geometry[3] and i < 2 else addresses)
        solvers.append(plan.solver)
        copies += plan.copies
    if tracing.open_traces and solvers:
        tracing.record(
            "convolution_backward", "conv", "+".join(dict.fromkeys(solvers)), copies=copies
        )
    if reason:
        decline("convolution_backward", reason)
        rest = [type(output) is str for output in prepared.gradients]
        results = [
            a if theirs else b for theirs, a, b in zip(rest, stock(rest), results, strict=True)
        ]
    return results


def decline(op: str, reason: str) -> None:
    if tracing.open_traces:
        tracing.record(op, "conv", None, reason)
