"""A norm under autograd, for the calls that do not come through one of PyTorch's backend ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.ops.norm import prepare
from stridewise.ops.norm.arguments import Options
from stridewise.ops.norm.prepare import Norm
from stridewise.runtime.dispatch import tracing
from stridewise.runtime.dispatch.calls import run
from stridewise.runtime.settings import Choice

Operands = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]  # x, weight, bias, residual
Running = tuple[Tensor | None, Tensor | None]  # mean and variance

NOT_RUNNING = (None, None)
RMS_EPS = torch.finfo(torch.float32).eps  # PyTorch's default: that of the accumulator's dtype


def normalise(
    op: str,
    choice: Choice,
    operands: Operands,
    running: Running,
    norm: Sequence[Any],
    options: Sequence[Any],
    saves_copy: bool = False,
) -> Tensor | str:
    """The output, or the reason why the call is not ours.

    `norm` and `options` are the fields of a `Norm` and of `Options`. With `saves_copy`, the kernel
    that writes the output also writes a copy of the input, and the backward pass reads that. It is
    for the calls in which stock saves a copy, so that the program may overwrite the input.
    """
    recording = torch_api.is_recording(*operands)
    if running is not NOT_RUNNING and any(t is not None and t.requires_grad for t in running):
        return "the running statistics want a gradient"
    saves, saves_copy = recording and not options[5], recording and saves_copy
    describe = prepare.forward_with_copy if saves_copy else prepare.forward
    tensors = run(op, choice, describe, operands + running, (norm, options, saves))
    if type(tensors) is str:
        return tensors
    if not recording:
        return tensors[0]  # type: ignore[no-any-return]
    results = [tensors[0], tensors.pop()] if saves_copy else tensors[:1]
    stats = (None, *tensors[1:])[-2:] if saves else running
    return _apply(*operands, (results, stats, op, choice, norm, options))[0]  # type: ignore[no-any-return]


def instance_norm(
    choice: Choice,
    operands: Operands,
    running: Running,
    layout: str,
    options: Sequence[Any],
    saves_copy: bool = False,
) -> Tensor | str:
    """Each sample updates a copy of the running statistics, and the copies are then averaged."""
    x, (mean, variance) = operands[0], running
    if x.dim() < 3:
        return "invalid arguments: the input has no pixels"
    rest = ((layout, None if options[5] else x.shape[1]), options, saves_copy)
    if mean is None or variance is None:
        return normalise("instance_norm", choice, operands, running, *rest)
    if options[5]:  # a backward pass must not see a later update
        running = (mean.clone(), variance.clone()) if torch.is_grad_enabled() else running
        return normalise("instance_norm", choice, operands, running, *rest)
    if not mean.shape == variance.shape == x.shape[1:2]:
        return "invalid arguments: the running statistics do not have one value a channel"
    copies = mean.detach().repeat(len(x)), variance.detach().repeat(len(x))
    y = normalise("instance_norm", choice, operands, copies, *rest)
    if type(y) is not str:
        for statistic, copy in zip((mean, variance), copies, strict=True):
            statistic.data.copy_(copy.view(len(x), -1).mean(0))
    return y


class _Norm(torch.autograd.Function):
    """A saved copy of the input is a second output, so that a double backward can reach the input
    through it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Any, done: Any) -> Any:
        """The kernels have run by now, so that a call that is not ours records nothing."""
        results, stats, op, choice, norm, fields = done
        ctx.call, options = (op, choice, norm, fields), Options(*fields)
        ctx.bias_dtype = None if bias is None else bias.dtype
        ctx.set_materialize_grads(False)
        # Only an activation's derivative needs the values of the bias and the residual.
        addends = (bias, residual) if options.activation else (None, None)
        ctx.save_for_backward(results[1] if len(results) > 1 else x, weight, *addends, *stats)
        return tuple(results)

    @staticmethod
    @torch_api.ignoring_subclasses
    def backward(ctx: Any, grad: Tensor | None, *of_copy: Tensor | None) -> Any:
        gradients = [None] * 4 if grad is None else _gradients(ctx, grad)
        if of_copy and of_copy[0] is not None and ctx.needs_input_grad[0]:
            gradients[0] = of_copy[0] if gradients[0] is None else gradients[0] + of_copy[0]
        return *gradients, None


_apply = torch_api.direct_apply(_Norm)


def _gradients(ctx: Any, grad: Tensor) -> list[Any]:
    (op, choice, norm, fields), saved = ctx.call, ctx.saved_tensors
    wanted, options, passed = ctx.needs_input_grad[:4], Options(*fields), None
    if wanted[3] and not options.activation:
        wanted, passed = (*wanted[:3], False), grad if options.alpha == 1 else options.alpha * grad
    tensors: Sequence[Tensor] | str = []
    if torch.is_grad_enabled() or not torch_api.are_plain(grad, *saved):
        tensors = "this backward pass is itself differentiated or traced"
    elif any(wanted):
        described = (norm, fields, wanted, ctx.bias_dtype)
        tensors = run(f"{op}_backward", choice, prepare.backward, (*saved, grad), described)
    if isinstance(tensors, str):
        tracing.decline(f"{op}_backward", "norm", tensors)
        tensors = _by_autograd(grad, saved, wanted, Norm(*norm), options)
    left = iter(tensors)
    gradients = [next(left) if is_wanted else None for is_wanted in wanted]
    return [*gradients[:3], gradients[3] if passed is None else passed]


def _by_autograd(
    grad: Tensor, saved: Sequence[Any], wanted: Sequence[bool], norm: Norm, options: Options
) -> Sequence[Tensor]:
    """Computes the norm again in PyTorch's own ops, and differentiates those."""

    def forward(*operands: Any) -> Tensor:
        return in_pytorch(operands, saved[4:], norm, options)

    if saved[2] is not None or not wanted[2]:
        return torch_api.gradients_of(forward, saved[:4], wanted, grad)
    # With no activation the bias was not saved, and the residual's gradient is not wanted here.
    shape = _parameter_shape(grad, norm)
    of_bias = grad.float().sum_to_size(shape).reshape(norm.sizes or shape[:1])
    return *torch_api.gradients_of(forward, saved[:4], (*wanted[:2], False, False), grad), of_bias


def _reduced_dims(x: Tensor, norm: Norm) -> list[int]:
    """The dimensions that a layer or RMS norm reduces."""
    count = len(norm.sizes or ())
    first = x.dim() - count if norm.first is None else norm.first % x.dim()
    return list(range(first, first + count))


def _parameter_shape(x: Tensor, norm: Norm) -> tuple[int, ...]:
    """The shape in which a weight or a bias broadcasts against the input."""
    if norm.sizes is None:
        return (x.shape[1], *[1] * (x.dim() - 2))
    return (*norm.sizes, *[1] * (x.dim() - _reduced_dims(x, norm)[-1] - 1))


def in_pytorch(
    operands: Sequence[Any], running: Sequence[Any], norm: Norm, options: Options
) -> Tensor:
    """The norm in elementary ops. It updates no running statistic."""
    x, weight, bias, residual = operands
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    shape = _parameter_shape(x, norm)
    if norm.sizes is not None:
        dims = _reduced_dims(x, norm)
    else:
        dims = [0, *range(2, x.dim())]
        if norm.groups is not None:
            wide, dims = wide.unflatten(1, (norm.groups, -1)), list(range(2, x.dim() + 1))
    if options.frozen:
        mean, variance = (t.reshape(shape).to(wide.dtype) for t in running)
    elif options.centred:
        variance, mean = torch.var_mean(wide, dims, correction=0, keepdim=True)
    else:
        variance, mean = wide.square().mean(dims, keepdim=True), 0
    y = ((wide - mean) * (variance + options.eps).rsqrt()).reshape(x.shape)
    y = y if weight is None else y * weight.reshape(shape)
    y = y if bias is None else y + bias.reshape(shape)
    y = y if residual is None else y + options.alpha * residual
    if options.activation:
        y = getattr(torch.nn.functional, options.activation)(y)
    return y.to(x.dtype)  # type: ignore[no-any-return]
