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
from stridewise.runtime.handle import handle_for, known_calls
from stridewise.runtime.settings import Choice
from stridewise.runtime.torch_api import conv_may_use_tf32, cudnn_enabled

Gradients = Sequence[Tensor | None]

_FP32 = torch.float32
_MOST_ALIKE = 31  # kinds of call kept beside the newest with the same shapes
_NONE: dict[Any, Any] = {}


def _traits(t: Tensor) -> tuple[Any, ...]:
    return t.shape, t.stride(), t.dtype, t.get_device(), t.data_ptr() & 15


def _prepare(
    shapes: tuple[Any, ...],
    rest: tuple[Any, ...],
    device: int,
    make: Callable[..., Any],
    *arguments: Any,
) -> Any:
    """What `make` gives for a new kind of call, or the reason why the call is not ours.

    It is kept under the call's shapes, beside the rest of its description: comparing that is
    quicker than hashing it.
    """
    try:
        handle = handle_for(device)
    except Unsupported as reason:
        return str(reason)
    try:
        found = make(handle, *arguments)
    except NotNow as reason:
        return str(reason)
    except Unsupported as reason:
        found = str(reason)
    handle.calls.remember(shapes, ((rest, found), *handle.calls.get(shapes, ())[:_MOST_ALIKE]))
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
    at_x, at_w, device, dtype = x.data_ptr(), w.data_ptr(), x.get_device(), x.dtype
    shapes = (x.shape, w.shape)
    rest = (
        geometry, x.stride(), dtype, at_x & 15, w.stride(), w.dtype, at_w & 15, w.get_device(),
        bias is None or _traits(bias), residual is None or (_traits(residual), alpha), activation,
        keep, choice, cudnn_enabled(), dtype is _FP32 and conv_may_use_tf32(),
    )  # fmt: skip
    for known, output in known_calls.get(device, _NONE).get(shapes, ()):  # noqa: B007
        if known == rest:
            break
    else:
        arguments = (Geometry._make(geometry), x, w, bias, residual, alpha, activation, keep)
        output = _prepare(shapes, rest, device, prepare.forward, choice, *arguments)
    if type(output) is str:
        return output
    result, plan = output
    if plan is None:
        y = x.new_empty_strided(result.shape, result.strides)
    else:
        at_bias = 0 if bias is None else bias.data_ptr()
        at_residual = 0 if residual is None else residual.data_ptr()
        y, plan = plan.produce(result, [at_x, at_w, at_x, at_bias, at_residual])  # x or y is new
    if tracing.open_traces:
        solver, copies = (plan.solver, plan.copies) if plan else ("empty", 0)
        tracing.record(op, "conv", solver, copies=copies)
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
    at_grad, at_x, at_w, device = grad.data_ptr(), x.data_ptr(), w.data_ptr(), x.get_device()
    shapes = (x.shape, w.shape, grad.shape)
    rest = (
        geometry, tuple(mask), x.stride(), x.dtype, at_x & 15,
        w.stride(), w.dtype, at_w & 15, w.get_device(),
        grad.stride(), grad.dtype, at_grad & 15, grad.get_device(),
        keep, may_copy, choice, cudnn_enabled(), x.dtype is _FP32 and conv_may_use_tf32(),
    )  # fmt: skip
    for known, prepared in known_calls.get(device, _NONE).get(shapes, ()):  # noqa: B007
        if known == rest:
            break
    else:
        arguments = (Geometry._make(geometry), grad, x, w, mask, keep, may_copy)
        prepared = _prepare(shapes, rest, device, prepare.backward, choice, *arguments)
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
