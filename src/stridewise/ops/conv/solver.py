"""What every convolution solver provides."""

from __future__ import annotations

from typing import Protocol

from stridewise.ops.conv.costs import Cost, Work
from stridewise.ops.conv.geometry import Gather
from stridewise.ops.conv.problem import ConvProblem
from stridewise.ops.conv.tiles import Tile
from stridewise.runtime.arch import Arch
from stridewise.runtime.recipe import Recipe

Choices = list[tuple[Tile, Cost, Work]]


class Solver(Protocol):
    """One algorithm: a module with these names."""

    NAME: str

    def choices(
        self, problem: ConvProblem, gather: Gather, arch: Arch, ceiling: float
    ) -> Choices | str:
        """What each tile would have to do, or why the solver does not apply.

        It may leave out what cannot take under `ceiling` microseconds.
        """

    def build(
        self, recipe: Recipe, problem: ConvProblem, arch: Arch, tile: Tile, parts: int
    ) -> None:
        """Add the launches."""
