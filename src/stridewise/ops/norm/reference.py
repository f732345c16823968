"""The norms in plain PyTorch, in float64."""

from __future__ import annotations

from math import prod
from typing import cast

import torch
from torch import Tensor

from stridewise.core.family import Answer, Trial
from stridewise.ops.common.activations import ACTIVATIONS, finish
from stridewise.ops.norm import arguments as slots
from stridewise.ops.norm.arguments import FORWARD, Options
from stridewise.ops.reduce.engine.problem import Problem
from stridewise.ops.reduce.engine.trials import random_operands, stored, total, widened

_Values = dict[int, Tensor]  # the inputs that are present, by slot

# Nearer to a kink than this, rounding may decide which side of it an input is on.
_KINK_MARGIN = 1e-3


def _before_activation(options: Options, values: _Values, normed: Tensor) -> Tensor:
    weight, bias, residual = map(values.get, (slots.WEIGHT, slots.BIAS, slots.RESIDUAL))
    normed = normed if weight is None else normed * weight
    normed = normed if bias is None else normed + bias
    return normed if residual is None else normed + float(options.alpha) * residual


def _forward(problem: Problem, values: _Values) -> dict[int, tuple[Tensor, float]]:
    options, count, x = cast(Options, problem.options), problem.count, values[slots.X]
    if options.frozen:
        mean, variance = stored(values[slots.MEAN]), stored(values[slots.VAR_OR_RSTD])
    elif slots.KNOWN_MEAN in values:
        mean, variance = stored(values[slots.KNOWN_MEAN]), stored(values[slots.KNOWN_VARIANCE])
    else:
        mean = total(x, problem.reduced) / count * options.centred
        variance = total((x - mean).square(), problem.reduced) / count
    rstd = (variance + float(options.eps)).rsqrt()
    before = _before_activation(options, values, (x - mean) * rstd)
    y = finish(before, activation=options.activation, slope=options.slope)
    expected = {slots.Y: (y, 1.0), slots.SAVED_MEAN: (mean, 1.0), slots.SAVED_RSTD: (rstd, 0.0)}
    expected[slots.X_COPY] = x, 0.0
    if slots.MEAN in values:
        unbiased = variance * count / max(count - 1, 1)
        old_mean, old_variance = stored(values[slots.MEAN]), stored(values[slots.VAR_OR_RSTD])
        expected[slots.NEW_MEAN] = old_mean.lerp(mean, float(options.momentum)), 1.0
        expected[slots.NEW_VARIANCE] = old_variance.lerp(unbiased, float(options.momentum)), 1.0
    return expected


def _backward(problem: Problem, values: _Values, grad: Tensor) -> dict[int, tuple[Tensor, float]]:
    """Also zeroes the test input `grad` wherever the activation's input is near a kink."""
    options, reduced = cast(Options, problem.options), problem.reduced
    weight, rstd = values.get(slots.WEIGHT), values[slots.VAR_OR_RSTD]
    rstd = (rstd + float(options.eps)).rsqrt() if options.frozen else rstd
    normed = (values[slots.X] - (values[slots.MEAN] if options.centred else 0)) * rstd
    g = values[slots.GRAD]
    if options.activation:
        before = _before_activation(options, values, normed)
        before = values[slots.RESIDUAL] if options.from_output else before
        activation = ACTIVATIONS[options.activation]
        for kink in activation.kinks:
            _zero_where((before - kink).abs() < _KINK_MARGIN, g, grad)
        g = activation.backward(g, before, options.slope)
    dx = weighted = g if weight is None else g * weight
    if not options.frozen:
        mean = total(weighted, reduced) * options.centred + normed * total(
            weighted * normed, reduced
        )
        if slots.KNOWN_MEAN in values:
            mean = values[slots.KNOWN_VARIANCE] + normed * values[slots.KNOWN_MEAN]
            mean = mean if weight is None else mean * weight
        dx = weighted - mean / problem.count
        if options.centred and problem.count == 1:  # a real mean equals x; a test's is random
            dx = torch.zeros_like(dx)
    expected = {slots.DX: (dx * rstd, 1.0), slots.D_RESIDUAL: (float(options.alpha) * g, 0.0)}
    for slot, terms in ((slots.D_WEIGHT, g * normed), (slots.D_BIAS, g)):
        if view := problem.operands[slot]:
            sums = total(terms, [stride == 0 for stride in view.strides])
            if slots.KNOWN_MEAN in values:
                sums = stored(values[slots.KNOWN_MEAN + slot - slots.D_WEIGHT])
            expected[slot] = sums, (prod(view.shape) / sums.numel()) ** 0.5
    return expected


def _zero_where(mask: Tensor, *gradients: Tensor) -> None:
    """An element of a broadcast gradient is zeroed if the mask holds at any of its places."""
    for gradient in gradients:
        hits = total(mask, [stride == 0 for stride in gradient.stride()])
        stored(gradient).masked_fill_(hits.to(gradient.device, torch.bool), 0)


def proxy_options(options: Options) -> Options:
    """Run-time values that are large enough for a kernel that misreads one to fail its check."""
    # A ReLU after an unscaled residual has launches of its own, which the proxy must keep.
    alpha = 1.0 if (options.activation, options.alpha) == ("relu", 1) else 0.5
    return options._replace(eps=1e-3, momentum=0.3, alpha=alpha, slope=0.2)


def make_trial(problem: Problem, device: torch.device, on_host: bool = False) -> Trial:
    operands = random_operands(problem, device)
    for var_or_rstd in (operands[slots.VAR_OR_RSTD], *operands[slots.KNOWN_VARIANCE :]):
        if var_or_rstd is not None:
            stored(var_or_rstd).abs_().clamp_(0.5, 2)
    if problem.op != FORWARD:  # as large as real sums, so that a kernel that misreads one fails
        for known in operands[slots.KNOWN_MEAN :]:
            stored(cast(Tensor, known)).mul_(problem.count)
    read = [None if slots.Y <= slot < slots.SLOTS else t for slot, t in enumerate(operands)]
    values = {slot: t for slot, t in enumerate(widened(read, on_host)) if t is not None}
    grad = operands[slots.GRAD]
    assert (problem.op == FORWARD) == (grad is None)
    expected = _forward(problem, values) if grad is None else _backward(problem, values, grad)
    answers = []
    for slot, (exact, typical) in expected.items():
        if (result := operands[slot]) is not None:
            operands[slot] = stored(result)
            answers.append(Answer(slot, exact, typical))
    return Trial(operands, answers)
