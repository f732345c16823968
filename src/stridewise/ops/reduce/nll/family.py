"""The loss as a family of its own, under the backend choice of `reduce`."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import cast

import torch
from torch import Tensor

from stridewise.core.family import Answer, Candidate, Family, Trial
from stridewise.core.tensors import random_tensor, unexpanded
from stridewise.core.view import alike, resized
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import require_large
from stridewise.ops.reduce.family import family as reductions
from stridewise.ops.reduce.nll import solver
from stridewise.ops.reduce.nll.problem import (
    LOSS,
    MAP,
    TARGET,
    TOTAL_WEIGHT,
    WEIGHT,
    NllProblem,
    describe,
)

_IGNORED = -100
_POSITIONS = 2500  # of a proxy problem: several blocks and a ragged one


def shares(target: Tensor, weight: Tensor | None, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Each position's class, as an index along a class axis, and its weight. Those that are ignored
    have class 0 and no weight."""
    counts = target != ignore_index
    classes = target.where(counts, 0)
    return classes.unsqueeze(1), counts if weight is None else weight[classes].where(counts, 0)


def make_trial(problem: NllProblem, device: torch.device, on_host: bool = False) -> Trial:
    generator = torch.Generator(device).manual_seed(0)
    operands = [view and random_tensor(view, generator) for view in problem[:5]]
    target, weight = unexpanded(cast(Tensor, operands[TARGET])), operands[WEIGHT]
    target.random_(-1, problem.map.shape[1], generator=generator)
    target.masked_fill_(target < 0, problem.ignore_index)[(0,) * target.dim()] = 0
    for positive in (weight, operands[TOTAL_WEIGHT]):
        if positive is not None:
            unexpanded(positive).abs_().add_(0.5)
    scores, grad, total = [cast(Tensor, operands[i]).double() for i in (MAP, LOSS, TOTAL_WEIGHT)]
    weight = None if weight is None else weight.double()
    classes, weights = shares(target.expand(problem.target.shape), weight, problem.ignore_index)
    if problem.backward:
        values = -(weights * grad) / (total if problem.reduction == "mean" else 1)
        exact = scores.new_zeros(scores.shape).scatter_(1, classes, values.unsqueeze(1))
        return Trial(operands, [Answer(MAP, exact)])
    loss, total = -(scores.gather(1, classes).squeeze(1) * weights), weights.double().sum()
    if problem.reduction == "none":
        return Trial(operands, [Answer(LOSS, loss), Answer(TOTAL_WEIGHT, total * 0)])
    count = total if problem.reduction == "mean" else 1
    typical = float(loss.norm() / count)
    return Trial(operands, [Answer(LOSS, loss.sum() / count, typical), Answer(TOTAL_WEIGHT, total)])


def proxies(
    problem: NllProblem, arch: Arch, candidate: Candidate
) -> Iterator[tuple[NllProblem, Candidate]]:
    classes, real = problem.map.shape[1], problem.target.shape
    classes, sizes = alike(classes, min(classes, 33)), [alike(n, 2) for n in real]
    longest = real.index(max(real))
    sizes[longest] = alike(real[longest], _POSITIONS * sizes[longest] // prod(sizes))
    small = problem._replace(
        map=resized(problem.map, (sizes[0], classes, *sizes[1:])),
        target=resized(problem.target, sizes),
        weight=problem.weight and resized(problem.weight, (classes,)),
        loss=resized(problem.loss, sizes) if problem.loss.shape else problem.loss,
        ignore_index=_IGNORED,
    )
    yield small, candidate


def require_gain(problem: NllProblem, arch: Arch, microseconds: float) -> None:
    """Stock adds atomically, and so raises in a deterministic run."""
    if problem.backward or not torch.are_deterministic_algorithms_enabled():
        require_large(prod(problem.map.shape), arch)


family = Family(
    name=reductions.name,
    packages=reductions.packages,
    solvers={"nll": solver},
    describe=describe,
    proxies=proxies,
    make_trial=make_trial,
    require_gain=require_gain,
)
