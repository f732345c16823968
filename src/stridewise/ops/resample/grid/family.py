"""Sampling on a grid as a family of its own, under the backend choice of `resample`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.core.family import Answer, Candidate, Family, Trial
from stridewise.core.tensors import random_tensor, unexpanded
from stridewise.core.view import alike, resized
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import require_large
from stridewise.ops.resample.family import family as interpolation
from stridewise.ops.resample.grid import solver
from stridewise.ops.resample.grid.problem import GRID_GRAD, GridProblem, Y, describe
from stridewise.ops.resample.grid.solver import Tile


def _sample(problem: GridProblem, x: Tensor, grid: Tensor) -> Tensor:
    return F.grid_sample(x, grid, problem.mode, problem.padding, problem.align_corners)


def make_trial(problem: GridProblem, device: torch.device, on_host: bool = False) -> Trial:
    """The grid has few bits, so that no rounding moves a coordinate across a pixel's edge."""
    generator = torch.Generator(device).manual_seed(0)
    operands = [view and random_tensor(view, generator) for view in problem[:4]]
    x, grid, y = cast(list[Tensor], operands[:3])
    unexpanded(grid).mul_(40).round_().div_(64)
    x, grid, y = [t.to("cpu" if on_host else device, torch.float64) for t in (x, grid, y)]
    if problem.grid_grad is None:
        return Trial(operands, [Answer(Y, _sample(problem, x, grid), 1.0)])
    backward = getattr(torch.ops.aten, f"grid_sampler_{grid.shape[-1]}d_backward")
    _, exact = backward(y, x, grid, *problem.settings, [False, True])
    return Trial(operands, [Answer(GRID_GRAD, exact, 1.0)])


def proxies(
    problem: GridProblem, arch: Arch, candidate: Candidate
) -> Iterator[tuple[GridProblem, Candidate]]:
    tile, (batch, channels, *inputs) = cast(Tile, candidate.config), problem.x.shape
    leading = (alike(batch, 2), alike(channels, min(channels, tile.channels * tile.repeats + 1)))
    outputs = problem.y.shape[2:]
    longest = outputs.index(max(outputs))
    sizes = [alike(n, 70 if dim == longest else 2) for dim, n in enumerate(outputs)]
    grid_shape = (leading[0], *sizes, len(sizes))
    small = problem._replace(
        x=resized(problem.x, (*leading, *[alike(n, 5) for n in inputs])),
        grid=resized(problem.grid, grid_shape),
        y=resized(problem.y, (*leading, *sizes)),
        grid_grad=problem.grid_grad and resized(problem.grid_grad, grid_shape),
    )
    yield small, candidate


def require_gain(problem: GridProblem, arch: Arch, microseconds: float) -> None:
    """In a deterministic run, stock raises for any gradient."""
    if not (problem.grid_grad and torch.are_deterministic_algorithms_enabled()):
        require_large(prod(problem.y.shape), arch)


def vendor_call(problem: GridProblem, trial: Trial) -> Callable[[], object] | None:
    x, grid = cast(list[Tensor], trial.operands[:2])
    return None if problem.grid_grad else lambda: _sample(problem, x, grid)


family = Family(
    name=interpolation.name,
    packages=interpolation.packages,
    solvers={"grid": solver},
    describe=describe,
    proxies=proxies,
    make_trial=make_trial,
    require_gain=require_gain,
    vendor_call=vendor_call,
)
