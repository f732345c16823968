"""The convolutions that the benchmark, the sweep and the self-test run."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor

from stridewise.device.arch import INTERPRETER, Arch
from stridewise.ops.common.case import LAYOUTS, Job, TimedPass, jobs_of, operand
from stridewise.ops.common.layouts import CHANNELS_LAST, CONTIGUOUS
from stridewise.ops.conv.geometry import Geometry, output_shape
from stridewise.ops.conv.operator import CONVOLUTION, CONVOLUTION_BACKWARD, ConvArgs, ConvGradArgs
from stridewise.ops.conv.problem import ConvProblem
from stridewise.ops.conv.reference import make_trial
from stridewise.ops.conv.stock import as_allocated
from stridewise.runtime.dispatch.operator import Task
from stridewise.runtime.handle import Handle

PASSES = ("fwd", "dgrad", "wgrad")
_GRADIENTS = ("dgrad", "wgrad", "bias_grad")


class ConvCase(NamedTuple):
    family: str
    name: str
    input: tuple[int, ...]
    weight: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    @property
    def layouts(self) -> tuple[str, ...]:
        return LAYOUTS

    @property
    def passes(self) -> tuple[str, ...]:
        return PASSES

    @classmethod
    def from_json(cls, row: list[object]) -> ConvCase:
        """`row` has the fields in order."""
        return cls._make(tuple(value) if isinstance(value, list) else value for value in row)

    @property
    def geometry(self) -> Geometry:
        return Geometry(*[getattr(self, name, None) for name in Geometry._fields])  # type: ignore[arg-type]

    @property
    def output(self) -> tuple[int, ...]:
        return output_shape(self.input, self.weight, self.geometry)

    def tasks(
        self, layout: str, which: str, dtype: str = "bf16", arch: Arch = INTERPRETER
    ) -> Sequence[Task]:
        """Beside `PASSES` there are "bias_grad", and "moments" for a forward pass with those."""
        x, w, y = (
            operand(s, layout, dtype, "meta") for s in (self.input, self.weight, self.output)
        )
        rule = CHANNELS_LAST if layout == "last" else CONTIGUOUS
        wanted = [which == g for g in _GRADIENTS]
        if any(wanted):
            return CONVOLUTION_BACKWARD.describe(
                ConvGradArgs(y, x, w, self.geometry, wanted, rule), arch
            ).tasks
        args = ConvArgs(x, w, None, self.geometry, rule, moments=which == "moments")
        return CONVOLUTION.describe(args, arch).tasks

    def problem_on(self, arch: Arch, layout: str, which: str, dtype: str = "bf16") -> ConvProblem:
        """As a call on that card poses it, under PyTorch's present settings."""
        return cast(ConvProblem, self.tasks(layout, which, dtype, arch)[0].problem)

    def problem(self, layout: str, which: str, dtype: str = "bf16") -> ConvProblem:
        """For any card. fp32 means TF32."""
        return self.problem_on(INTERPRETER, layout, which, dtype)._replace(tf32=dtype == "fp32")

    def timed_pass(self, layout: str, which: str, dtype: str, on: Handle) -> TimedPass:
        problem = self.problem_on(on.arch, layout, which, dtype)
        trial = make_trial(problem, on.device)
        call = self.stock_call(layout, which, trial.operands)
        return TimedPass(lambda: [call()], problem.flops, problem.nbytes, trial=trial)

    def stock_call(
        self, layout: str, which: str, operands: Sequence[Tensor | None]
    ) -> Callable[[], Tensor]:
        """One pass. `operands` start with the x, w and y of its problem."""
        x, w, y = (as_allocated(t, layout == "last") for t in operands[:3] if t is not None)
        (source, grad), geometry = (y, x) if self.transposed else (x, y), self.geometry.for_aten()
        if which == "fwd":
            return lambda: torch.convolution(source, w, None, *geometry)
        backward = torch.ops.aten.convolution_backward.default
        wanted = [which == g for g in _GRADIENTS]
        return lambda: backward(grad, source, w, None, *geometry, wanted)[wanted.index(True)]


def load_cases(path: Path | None = None) -> list[ConvCase]:
    rows = json.loads((path or Path(__file__).with_suffix(".json")).read_bytes())
    return [ConvCase.from_json(row) for row in rows]


BENCHMARK = load_cases()

_DENSE = ConvCase("", "", (8, 64, 63, 64), (96, 64, 3, 3), (2, 1), (1, 1), (1, 1), False, (0, 0), 1)
_SMALL = _DENSE._replace(input=(4, 32, 20, 24))
_PATCHES = _DENSE._replace(
    input=(4, 4, 32, 32), weight=(32, 4, 4, 4), stride=(4, 4), padding=(0, 0)
)
SELF_TEST = [
    *jobs_of([_DENSE], ["last"], PASSES, ["bf16", "fp32"]),
    *jobs_of([_DENSE], ["first"], PASSES, ["fp16"]),
    Job(_DENSE, "last", "moments"),
    Job(_DENSE, "last", "bias_grad", "fp32"),
    *[
        Job(case, layout, which)
        for case, layout in (
            (_SMALL._replace(weight=(32, 1, 3, 3), groups=32), "first"),
            (_SMALL._replace(weight=(32, 4, 3, 3), groups=8), "last"),
            (_SMALL._replace(weight=(3, 32, 3, 3)), "last"),
            (_PATCHES, "last"),
        )
        for which in ("fwd", "wgrad")
    ],
]
