"""Convolution in plain PyTorch, one tap at a time. It calls no convolution library."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import prod

import torch
from torch import Tensor

from stridewise.core.family import Answer, Trial
from stridewise.core.tensors import DTYPES, random_tensor
from stridewise.ops.common.activations import finish
from stridewise.ops.conv import problem as slots
from stridewise.ops.conv.problem import BIAS_GRAD, FORWARD, INPUT_GRAD, WEIGHT_GRAD, ConvProblem
from stridewise.ops.conv.stock import add_bias, masked_with_sums


def reference(
    problem: ConvProblem, operands: Sequence[Tensor | None], dtype: torch.dtype
) -> Tensor:
    """The problem's result, computed in `dtype` from the operands in their slots."""
    x, w, y, bias, residual = (t if t is None else t.to(dtype) for t in operands)
    assert w is not None
    assert y is not None
    if problem.direction == BIAS_GRAD:
        return y.sum((0, *range(2, y.dim())))
    assert x is not None
    result = torch.zeros(problem.result.shape, dtype=dtype, device=y.device)
    roles = {FORWARD: (x, w, result), INPUT_GRAD: (result, w, y)}
    x, w, y = roles.get(problem.direction, (x, result, y))
    groups = (problem.groups, -1)
    x, w, y = x.unflatten(1, groups), w.unflatten(0, groups), y.unflatten(1, groups)
    for tap in product(*map(range, problem.w.shape[2:])):
        xs, ys = zip(*(_overlap(problem, axis, t) for axis, t in enumerate(tap)), strict=True)
        x_part, w_part, y_part = x[(..., *xs)], w[(..., *tap)], y[(..., *ys)]
        if w_part.shape[1:] == (1, 1):  # `einsum` is slow on so many tiny matrices
            _add_depthwise(problem.direction, x_part, w_part, y_part)
        elif problem.direction == FORWARD:
            y_part += torch.einsum("ngc...,gkc->ngk...", x_part, w_part)
        elif problem.direction == INPUT_GRAD:
            x_part += torch.einsum("ngk...,gkc->ngc...", y_part, w_part)
        else:
            w_part += torch.einsum("ngkp,ngcp->gkc", y_part.flatten(3), x_part.flatten(3))
    if bias is not None:
        result = add_bias(result, bias)
    epilogue = problem.epilogue
    return finish(result, residual, float(epilogue.alpha), epilogue.activation, epilogue.slope)


def _add_depthwise(direction: str, x: Tensor, w: Tensor, y: Tensor) -> None:
    w = w.view(-1, *[1] * (x.dim() - 2))
    if direction == WEIGHT_GRAD:
        w += (x * y).sum_to_size(w.shape)
    elif direction == FORWARD:
        y.addcmul_(x, w)
    else:
        x.addcmul_(y, w)


def _overlap(problem: ConvProblem, axis: int, tap: int) -> tuple[slice, slice]:
    """The elements of x and y that one tap joins along one axis."""
    stride, start = problem.stride[axis], tap * problem.dilation[axis] - problem.padding[axis]
    first = max(0, -(start // stride))
    last = min(problem.y.shape[axis + 2] - 1, (problem.x.shape[axis + 2] - 1 - start) // stride)
    if last < first:
        return slice(0), slice(0)
    return slice(start + first * stride, start + last * stride + 1, stride), slice(first, last + 1)


def make_trial(problem: ConvProblem, device: torch.device, on_host: bool = False) -> Trial:
    """Random operands and their reference result. One factor is scaled so that each sum is near 1,
    as the bias and the residual are."""
    generator = torch.Generator(device).manual_seed(0)
    views = (problem.x, problem.w, problem.y, problem.epilogue.bias, problem.epilogue.residual)
    if problem.direction in (WEIGHT_GRAD, BIAS_GRAD):
        terms = prod(problem.y.shape) / problem.y.shape[1]
        scales = (1, 1, terms**-0.5, 1, 1)
    else:
        # A strided dgrad leaves some results zero, and any other has a term for each channel.
        terms = max(problem.flops / 2 / prod(problem.result.shape), problem.filter.shape[1])
        scales = (1, terms**-0.5, 1, 1, 1)
    operands = [v and random_tensor(v, generator, s) for v, s in zip(views, scales, strict=True)]
    # A product of 16-bit numbers is exact in fp32, even if the user lets matmul use TF32.
    dtype = torch.float64 if on_host or problem.precision == "fp32" else torch.float32
    inputs = [t.cpu() if on_host and t is not None else t for t in operands]
    with torch.autocast(device.type, enabled=False):
        exact = reference(problem, inputs, dtype)
    answers = [Answer(problem.result.slot, exact, 1.0)]
    if problem.moments:  # of the rounded result, which is what a norm reads
        samples, groups = problem.moments
        rounded = exact.to(DTYPES[problem.result.dtype]).double()
        grouped = rounded.view(samples, len(exact) // samples, groups, -1)
        variance, mean = torch.var_mean(grouped, (1, 3), correction=0)
        operands += [torch.empty(samples, groups, dtype=torch.float32, device=device) for _ in "mv"]
        answers += [Answer(slots.MEAN, mean, 1.0), Answer(slots.VARIANCE, variance, 1.0)]
    if norm := problem.norm:
        mean, rstd, given, output = (
            random_tensor(v, generator) for v in (norm.mean, norm.rstd, *norm[:2])
        )
        sums = torch.empty(2, len(mean), dtype=torch.float32, device=device)
        operands += [mean, rstd, given, output, sums]
        wide = [t.to(exact.device, dtype) for t in (output, given, mean, rstd)]
        grad, totals = masked_with_sums(exact, *wide, norm.slope)  # type: ignore[call-arg, arg-type]
        # Each term of a sum is rounded twice, and the errors add up as a random walk.
        walk = (exact.numel() / len(mean)) ** 0.5
        slack = (
            4
            * walk
            * max(torch.finfo(given.dtype).eps, 2**-10 * problem.tf32)
            * (1 + wide[2].abs())
            * (1 + wide[3].abs())
        )
        answers = [
            Answer(problem.result.slot, grad, 1.0),
            Answer(slots.NORM_SUMS, totals, walk, slack),
        ]
    return Trial(operands, answers, problem.tf32)
