"""The poolings that the benchmark and the self-test run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.device.arch import INTERPRETER, Arch
from stridewise.ops.common.case import LAYOUTS, Job, TimedPass
from stridewise.ops.gather import cases
from stridewise.ops.pool.operator import NO_WINDOW, POOL, PoolArgs, Window
from stridewise.runtime.dispatch.operator import Task
from stridewise.runtime.handle import Handle


class PoolCase(NamedTuple):
    name: str
    op: str  # such as "max_pool" or "adaptive_avg_pool"
    input: tuple[int, ...]
    size: tuple[int, ...]  # of the window, or of an adaptive op's output
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    count_include_pad: bool = False
    family: str = "pool"
    layouts: tuple[str, ...] = LAYOUTS
    passes: tuple[str, ...] = ("fwd", "train")

    @property
    def window(self) -> Window:
        window = Window(self.size, self.stride, self.padding or (0,) * len(self.size))
        is_adaptive = "adaptive" in self.op
        return (
            NO_WINDOW if is_adaptive else window._replace(count_include_pad=self.count_include_pad)
        )

    def forward(self, x: Tensor) -> Tensor:
        function, window = getattr(F, f"{self.op}{len(self.size)}d"), self.window
        options = {"count_include_pad": self.count_include_pad} if self.op == "avg_pool" else {}
        settings = (window.size, window.stride, window.padding) if window.size else (self.size,)
        return function(x, *settings, **options)  # type: ignore[no-any-return]

    def tasks(
        self, layout: str, which: str, dtype: str = "bf16", arch: Arch = INTERPRETER
    ) -> Sequence[Task]:
        x, grad = cases.operands(self.forward, self.input, layout, dtype, "meta")
        rank, maximum = len(self.size), "max" in self.op
        last = layout == "last" and (rank < 3 or self.op in ("max_pool", "adaptive_avg_pool"))
        indexed = maximum and (which != "fwd" or not self.window.size)
        forward = PoolArgs(x, rank, maximum, self.window, self.size, last, indexed)
        indices = torch.empty_like(grad, dtype=torch.int64)
        backward = POOL.save(forward, [grad, indices])._replace(x=grad)
        passes = {"fwd": [forward], "bwd": [backward], "train": [forward, backward]}[which]
        return [task for args in passes for task in POOL.describe(args, arch).tasks]

    def timed_pass(self, layout: str, which: str, dtype: str, on: Handle) -> TimedPass:
        x, grad = cases.operands(self.forward, self.input, layout, dtype, on.device)
        return cases.timed_pass(self.forward, x, grad, which)


BENCHMARK = [
    PoolCase("max.stem", "max_pool", (128, 64, 112, 112), (3, 3), (2, 2), (1, 1)),
    PoolCase("max.spp", "max_pool", (64, 512, 40, 40), (5, 5), (1, 1), (2, 2)),
    PoolCase("max.3d", "max_pool", (2, 32, 128, 128, 128), (2, 2, 2)),
    PoolCase("avg.3x3", "avg_pool", (128, 288, 35, 35), (3, 3), (1, 1), (1, 1), True),
    PoolCase("avg.2x2", "avg_pool", (128, 128, 56, 56), (2, 2)),
    PoolCase("adaptive.pyramid", "adaptive_avg_pool", (16, 2048, 65, 65), (6, 6)),
]
SELF_TEST = [Job(PoolCase("", "max_pool", (2, 8, 20, 24), (3, 3), (2, 2), (1, 1)), "last", "train")]
