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

# The matrix units truncate as they accumulate. Over 130,000 terms that costs an H100 as much as
# rounding to bf16 does, so a longer sum than this is split, unless there is no memory for it.
_LONGEST_SUM = 49_152
_LAST_RESORT = 1e12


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
    part_bytes, steps = 4 * prod(problem.result.shape), int(work.steps)
    most = min(steps // 2, WORKSPACE_LIMIT // part_bytes)
    least = min(most, cdiv(steps * tile.depth, _LONGEST_SUM))
    yield (
        predict(cost, tile.resident, work, arch.units) + (_LAST_RESORT if least > 1 else 0),
        tile,
        1,
    )
    if least <= 1 and (work.blocks >= 4 * arch.units or most < 2):
        return
    spent, seen = (least * work.blocks - 1) // arch.units if least > 1 else 0, max(1, least - 1)
    for waves in (0.25, 0.5, 1, 2, 3, 4, 6):
        wanted = min(most, int((spent + waves) * arch.units) // work.blocks)
        if wanted <= seen:
            continue
        seen, part_steps = wanted, cdiv(steps, wanted)
        parts = cdiv(steps, part_steps)
        part = Work(work.blocks * parts, part_steps, work.nbytes, work.drag)
        finish = FINISH_US + memory_time(parts * part_bytes, arch.units)
        yield predict(cost, tile.resident, part, arch.units) + finish, tile, parts
