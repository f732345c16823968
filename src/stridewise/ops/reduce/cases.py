"""The reductions that the benchmark and the self-test run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stridewise.device.arch import INTERPRETER, Arch
from stridewise.ops.common.case import Job, Probe, Step, TimedPass, backward_step, operand
from stridewise.ops.reduce.nll.operator import NLL_LOSS, NllArgs
from stridewise.ops.reduce.operator import REDUCTION, SOFTMAX, ReductionArgs, SoftmaxArgs
from stridewise.runtime.dispatch.operator import Task
from stridewise.runtime.handle import Handle

_ORDERS = {"norm_1": 1, "norm_2": 2, "norm_inf": inf}


class ReductionCase(NamedTuple):
    name: str
    op: str
    input: tuple[int, ...]
    dim: int | tuple[int, ...]
    family: str = "reduce"
    layouts: tuple[str, ...] = ("first",)
    passes: tuple[str, ...] = ("fwd",)

    def forward(self, x: Tensor) -> Any:
        if self.op in _ORDERS:
            return torch.linalg.vector_norm(x, _ORDERS[self.op], self.dim)
        return getattr(torch, self.op)(x, self.dim)

    def tasks(
        self, layout: str, which: str, dtype: str = "bf16", arch: Arch = INTERPRETER
    ) -> Sequence[Task]:
        """A softmax also has the pass "bwd"."""
        x = operand(self.input, layout, dtype, "meta")
        dims = self.dim if isinstance(self.dim, tuple) else (self.dim,)
        if "softmax" in self.op:
            y, op = (x, f"{self.op}_backward") if which == "bwd" else (None, self.op)
            return SOFTMAX.describe(SoftmaxArgs(x, op, dims[0], x.dtype, y), arch).tasks
        op, order = "vector_norm" if self.op in _ORDERS else self.op, _ORDERS.get(self.op, 2)
        return REDUCTION.describe(
            ReductionArgs(x, op, dims, order=order, correction=op == "var_mean"), arch
        ).tasks

    def timed_pass(self, layout: str, which: str, dtype: str, on: Handle) -> TimedPass:
        def step(forward: Callable[..., Any], x: Tensor) -> Step:
            if which == "fwd":
                return lambda: y if isinstance(y := forward(x), tuple) else (y,)
            leaf = x.detach().requires_grad_()
            return backward_step(lambda: forward(leaf), [leaf], grad.to(x.dtype))

        x = operand(self.input, layout, dtype, on.device)
        grad = x if which == "fwd" else operand(self.input, layout, dtype, on.device)
        return TimedPass(
            step(self.forward, x),
            nbytes=(2 if "softmax" in self.op else 1) * x.nbytes,
            exact=lambda: step(self.forward, x.double())(),
            compiled=lambda compiler: step(compiler(self.forward), x),
        )


def _loss_tasks(arch: Arch) -> Sequence[Task]:
    x, total = operand((2, 5, 20, 24), "first", "fp32", "meta"), torch.empty((), device="meta")
    forward = NllArgs(x, torch.empty(2, 20, 24, dtype=torch.int64, device="meta"))
    backward = forward._replace(x=total, input_shape=x.shape, total_weight=total)
    return [task for args in (forward, backward) for task in NLL_LOSS.describe(args, arch).tasks]


BENCHMARK = [
    ReductionCase("sum.32768x4096.dim1", "sum", (32768, 4096), 1),
    ReductionCase("var_mean.32768x4096.dim1", "var_mean", (32768, 4096), 1),
    ReductionCase("sum.32768x4096.dim0", "sum", (32768, 4096), 0),
    ReductionCase("var_mean.32768x4096.dim0", "var_mean", (32768, 4096), 0),
    ReductionCase("sum.2097152x64.dim1", "sum", (2097152, 64), 1),
    ReductionCase("var_mean.2097152x64.dim1", "var_mean", (2097152, 64), 1),
    ReductionCase("sum.2097152x64.dim0", "sum", (2097152, 64), 0),
    ReductionCase("var_mean.2097152x64.dim0", "var_mean", (2097152, 64), 0),
    ReductionCase("sum.16x8388608.dim1", "sum", (16, 8388608), 1),
    ReductionCase("var_mean.16x8388608.dim1", "var_mean", (16, 8388608), 1),
    ReductionCase("amax.128x256x4096.dim1", "amax", (128, 256, 4096), 1),
    ReductionCase("argmax.32768x4096.dim1", "argmax", (32768, 4096), 1),
    ReductionCase("softmax.32768x4096.dim1", "softmax", (32768, 4096), 1),
    ReductionCase("softmax.2048x131072.dim1", "softmax", (2048, 131072), 1),
    ReductionCase("log_softmax.4096x50257.dim1", "log_softmax", (4096, 50257), 1),
]
SELF_TEST = [
    Job(ReductionCase("", "argmax", (24, 9000), 1), "first", "fwd"),
    Job(ReductionCase("", "softmax", (24, 200), 1), "first", "fwd"),
    Probe(_loss_tasks),
]
