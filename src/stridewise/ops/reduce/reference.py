"""The reductions in plain PyTorch, in float64, and as stock would run them."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import cast

import torch
from torch import Tensor

from stridewise.core.family import Answer, Trial
from stridewise.ops.reduce.arguments import OTHER, VALUE, Options, X, Y
from stridewise.ops.reduce.engine.problem import Problem
from stridewise.ops.reduce.engine.trials import as_rows, random_operands, stored, total, widened
from stridewise.ops.reduce.formulas import ELEMENTWISE_OUTPUT, VECTOR_NORMS


def _reduce(problem: Problem, x: Tensor, dim: int | list[int]) -> tuple[Tensor, Tensor | None]:
    op, (order, correction) = problem.op, cast(Options, problem.options)
    if op in ("var", "std"):
        return getattr(torch, f"{op}_mean")(x, dim, correction=correction)  # type: ignore[no-any-return]
    if op == "vector_norm":
        return torch.linalg.vector_norm(x, order, dim), None
    results = getattr(torch, op)(x, dim)
    return (results.values, results.indices) if op in ("max", "min") else (results, None)


def _elementwise_output(problem: Problem, x: Tensor, y: Tensor | None) -> Tensor:
    reduced = problem.reduced
    if y is None:
        logs = x - total(x.exp(), reduced).log()  # test inputs are too small to overflow
        return logs.exp() if problem.op == "softmax" else logs
    if problem.op == "softmax_backward":
        return y * (x - total(x * y, reduced))
    return x - y.exp() * total(x, reduced)


def proxy_options(options: Options) -> Options:
    order = options.order if options.order in VECTOR_NORMS else 3.0
    return Options(order, min(options.correction, 0.5))


def make_trial(problem: Problem, device: torch.device, on_host: bool = False) -> Trial:
    operands = random_operands(problem, device)
    if (output := operands[Y]) is not None:  # about as large as a softmax's
        probabilities = stored(output).abs_().add_(0.5).div_(problem.count)
        if problem.op == "log_softmax_backward":
            probabilities.clamp_(min=1e-7).log_()
    x, y = widened(operands[:VALUE], on_host)
    assert x is not None
    if problem.op in ELEMENTWISE_OUTPUT:
        typical = {"softmax": 0.0, "softmax_backward": 1 / problem.count}.get(problem.op, 1.0)
        return Trial(operands, [Answer(VALUE, _elementwise_output(problem, x, y), typical)])
    kept = [1 if reduced else n for n, reduced in zip(x.shape, problem.reduced, strict=True)]
    typical = {"sum": problem.count**0.5, "mean": problem.count**-0.5}.get(problem.op, 0.0)
    results = _reduce(problem, as_rows(x, problem.reduced), -1)
    answers = []
    for slot, exact, size in zip((VALUE, OTHER), results, (typical, 1.0), strict=True):
        if (result := operands[slot]) is not None and exact is not None:
            operands[slot] = stored(result)
            answers.append(Answer(slot, exact.reshape(kept), size))
    return Trial(operands, answers)


def vendor_call(problem: Problem, trial: Trial) -> Callable[[], object] | None:
    x, y = trial.operands[X], trial.operands[Y]
    dims = [dim for dim, reduced in enumerate(problem.reduced) if reduced]
    assert x is not None
    if not dims or prod(x.shape) == 1:
        return None
    if problem.op in ELEMENTWISE_OUTPUT and y is None:
        return lambda: getattr(torch, problem.op)(x, dims[0])
    if problem.op in ELEMENTWISE_OUTPUT:
        return lambda: getattr(torch.ops.aten, f"_{problem.op}_data")(x, y, dims[0], x.dtype)
    if problem.op in ("max", "min") and len(dims) > 1:
        return getattr(x, f"arg{problem.op}")  # type: ignore[no-any-return]
    return lambda: _reduce(problem, x, dims if len(dims) > 1 else dims[0])
