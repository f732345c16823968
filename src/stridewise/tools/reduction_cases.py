"""The reductions and norms that the benchmark runs."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from math import inf, prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.core.tensors import DTYPES
from stridewise.core.view import ITEM_BYTES, dense_strides
from stridewise.device.arch import INTERPRETER
from stridewise.ops.common.layouts import KEPT
from stridewise.ops.norm.operator import NORM, NORM_BACKWARD
from stridewise.ops.norm.signature import Norm, NormArgs
from stridewise.ops.reduce.operator import REDUCTION, SOFTMAX, ReductionArgs, SoftmaxArgs
from stridewise.runtime import settings
from stridewise.runtime.dispatch.operator import Task

_ROW_NORMS = ("layer_norm", "rms_norm")

_ORDERS = {"norm_1": 1, "norm_2": 2, "norm_inf": inf}

Results = tuple[Tensor, ...]


class ReductionCase(NamedTuple):
    family: str
    name: str
    op: str
    input: tuple[int, ...]
    setting: Any  # a reduction's dimension or dimensions, or a group norm's groups
    parameters: str = "same"  # the dtype of a norm's parameters: "same" as x, "fp32" or "none"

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
        count = 2 if self.family == "norm" or "softmax" in self.op else 1
        tensors = [
            torch.empty_strided(self.input, strides, **options).normal_() for _ in range(count)
        ]
        if self.family == "reduce":
            return tensors
        options["dtype"] = DTYPES["fp32" if self.parameters == "fp32" else dtype]
        channels = self.input[-1 if self.op in _ROW_NORMS else 1]
        return tensors + [torch.rand(channels, **options) + 0.5 for _ in range(4)]

    def forward(self, x: Tensor, *parameters: Tensor) -> Any:
        if self.op in _ORDERS:
            return torch.linalg.vector_norm(x, _ORDERS[self.op], self.setting)
        if self.family == "reduce":
            return getattr(torch, self.op)(x, self.setting)
        weight, bias, mean, variance = self._affine(parameters)
        if "batch_norm" in self.op:
            return F.batch_norm(x, mean, variance, weight, bias, self.op == "batch_norm")
        if self.op == "group_norm":
            return F.group_norm(x, self.setting, weight, bias)
        if self.op == "instance_norm":
            return F.instance_norm(x, None, None, weight, bias)
        if self.op == "layer_norm":
            return F.layer_norm(x, self.input[-1:], weight, bias)
        return F.rms_norm(x, list(self.input[-1:]), weight)

    def _affine(self, parameters: Sequence[Tensor]) -> Sequence[Any]:
        return (None, None, *parameters[2:]) if self.parameters == "none" else parameters

    def step(
        self, which: str, operands: list[Tensor], forward: Callable[..., Any]
    ) -> Callable[[], Results]:
        """One pass through `forward`, which is this case's, compiled or not. Beside the benchmark's
        passes there is "bwd", the backward pass alone."""
        x, parameters = operands[0], operands[2:]
        if which == "fwd":
            return lambda: y if isinstance(y := forward(x, *parameters), tuple) else (y,)
        leaves = [t.detach().requires_grad_() for t in (x, *parameters[:2])]
        wanted = leaves[: 1 if self.parameters == "none" else 2 if self.op == "rms_norm" else 3]
        outputs: dict[Any, Tensor] = {}  # stock's and ours have graphs of their own

        def backward() -> Results:
            if settings.active not in outputs:
                outputs[settings.active] = forward(*leaves, *parameters[2:])
            return torch.autograd.grad(outputs[settings.active], wanted, operands[1], True)

        def train() -> Results:
            y = forward(*leaves, *parameters[2:])
            return y.detach(), *torch.autograd.grad(y, wanted, operands[1])

        return train if which == "train" else backward

    def calls(self, layout: str, which: str, dtype: str = "bf16") -> list[Task]:
        """The calls that the hooks would make for a step. This needs no device."""
        x, *rest = self.operands(layout, dtype, "meta")
        if "softmax" in self.op:
            y, op = (x, f"{self.op}_backward") if which == "bwd" else (None, self.op)
            return [
                *SOFTMAX.describe(SoftmaxArgs(x, op, self.setting, x.dtype, y), INTERPRETER).tasks
            ]
        if self.family == "reduce":
            dims = self.setting if isinstance(self.setting, tuple) else (self.setting,)
            op, order = "vector_norm" if self.op in _ORDERS else self.op, _ORDERS.get(self.op, 2)
            return [
                *REDUCTION.describe(
                    ReductionArgs(x, op, dims, order=order, correction=int(op == "var_mean")),
                    INTERPRETER,
                ).tasks
            ]
        grad, weight, bias, *running = rest[0], *self._affine(rest[1:])
        centred, batch = self.op != "rms_norm", "batch_norm" in self.op
        frozen, affine = self.op == "frozen_batch_norm", weight is not None
        groups = {"group_norm": self.setting, "instance_norm": x.shape[1]}.get(self.op)
        norm = Norm(
            KEPT, groups, self.input[-1:] if self.op in _ROW_NORMS else None, None, centred, frozen
        )
        saves = which != "fwd" or self.op == "layer_norm" or (batch and layout == "first")
        mean, variance = running if batch else (None, None)
        args = NormArgs(
            x,
            weight,
            bias if centred else None,
            norm,
            1e-5,
            mean,
            variance,
            0.1,
            saves_stats=saves and not frozen,
        )
        forward = NORM.describe(args, INTERPRETER)
        if which == "fwd":
            return [*forward.tasks]
        outputs = [torch.empty(o.shape, device="meta") if o else None for o in forward.outputs]
        saved = NORM.save(args, outputs)._replace(
            grad=grad, wanted=(True, affine, affine and centred, False)
        )
        return [*forward.tasks, *NORM_BACKWARD.describe(saved, INTERPRETER).tasks][which == "bwd" :]


def load_reduction_cases() -> list[ReductionCase]:
    rows = json.loads(Path(__file__).with_suffix(".json").read_text())
    return [
        ReductionCase(f, name, op, tuple(shape), setting) for f, name, op, shape, setting in rows
    ]
