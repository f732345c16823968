"""The paddings and upsamplings that the benchmark and the self-test run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.core.tensors import view_of
from stridewise.device.arch import INTERPRETER, Arch
from stridewise.ops.common.case import (
    LAYOUTS,
    Device,
    Job,
    Probe,
    TimedPass,
    backward_step,
    operand,
)
from stridewise.ops.layout import repack_family
from stridewise.ops.layout.operator import PAD, UPSAMPLE, PadArgs, UpsampleArgs
from stridewise.runtime.dispatch.operator import Task
from stridewise.runtime.handle import Handle


class LayoutCase(NamedTuple):
    name: str
    mode: str  # of `interpolate` or of `pad`
    input: tuple[int, ...]
    amounts: tuple[float, ...]  # the scale factors, or the padding
    family: str = "layout"
    layouts: tuple[str, ...] = LAYOUTS
    passes: tuple[str, ...] = ("fwd", "dgrad")

    @property
    def padding(self) -> tuple[int, ...]:
        return tuple(map(int, self.amounts))

    def forward(self, x: Tensor) -> Tensor:
        if self.mode.startswith("nearest"):
            return F.interpolate(x, scale_factor=self.amounts, mode=self.mode)
        return F.pad(x, self.padding, self.mode)

    def operands(self, layout: str, dtype: str, device: Device) -> list[Tensor]:
        """The input, and a gradient of the output."""
        output = self.forward(torch.empty(self.input, device="meta")).shape
        return [operand(shape, layout, dtype, device) for shape in (self.input, output)]

    def tasks(
        self, layout: str, which: str, dtype: str = "bf16", arch: Arch = INTERPRETER
    ) -> Sequence[Task]:
        (x, grad), keep = self.operands(layout, dtype, "meta"), layout == "last"
        source, shape = (x, None) if which == "fwd" else (grad, x.shape)
        if self.mode.startswith("nearest"):
            args = UpsampleArgs(
                source, grad.shape[2:], self.amounts, self.mode != "nearest", shape, keep
            )
            return UPSAMPLE.describe(args, arch).tasks
        return PAD.describe(PadArgs(source, self.padding, self.mode, 0, shape, keep), arch).tasks

    def timed_pass(self, layout: str, which: str, dtype: str, on: Handle) -> TimedPass:
        x, grad = self.operands(layout, dtype, on.device)
        read = x if (self.mode, which) == ("constant", "dgrad") else grad  # a crop skips the rest
        source, target = x.new_zeros(2, (x.numel() + read.numel()) // 16 * 8)
        leaf = x.detach().requires_grad_()
        backward = backward_step(lambda: self.forward(leaf), [leaf], grad)
        return TimedPass(
            (lambda: [self.forward(x)]) if which == "fwd" else backward,
            copy=lambda: target.copy_(source),
        )


def _repack_tasks(arch: Arch) -> Sequence[Task]:
    problem = repack_family.RepackProblem(
        view_of(operand((2, 12, 9, 7), "first", "bf16", "meta"), 0)
    )
    return [Task(repack_family.family, problem, {})]


BENCHMARK = [
    LayoutCase("nearest.vae", "nearest", (1, 256, 512, 512), (2.0, 2.0)),
    LayoutCase("nearest.fpn", "nearest", (64, 256, 28, 28), (2.0, 2.0)),
    LayoutCase("nearest.3d", "nearest", (2, 32, 64, 64, 64), (2.0, 2.0, 2.0)),
    LayoutCase("nearest_exact.1.5", "nearest-exact", (4, 192, 240, 416), (1.5, 1.5)),
    LayoutCase("constant.causal3d", "constant", (1, 96, 4, 480, 832), (1, 1, 1, 1, 2, 0)),
    LayoutCase("constant.same", "constant", (128, 96, 112, 112), (0, 1, 0, 1)),
    LayoutCase("reflect.2d", "reflect", (8, 256, 256, 256), (1, 1, 1, 1)),
    LayoutCase("reflect.1d", "reflect", (8, 64, 240000), (6, 0)),
    LayoutCase("replicate.3d", "replicate", (1, 128, 9, 256, 256), (1, 1, 1, 1, 2, 0)),
]
_REFLECTION = LayoutCase("", "reflect", (2, 8, 20, 24), (1, 2, 2, 1))
SELF_TEST = [
    *[Job(_REFLECTION, "first", which) for which in _REFLECTION.passes],
    Probe(_repack_tasks),
]
