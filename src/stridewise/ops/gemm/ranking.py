"""Ranks the ways to solve a GEMM."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.errors import Unsupported
from stridewise.core.family import Candidate
from stridewise.core.recipe import Recipe
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import predict, split_k_options
from stridewise.ops.gemm import hopper, pointer
from stridewise.ops.gemm.configs import Tile
from stridewise.ops.gemm.problem import GemmProblem

SOLVERS = {solver.NAME: solver for solver in (hopper, pointer)}


class Config(NamedTuple):
    tile: Tile
    num_splits: int  # split-K


def candidates(problem: GemmProblem, arch: Arch, only_best: bool = False) -> list[Candidate]:
    options = [
        Candidate(
            penalty + predict(cost, tile.blocks_per_sm, work, num_splits, arch),
            name,
            Config(tile, num_splits),
        )
        for name, solver in SOLVERS.items()
        for tile, cost, work in solver.choices(problem, arch)
        for num_splits, penalty in split_k_options(
            work, tile.block_k, arch.num_sms * tile.blocks_per_sm
        )
        if work.blocks * num_splits < 1 << 31 and work.steps < 1 << 30
    ]
    if not options:
        raise Unsupported("the product has too many tiles")
    return [min(options)] if only_best else sorted(options)


def build(problem: GemmProblem, arch: Arch, candidate: Candidate) -> Recipe:
    recipe = Recipe()
    SOLVERS[candidate.solver].build(recipe, problem, arch, *candidate.config)
    return recipe
