"""Elementwise ops in PyTorch's own, and small problems to check their kernels on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from stridewise.core.family import Answer, Candidate, Trial
from stridewise.core.tensors import DTYPES, random_tensor, unexpanded
from stridewise.core.view import alike, resized
from stridewise.device.arch import Arch
from stridewise.ops.common.activations import ACTIVATIONS
from stridewise.ops.pointwise.problem import RESULT, Problem
from stridewise.ops.pointwise.solver import transposed_dim

_MIN_ELEMENTS = 10_000  # of a proxy problem: several tiles and a ragged one


def evaluate(problem: Problem, inputs: Sequence[Tensor]) -> Tensor:
    if problem.op not in ACTIVATIONS:
        return inputs[0] if problem.op == "copy" else getattr(torch, problem.op)(*inputs)  # type: ignore[no-any-return]
    activation, slope = ACTIVATIONS[problem.op], float(problem.slope)
    if problem.gated:
        return activation.forward(inputs[0], slope) * inputs[1]
    if len(inputs) == 1:
        return activation.forward(inputs[0], slope)
    return activation.backward(inputs[1], inputs[0], slope)


def make_trial(problem: Problem, device: torch.device, on_host: bool = False) -> Trial:
    generator = torch.Generator(device).manual_seed(0)
    operands = [random_tensor(view, generator) for view in problem.views]
    if problem.op == "div":  # 16-bit random values hold zeros, and no result can match 0 / 0
        divisors = unexpanded(operands[2])
        divisors.masked_fill_(divisors == 0, 1)
    common = DTYPES[problem.common]
    exact = evaluate(problem, [tensor.to(common).double() for tensor in operands[1:]])
    slack = exact.abs() * torch.finfo(common).eps * (problem.common != problem.result.dtype)
    return Trial([*operands], [Answer(RESULT, exact, slack=slack)])


def proxies(
    problem: Problem, arch: Arch, candidate: Candidate
) -> Iterator[tuple[Problem, Candidate]]:
    real, closest = problem.result.shape, transposed_dim(problem)
    for row in (70, 130):
        shape, room = list(real), _MIN_ELEMENTS
        for dim in sorted(range(len(real)), key=real.__getitem__):
            wanted = row if dim in (closest, len(real) - 1) else 2
            is_longest = real[dim] == max(real)
            shape[dim] = min(real[dim], alike(real[dim], max(wanted, room * is_longest)))
            room //= shape[dim]
        yield problem._replace(views=tuple([resized(v, shape) for v in problem.views])), candidate


def vendor_call(problem: Problem, trial: Trial) -> Callable[[], object]:
    result, *inputs = cast(list[Tensor], trial.operands)
    if problem.op == "copy":
        return lambda: result.copy_(inputs[0])
    return lambda: evaluate(problem, inputs)
