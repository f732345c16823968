"""The interpolations that the benchmark and the self-test run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.device.arch import INTERPRETER, Arch
from stridewise.ops.common.case import LAYOUTS, Case, Job, TimedPass, operand
from stridewise.ops.gather import cases
from stridewise.ops.resample.grid.operator import GRID_SAMPLE, GridArgs
from stridewise.ops.resample.operator import INTERPOLATE, InterpolateArgs
from stridewise.runtime.dispatch.operator import Task
from stridewise.runtime.handle import Handle


class InterpolateCase(NamedTuple):
    name: str
    mode: str
    input: tuple[int, ...]
    size: tuple[int, ...]
    family: str = "resample"
    layouts: tuple[str, ...] = LAYOUTS
    passes: tuple[str, ...] = ("fwd", "train")

    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(x, self.size, mode=self.mode)

    def tasks(
        self, layout: str, which: str, dtype: str = "bf16", arch: Arch = INTERPRETER
    ) -> Sequence[Task]:
        x, grad = cases.operands(self.forward, self.input, layout, dtype, "meta")
        scales = [0.0] * len(self.size)
        forward = InterpolateArgs(x, self.mode, self.size, False, scales, layout == "last")
        passes = [forward, INTERPOLATE.save(forward, [])._replace(x=grad)][: 1 + (which == "train")]
        return [task for args in passes for task in INTERPOLATE.describe(args, arch).tasks]

    def timed_pass(self, layout: str, which: str, dtype: str, on: Handle) -> TimedPass:
        x, grad = cases.operands(self.forward, self.input, layout, dtype, on.device)
        return cases.timed_pass(self.forward, x, grad, which)


class GridCase(NamedTuple):
    """A rotation by a small angle, as in augmentation and registration."""

    name: str
    input: tuple[int, ...]
    family: str = "resample"
    layouts: tuple[str, ...] = LAYOUTS
    passes: tuple[str, ...] = ("fwd", "train")

    def _grid(self, x: Tensor) -> Tensor:
        turn = torch.tensor([[0.9, 0.2, 0.0], [-0.2, 0.9, 0.0]], device=x.device)
        return F.affine_grid(turn.expand(len(x), 2, 3), list(x.shape), False).to(x.dtype)

    def tasks(
        self, layout: str, which: str, dtype: str = "bf16", arch: Arch = INTERPRETER
    ) -> Sequence[Task]:
        x = operand(self.input, layout, dtype, "meta")
        args = GridArgs(x, x.new_empty(len(x), *x.shape[2:], 2), 0, 0, False, layout == "last")
        passes = [args, args._replace(grad=x)][: 1 + (which == "train")]
        return [task for each in passes for task in GRID_SAMPLE.describe(each, arch).tasks]

    def timed_pass(self, layout: str, which: str, dtype: str, on: Handle) -> TimedPass:
        """Training takes the grid's gradient alone."""
        x, grad = (operand(self.input, layout, dtype, on.device) for _ in range(2))
        grid = self._grid(x)
        timed = cases.timed_pass(
            lambda grid: F.grid_sample(x.to(grid.dtype), grid, align_corners=False),
            grid,
            grad,
            which,
        )
        return timed._replace(nbytes=timed.nbytes + x.nbytes * (1 + (which == "train")))


BENCHMARK: list[Case] = [
    InterpolateCase("bilinear.logits", "bilinear", (8, 21, 65, 65), (520, 520)),
    InterpolateCase("bilinear.x2", "bilinear", (16, 256, 64, 64), (128, 128)),
    InterpolateCase("trilinear.x2", "trilinear", (1, 32, 80, 80, 64), (160, 160, 128)),
    InterpolateCase("bicubic.x4", "bicubic", (16, 3, 256, 256), (1024, 1024)),
    GridCase("grid_sample", (8, 64, 256, 256)),
]
SELF_TEST = [
    Job(InterpolateCase("", "bilinear", (2, 8, 9, 10), (20, 24)), "first", "train"),
    Job(GridCase("", (2, 8, 9, 10)), "last", "train"),
]
