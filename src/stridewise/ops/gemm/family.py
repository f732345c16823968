"""The family of matrix products, as the runtime sees it."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.ops.gemm import hopper, pointer
from stridewise.ops.gemm.problem import GemmProblem, describe
from stridewise.ops.gemm.reference import make_trial, miniatures, vendor_call
from stridewise.ops.gemm.tiles import Tile
from stridewise.ops.gemm.vendor_cost import leave_to_vendor
from stridewise.ops.gemm.vendor_cost import vendor_is_trusted as vendor_is_on
from stridewise.ops.shared.costs import predict, splits
from stridewise.runtime.arch import Arch
from stridewise.runtime.family import Candidate, Unsupported
from stridewise.runtime.recipe import Recipe

NAME = "gemm"
KERNEL_PACKAGES: tuple[str, ...] = tuple(
    f"stridewise.ops.{package}" for package in ("gemm", "layout", "shared")
)
SOLVERS = {solver.NAME: solver for solver in (hopper, pointer)}


class Config(NamedTuple):
    tile: Tile
    parts: int


def candidates(problem: GemmProblem, arch: Arch, only_best: bool = False) -> list[Candidate]:
    found = [
        Candidate(
            penalty + predict(cost, tile.resident, work, parts, arch.units),
            name,
            Config(tile, parts),
        )
        for name, solver in SOLVERS.items()
        for tile, cost, work in solver.choices(problem, arch)
        for parts, penalty in splits(work, tile.depth, arch.units * tile.resident)
        if work.blocks * parts < 1 << 31 and work.steps < 1 << 30
    ]
    if not found:
        raise Unsupported("the product has too many tiles")
    return [min(found)] if only_best else sorted(found)


def build(problem: GemmProblem, arch: Arch, candidate: Candidate) -> Recipe:
    recipe = Recipe()
    SOLVERS[candidate.solver].build(recipe, problem, arch, *candidate.config)
    return recipe


__all__ = ["describe", "leave_to_vendor", "make_trial", "miniatures", "vendor_call", "vendor_is_on"]
