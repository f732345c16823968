"""What every convolution solver provides."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Protocol

from stridewise.ops.conv.costs import Cost, Work
from stridewise.ops.conv.problem import ConvProblem
from stridewise.ops.conv.tiles import Tile
from stridewise.runtime.arch import Arch
from stridewise.runtime.recipe import Recipe

Choices = Iterable[tuple[Tile, Cost, Work]]
MayWin = Callable[[float], bool]  # whether something that takes at least so long is still wanted


def everything(microseconds: float) -> bool:
    return True


class Solver(Protocol):
    """One algorithm: a module with these names."""

    NAME: str

    def choices(self, problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices | str:
        """What each tile would have to do, or why the solver does not apply.

        `may_win` gets stricter as the choices are taken, so the likeliest should come first.
        """

    def build(
        self, recipe: Recipe, problem: ConvProblem, arch: Arch, tile: Tile, parts: int
    ) -> None:
        """Add the launches."""
