"""The convolutions that the benchmark and the sweep run."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from stridewise.core.view import View, dense_strides, make_view
from stridewise.ops.conv.problem import FORWARD, INPUT_GRAD, WEIGHT_GRAD, ConvProblem, W, X, Y
from stridewise.ops.conv.shapes import output_shape

BENCHMARK = Path(__file__).with_name("benchmark_cases.json")
REAL_MODELS = Path(__file__).with_name("model_cases.json")

LAYOUTS = ("last", "first")
PASSES = ("fwd", "dgrad", "wgrad")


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
    def from_json(cls, row: list[Any]) -> ConvCase:
        """`row` has the fields in order."""
        return cls._make(tuple(value) if isinstance(value, list) else value for value in row)

    @property
    def output(self) -> tuple[int, ...]:
        return output_shape(*self[2:])

    def problem(self, layout: str, which: str, dtype: str = "bf16") -> ConvProblem:
        """One of `PASSES` on dense tensors in one of `LAYOUTS`. fp32 means TF32."""

        def dense(slot: int, shape: tuple[int, ...]) -> View:
            return make_view(slot, dtype, shape, dense_strides(shape, layout == "last"))

        x, y, directions = self.input, self.output, [FORWARD, INPUT_GRAD, WEIGHT_GRAD]
        if self.transposed:
            x, y, directions = y, x, [INPUT_GRAD, FORWARD, WEIGHT_GRAD]
        views = dense(X, x), dense(W, self.weight), dense(Y, y)
        direction, tf32 = directions[PASSES.index(which)], dtype == "fp32"
        return ConvProblem(
            direction, *views, self.stride, self.padding, self.dilation, self.groups, tf32=tf32
        )


def load_cases(path: Path = BENCHMARK) -> list[ConvCase]:
    return [ConvCase.from_json(row) for row in json.loads(path.read_text())]
