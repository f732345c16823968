"""What every convolution solver provides."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import prod
from typing import Protocol

from stridewise.core.recipe import Recipe
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Cost, Work
from stridewise.ops.conv.configs import Tile
from stridewise.ops.conv.problem import ConvProblem

Choices = Iterable[tuple[Tile, Cost, Work]]
MayWin = Callable[[float], bool]  # given a lower bound in microseconds: can such a choice win?


def everything(microseconds: float) -> bool:
    return True


def specialist_unsupported_reason(problem: ConvProblem) -> str | None:
    residual = problem.epilogue.residual
    if residual and (residual.strides != problem.result.strides):
        return "the residual's layout is not the output's"
    if problem.w.span >= 1 << 28 or prod(problem.stride) >= 1 << 16:
        return "the filter or its stride is too large"
    if max(map(abs, problem.dilation)) * max(problem.w.shape[2:]) >= 1 << 24:
        return "the dilation is too large"
    return None


def matrix_unsupported_reason(problem: ConvProblem) -> str | None:
    """The same, for a specialist that uses tensor cores."""
    if problem.precision == "fp32":
        return "the tensor cores cannot read these fp32 operands"
    return specialist_unsupported_reason(problem)


class Solver(Protocol):
    """One algorithm: a module with these names."""

    NAME: str

    def choices(self, problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices | str:
        """What each tile would have to do, or why the solver does not apply.

        `may_win` gets stricter as the choices are taken, so the likeliest should come first.
        """

    def build(
        self, recipe: Recipe, problem: ConvProblem, arch: Arch, tile: Tile, num_splits: int
    ) -> None:
        """Add the launches."""


class Specialist(Solver, Protocol):
    """A solver for one class of problems, which lays out the filter by itself."""

    def suits(self, problem: ConvProblem) -> bool:
        """Whether the problem is of that class. Every problem is tested, so keep it quick."""
