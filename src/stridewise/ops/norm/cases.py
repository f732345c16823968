"""The norms that the benchmark and the self-test run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.core.tensors import DTYPES
from stridewise.device.arch import INTERPRETER, Arch
from stridewise.ops.common.case import (
    LAYOUTS,
    Device,
    Forward,
    Job,
    Probe,
    Step,
    TimedPass,
    backward_step,
    operand,
)
from stridewise.ops.common.layouts import KEPT
from stridewise.ops.norm.operator import NORM, NORM_BACKWARD
from stridewise.ops.norm.signature import Norm, NormArgs
from stridewise.ops.norm.sync.formulas import STATS
from stridewise.ops.norm.sync.operator import SYNC_PASS, SyncArgs
from stridewise.runtime.dispatch.operator import Task
from stridewise.runtime.handle import Handle

_ROW_NORMS = ("layer_norm", "rms_norm")


class NormCase(NamedTuple):
    """Beside the benchmark's passes there is "bwd", the backward pass alone."""

    name: str
    op: str
    input: tuple[int, ...]
    groups: int  # of a group norm
    parameters: str = "same"  # their dtype: "same" as x, "fp32" or "none"
    family: str = "norm"
    passes: tuple[str, ...] = ("fwd", "train")
    activation: Forward | None = None  # a separate call after the norm, as `replay` may ask for

    @property
    def layouts(self) -> tuple[str, ...]:
        return LAYOUTS if len(self.input) > 2 else ("first",)

    def operands(self, layout: str, dtype: str, device: Device) -> list[Tensor]:
        """The input and a gradient; then a weight, a bias, and a running mean and variance."""
        channels = self.input[-1 if self.op in _ROW_NORMS else 1]
        kind = DTYPES["fp32" if self.parameters == "fp32" else dtype]
        parameters = [torch.rand(channels, dtype=kind, device=device) + 0.5 for _ in range(4)]
        return [operand(self.input, layout, dtype, device) for _ in range(2)] + parameters

    def forward(self, x: Tensor, *parameters: Tensor) -> Tensor:
        y = self._normalise(x, parameters)
        return self.activation(y) if self.activation else y

    def _normalise(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        weight, bias, mean, variance = self._affine(parameters)
        if "batch_norm" in self.op:
            return F.batch_norm(x, mean, variance, weight, bias, self.op == "batch_norm")
        if self.op == "group_norm":
            return F.group_norm(x, self.groups, weight, bias)
        if self.op == "instance_norm":
            return F.instance_norm(x, None, None, weight, bias)
        if self.op == "layer_norm":
            return F.layer_norm(x, self.input[-1:], weight, bias)
        return F.rms_norm(x, list(self.input[-1:]), weight)

    def _affine(self, parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
        return (None, None, *parameters[2:]) if self.parameters == "none" else parameters

    def tasks(
        self, layout: str, which: str, dtype: str = "bf16", arch: Arch = INTERPRETER
    ) -> Sequence[Task]:
        x, grad, *parameters = self.operands(layout, dtype, "meta")
        weight, bias, mean, variance = self._affine(parameters)
        groups = {"group_norm": self.groups, "instance_norm": x.shape[1]}.get(self.op)
        sizes, frozen = self.input[-1:] if self.op in _ROW_NORMS else None, "frozen" in self.op
        norm = Norm(KEPT, groups, sizes, None, self.op != "rms_norm", frozen)
        batch = "batch" in self.op
        saves = which != "fwd" or self.op == "layer_norm" or (batch and layout == "first")
        args = NormArgs(
            x, weight, bias if norm.centred else None, norm, 1e-5, saves_stats=saves and not frozen
        )
        args = (
            args._replace(running_mean=mean, running_var=variance, momentum=0.1) if batch else args
        )
        forward = NORM.describe(args, arch)
        if which == "fwd":
            return forward.tasks
        saved = NORM.save(
            args, [torch.empty(o.shape, device="meta") if o else None for o in forward.outputs]
        )
        saved = saved._replace(
            grad=grad, wanted=(True, weight is not None, args.bias is not None, False)
        )
        return [*forward.tasks, *NORM_BACKWARD.describe(saved, arch).tasks][which == "bwd" :]

    def timed_pass(self, layout: str, which: str, dtype: str, on: Handle) -> TimedPass:
        def step(forward: Forward, x: Tensor, grad: Tensor, *parameters: Tensor) -> Step:
            if which == "fwd":
                return lambda: [forward(x, *parameters)]
            leaves = [t.detach().requires_grad_() for t in (x, *parameters[:2])]
            wanted = leaves[: 1 if self.parameters == "none" else 2 if self.op == "rms_norm" else 3]

            def train() -> Sequence[Tensor]:
                y = forward(*leaves, *parameters[2:])
                return y.detach(), *torch.autograd.grad(y, wanted, grad)

            backward = backward_step(lambda: forward(*leaves, *parameters[2:]), wanted, grad)
            return train if which == "train" else backward

        tensors = self.operands(layout, dtype, on.device)
        passes = ((2, 5) if self.op in _ROW_NORMS else (3, 8))[which == "train"]
        return TimedPass(
            step(self.forward, *tensors),
            nbytes=passes * tensors[0].nbytes,
            exact=lambda: step(self.forward, *[t.double() for t in tensors])(),
            compiled=lambda compiler: step(compiler(self.forward), *tensors),
        )


def _sync_tasks(arch: Arch) -> Sequence[Task]:
    x = operand((64, 16, 7, 7), "first", "bf16", "meta")
    return SYNC_PASS.describe(SyncArgs(x, STATS, 1e-5), arch).tasks


BENCHMARK = [
    NormCase("layer_norm.4096", "layer_norm", (32768, 4096), 0),
    NormCase("layer_norm.96", "layer_norm", (401408, 96), 0),
    NormCase("rms_norm.4096", "rms_norm", (32768, 4096), 0),
    NormCase("group_norm.vae", "group_norm", (1, 128, 1024, 1024), 32),
    NormCase("group_norm.unet", "group_norm", (8, 320, 128, 128), 32),
    NormCase("instance_norm.3d", "instance_norm", (2, 32, 128, 128, 128), 0),
    NormCase("batch_norm.56", "batch_norm", (128, 256, 56, 56), 0),
    NormCase("batch_norm.14", "batch_norm", (128, 1024, 14, 14), 0),
]
SELF_TEST = [
    Job(NormCase("", "layer_norm", (200, 96), 0), "first", "train"),
    Job(NormCase("", "group_norm", (2, 32, 40, 40), 4), "last", "train"),
    Job(NormCase("", "batch_norm", (64, 16, 7, 7), 0), "first", "train"),
    Probe(_sync_tasks),
]
