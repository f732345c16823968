"""The reductions and norms that the benchmark runs."""

from __future__ import annotations

import json
from collections.abc import Callable
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.ops.norm import prepare as norms
from stridewise.ops.reduce import prepare as reductions
from stridewise.runtime.calls import Call
from stridewise.runtime.tensors import DTYPES
from stridewise.runtime.view import ITEM_BYTES, dense_strides

_ROW_NORMS = ("layer_norm", "rms_norm")

Results = tuple[Tensor, ...]


class ReductionCase(NamedTuple):
    family: str
    name: str
    op: str
    input: tuple[int, ...]
    setting: int  # a reduction's dimension, or a group norm's groups

    @property
    def layouts(self) -> tuple[str, ...]:
        return ("last", "first") if len(self.input) > 2 and self.family == "norm" else ("first",)

    @property
    def passes(self) -> tuple[str, ...]:
        return ("fwd", "train") if self.family == "norm" else ("fwd",)

    def floor_bytes(self, which: str, dtype: str) -> int:
        if self.family == "reduce":
            passes = 2 if "softmax" in self.op else 1
        else:
            passes = ((2, 5) if self.op in _ROW_NORMS else (3, 8))[which == "train"]
        return passes * prod(self.input) * ITEM_BYTES[dtype]

    def operands(self, layout: str, dtype: str, device: torch.device | str) -> list[Tensor]:
        """The input and a gradient; then a weight, a bias, and a running mean and variance."""
        options: dict[str, Any] = {"dtype": DTYPES[dtype], "device": device}
        strides = dense_strides(self.input, layout == "last")
        count = 2 if self.family == "norm" else 1
        found = [
            torch.empty_strided(self.input, strides, **options).normal_() for _ in range(count)
        ]
        if self.family == "reduce":
            return found
        channels = self.input[-1 if self.op in _ROW_NORMS else 1]
        return found + [torch.rand(channels, **options) + 0.5 for _ in range(4)]

    def forward(self, x: Tensor, *parameters: Tensor) -> Any:
        if self.family == "reduce":
            return getattr(torch, self.op)(x, self.setting)
        weight, bias, mean, variance = parameters
        if self.op == "batch_norm":
            return F.batch_norm(x, mean, variance, weight, bias, training=True)
        if self.op == "group_norm":
            return F.group_norm(x, self.setting, weight, bias)
        if self.op == "instance_norm":
            return F.instance_norm(x, None, None, weight, bias)
        if self.op == "layer_norm":
            return F.layer_norm(x, weight.shape, weight, bias)
        return F.rms_norm(x, list(weight.shape), weight)

    def step(
        self, which: str, operands: list[Tensor], forward: Callable[..., Any]
    ) -> Callable[[], Results]:
        """One pass through `forward`, which is this case's, compiled or not."""
        x, parameters = operands[0], operands[2:]
        if which == "fwd":
            return lambda: y if isinstance(y := forward(x, *parameters), tuple) else (y,)
        leaves = [t.detach().requires_grad_() for t in (x, *parameters[:2])]
        wanted = leaves[: 2 if self.op == "rms_norm" else 3]

        def train() -> Results:
            y = forward(*leaves, *parameters[2:])
            return y.detach(), *torch.autograd.grad(y, wanted, operands[1])

        return train

    def calls(self, layout: str, which: str, dtype: str = "bf16") -> list[Call]:
        """What the hooks make of a step, found with no device."""
        x, *rest = self.operands(layout, dtype, "meta")
        if "softmax" in self.op:
            return [reductions.softmax(x, None, self.op, self.setting, x.dtype)]
        if self.family == "reduce":
            correction = int(self.op == "var_mean")
            return [reductions.reduction(x, self.op, (self.setting,), False, None, 2, correction)]
        grad, weight, bias, *running = rest
        centred, batch = self.op != "rms_norm", self.op == "batch_norm"
        groups = {"group_norm": self.setting, "instance_norm": x.shape[1]}.get(self.op)
        norm = (norms.KEPT, groups, tuple(weight.shape) if self.op in _ROW_NORMS else None)
        options = (1e-5, 0.1, 1.0, None, centred)
        first = (x, weight, bias if centred else None, None)
        saves = which == "train" or self.op == "layer_norm" or (batch and layout == "first")
        mean, variance = running if batch else (None, None)
        found = [norms.forward(*first, mean, variance, norm, options, saves)]
        if which == "train":
            rstd = torch.empty(found[0].results[-1].shape, device="meta")
            stats = (rstd if centred else None, rstd)
            found.append(norms.backward(*first, *stats, grad, norm, options, (True, True, centred)))
        return found


def load_reduction_cases() -> list[ReductionCase]:
    rows = json.loads(Path(__file__).with_suffix(".json").read_text())
    return [
        ReductionCase(f, name, op, tuple(shape), setting) for f, name, op, shape, setting in rows
    ]
