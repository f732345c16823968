"""The elementwise ops that the benchmark and the self-test run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.device.arch import INTERPRETER, Arch
from stridewise.ops.common.case import Device, Job, TimedPass, operand
from stridewise.ops.pointwise.operator import (
    CAT,
    ELEMENTWISE,
    ROLL,
    CatArgs,
    ElementwiseArgs,
    RollArgs,
)
from stridewise.runtime.dispatch.operator import Task
from stridewise.runtime.handle import Handle


class Input(NamedTuple):
    shape: tuple[int, ...]
    layout: str = "first"
    dtype: str | None = None  # by default, the job's
    view: Callable[[Tensor], Tensor] = lambda tensor: tensor


class PointwiseCase(NamedTuple):
    name: str
    op: str  # for a "copy", the second input is the target
    inputs: tuple[Input, ...]
    dims: tuple[int, ...] = ()  # of `roll`, or the one of `cat`
    shifts: tuple[int, ...] = ()
    family: str = "pointwise"
    layouts: tuple[str, ...] = ("first",)
    passes: tuple[str, ...] = ("fwd",)

    def operands(self, dtype: str, device: Device) -> list[Tensor]:
        return [x.view(operand(x.shape, x.layout, x.dtype or dtype, device)) for x in self.inputs]

    def forward(self, *tensors: Tensor) -> Tensor:
        if self.op == "copy":
            return torch.empty_like(tensors[1]).copy_(tensors[0])
        if self.op == "cat":
            return torch.cat(tensors, self.dims[0])
        if self.op == "roll":
            return torch.roll(tensors[0], self.shifts, self.dims)
        return getattr(F if self.op == "gelu" else torch, self.op)(*tensors)  # type: ignore[no-any-return]

    def tasks(
        self, layout: str, which: str, dtype: str = "bf16", arch: Arch = INTERPRETER
    ) -> Sequence[Task]:
        tensors = self.operands(dtype, "meta")
        if self.op == "cat":
            return CAT.describe(CatArgs(tensors, self.dims[0]), arch).tasks
        if self.op == "roll":
            return ROLL.describe(RollArgs(tensors[0], self.shifts, self.dims), arch).tasks
        target = tensors.pop() if self.op == "copy" else None
        return ELEMENTWISE.describe(ElementwiseArgs(tensors, self.op, target), arch).tasks

    def timed_pass(self, layout: str, which: str, dtype: str, on: Handle) -> TimedPass:
        tensors = self.operands(dtype, on.device)
        moved = tensors if self.op == "copy" else [*tensors, self.forward(*tensors)]
        return TimedPass(lambda: [self.forward(*tensors)], nbytes=sum([t.nbytes for t in moved]))


def _case(
    name: str, op: str, *inputs: Input, dims: tuple[int, ...] = (), shifts: tuple[int, ...] = ()
) -> PointwiseCase:
    return PointwiseCase(name, op, inputs, dims, shifts)


_VIDEO, _IMAGES, _TOKENS = (1, 96, 4, 480, 832), (32, 256, 112, 112), (128, 3136, 96)
_FEATURES, _VOLUME, _SCAN = (2, 320, 256, 256), (2, 32, 128, 128, 128), (1, 32, 160, 160, 128)
_HEADS = Input((8192, 49, 3, 32), view=lambda t: t.transpose(1, 2))
_CACHED = Input(_VIDEO, view=lambda t: t[:, :, 2:])
BENCHMARK = [
    _case("scale.channels", "mul", Input(_VIDEO), Input((96, 1, 1, 1))),
    _case("divide.pixels", "div", *[Input((1, c, *_VIDEO[2:]), dtype="fp32") for c in (96, 1)]),
    _case("gate.squeeze", "mul", Input((128, 144, 56, 56)), Input((128, 144, 1, 1))),
    _case("add.mixed_layouts", "add", Input(_FEATURES), Input(_FEATURES, "last")),
    _case("add.mixed_dtypes", "add", Input(_TOKENS, dtype="fp32"), Input(_TOKENS, dtype="bf16")),
    _case("gelu.half_rows", "gelu", Input((8, 4096, 5120), view=lambda t: t[..., 2560:])),
    _case("cast.up", "copy", Input(_SCAN, dtype="bf16"), Input(_SCAN, dtype="fp32")),
    _case("copy.to_last", "copy", Input(_IMAGES), Input(_IMAGES, "last")),
    _case("copy.to_first", "copy", Input(_IMAGES, "last"), Input(_IMAGES)),
    _case("copy.heads", "copy", _HEADS, Input((8192, 3, 49, 32))),
    _case("cat.frames", "cat", _CACHED, Input(_VIDEO), dims=(2,)),
    _case("cat.channels_last", "cat", *[Input(_VOLUME, "last")] * 2, dims=(1,)),
    _case("roll.windows", "roll", Input((128, 56, 56, 96)), shifts=(-3, -3), dims=(1, 2)),
]
_MIXED = _case("", "add", Input((2, 24, 10, 8)), Input((2, 24, 10, 8), "last"))
SELF_TEST = [Job(_MIXED, "first", "fwd")]
