"""The passes as a family of their own, under the backend choice of `norm`, with their reference."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from stridewise.core.family import Answer, Trial
from stridewise.ops.norm import arguments as slots
from stridewise.ops.norm.arguments import Options
from stridewise.ops.norm.family import family as norms
from stridewise.ops.norm.reference import proxy_options
from stridewise.ops.norm.sync import formulas as sync
from stridewise.ops.reduce.engine import program, proxy
from stridewise.ops.reduce.engine.problem import Problem
from stridewise.ops.reduce.engine.trials import random_operands, stored, total, widened


def _expected(problem: Problem, values: dict[int, Tensor]) -> dict[int, Tensor]:
    x, reduced = values[slots.X], problem.reduced
    if problem.op == sync.COUNT:
        return {sync.OWN_COUNT: total(x, reduced)}
    if problem.op == sync.STATS:
        mean = total(x, reduced) / problem.count
        variance = total((x - mean).square(), reduced) / problem.count
        rstd = (variance + float(cast(Options, problem.options).eps)).rsqrt()
        return {slots.SAVED_MEAN: mean, slots.SAVED_RSTD: rstd}
    centred, rstd = x - values[slots.MEAN], values[slots.VAR_OR_RSTD]
    scale = rstd * values.get(slots.WEIGHT, 1.0)
    if problem.op == sync.OUTPUT:
        return {slots.Y: centred * scale + values.get(slots.BIAS, 0.0)}
    grad = values[slots.GRAD]
    if problem.op == sync.GRADIENT:
        sums = values[sync.ALL_DY] + centred * rstd.square() * values[sync.ALL_DY_XMU]
        return {slots.DX: (grad - sums / values[sync.ALL_COUNT]) * scale}
    dy, dy_xmu = total(grad, reduced), total(grad * centred, reduced)
    parameters = {slots.D_WEIGHT: dy_xmu * stored(rstd), slots.D_BIAS: dy}
    return {sync.SUM_DY: dy, sync.SUM_DY_XMU: dy_xmu, **parameters}


def make_trial(problem: Problem, device: torch.device, on_host: bool = False) -> Trial:
    operands = random_operands(problem, device)
    if problem.op == sync.COUNT:
        stored(cast(Tensor, operands[slots.X])).fill_(7)
    for positive in (operands[slots.VAR_OR_RSTD], *operands[sync.ALL_COUNT :]):
        if positive is not None:
            stored(positive).abs_().clamp_(0.5, 2)
    values = {slot: t for slot, t in enumerate(widened(operands, on_host)) if t is not None}
    typical, answers = problem.count**0.5 if problem.op == sync.SUMS else 1.0, []
    for slot, exact in _expected(problem, values).items():
        if (result := operands[slot]) is not None:
            operands[slot] = stored(result)
            answers.append(Answer(slot, exact, typical))
    return Trial(operands, answers)


family = replace(
    norms,
    solvers=program.solvers(sync.arrange),
    proxies=partial(proxy.proxies, sync.arrange, proxy_options),
    make_trial=make_trial,
)
