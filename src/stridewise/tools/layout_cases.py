"""The paddings and upsamplings that the benchmark runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.core.tensors import DTYPES
from stridewise.core.view import dense_strides
from stridewise.device.arch import INTERPRETER
from stridewise.ops.layout.operator import PAD, UPSAMPLE, PadArgs, UpsampleArgs
from stridewise.runtime import settings
from stridewise.runtime.dispatch.operator import Task


class LayoutCase(NamedTuple):
    name: str
    mode: str  # of `interpolate` or of `pad`
    input: tuple[int, ...]
    amounts: tuple[Any, ...]  # the scale factors, or the padding

    family: str = "layout"
    layouts: tuple[str, ...] = ("last", "first")
    passes: tuple[str, ...] = ("fwd", "dgrad")

    def forward(self, x: Tensor) -> Tensor:
        if self.mode.startswith("nearest"):
            return F.interpolate(x, scale_factor=self.amounts, mode=self.mode)
        return F.pad(x, self.amounts, self.mode)

    def operands(self, layout: str, dtype: str, device: torch.device | str) -> list[Tensor]:
        """The input, and a gradient of the output."""
        sizes = list(self.input)
        for i in range(len(self.amounts)):
            if self.mode.startswith("nearest"):
                sizes[i + 2] = int(sizes[i + 2] * self.amounts[i])
            else:
                sizes[-1 - i // 2] += self.amounts[i]
        options: dict[str, Any] = {"dtype": DTYPES[dtype], "device": device}
        return [
            torch.empty_strided(shape, dense_strides(shape, layout == "last"), **options).normal_()
            for shape in (self.input, sizes)
        ]

    def step(self, which: str, x: Tensor, grad: Tensor) -> Callable[[], tuple[Tensor, ...]]:
        """Returns one pass. A backward pass reuses a graph, recorded once for each setting."""
        if which == "fwd":
            return lambda: (self.forward(x),)
        leaf, outputs = x.detach().requires_grad_(), {}

        def backward() -> tuple[Tensor, ...]:
            if settings.active not in outputs:
                outputs[settings.active] = self.forward(leaf)
            return torch.autograd.grad(outputs[settings.active], leaf, grad, retain_graph=True)

        return backward

    def calls(self, layout: str, which: str, dtype: str = "bf16") -> list[Task]:
        """The calls that the hooks would make for a pass. This needs no device."""
        (x, grad), keep = self.operands(layout, dtype, "meta"), layout == "last"
        source, shape = (x, None) if which == "fwd" else (grad, x.shape)
        if self.mode.startswith("nearest"):
            args = UpsampleArgs(
                source, grad.shape[2:], self.amounts, self.mode != "nearest", shape, keep
            )
            return [*UPSAMPLE.describe(args, INTERPRETER).tasks]
        return [
            *PAD.describe(
                PadArgs(source, self.amounts, self.mode, 0.0, shape, keep), INTERPRETER
            ).tasks
        ]


LAYOUT_CASES = [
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
