"""One pass of `grid_sample`, described without tensors."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.view import View

X, GRID, Y, GRID_GRAD = range(4)

# By ATen's numbers.
MODES = ("bilinear", "nearest", "bicubic")
PADDINGS = ("zeros", "border", "reflection")


class GridProblem(NamedTuple):
    x: View
    grid: View
    y: View  # in the backward pass, its gradient
    grid_grad: View | None  # the backward pass's result
    mode: str
    padding: str
    align_corners: bool

    @property
    def settings(self) -> tuple[int, int, bool]:
        """As ATen takes them."""
        return MODES.index(self.mode), PADDINGS.index(self.padding), self.align_corners

    @property
    def taps_per_axis(self) -> int:
        return {"nearest": 1, "bilinear": 2, "bicubic": 4}[self.mode]


def describe(problem: GridProblem) -> str:
    x, y = ("x".join(map(str, view.shape)) for view in (problem.x, problem.y))
    op = "grid_sample_backward" if problem.grid_grad else "grid_sample"
    return f"{op} {problem.x.dtype} {x} to {y} {problem.mode} {problem.padding}"
