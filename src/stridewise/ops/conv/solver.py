"""What every convolution solver provides, and the splitting of sums that they share."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Protocol

from stridewise.ops.conv.problem import ConvProblem
from stridewise.ops.conv.tiles import Cost, Tile, Work, memory_time, predict
from stridewise.runtime.arch import Arch
from stridewise.runtime.recipe import WORKSPACE_LIMIT, Recipe
from stridewise.runtime.view import cdiv

FINISH_US = 3.5  # the launch that adds up the parts


class Solver(Protocol):
    """One algorithm: a module with these names."""

    NAME: str

    def obstacle(self, problem: ConvProblem, arch: Arch) -> str | None:
        """Why the solver does not apply, if it does not."""

    def choices(self, problem: ConvProblem, arch: Arch) -> Iterator[tuple[float, Tile, int]]:
        """(Predicted microseconds, tile, parts of the sum), in any order."""

    def build(
        self, recipe: Recipe, problem: ConvProblem, arch: Arch, tile: Tile, parts: int
    ) -> None:
        """Add the launches."""


def splits(
    problem: ConvProblem, arch: Arch, tile: Tile, cost: Cost, work: Work
) -> Iterator[tuple[float, Tile, int]]:
    """The sum whole, and cut into as many parts as fill one or more waves of blocks."""
    yield predict(cost, tile.resident, work, arch.units), tile, 1
    if work.blocks >= 4 * arch.units or work.steps < 4:
        return
    part_bytes, steps, seen = 4 * prod(problem.result.shape), int(work.steps), 1
    most = min(steps // 2, WORKSPACE_LIMIT // part_bytes)
    for waves in (0.25, 0.5, 1, 2, 3, 4, 6):
        wanted = min(most, int(waves * arch.units) // work.blocks)
        if wanted <= seen:
            continue
        seen, part_steps = wanted, cdiv(steps, wanted)
        parts = cdiv(steps, part_steps)
        part = Work(work.blocks * parts, part_steps, work.nbytes, work.drag)
        finish = FINISH_US + memory_time(parts * part_bytes, arch.units)
        yield predict(cost, tile.resident, part, arch.units) + finish, tile, parts
