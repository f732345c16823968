"""The matrix products that the benchmark and the self-test run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from stridewise.device.arch import INTERPRETER, Arch
from stridewise.ops.common.case import Device, Job, TimedPass, operand
from stridewise.ops.gemm.operator import GEMM, GemmArgs
from stridewise.runtime.dispatch.operator import Task
from stridewise.runtime.handle import Handle


class GemmCase(NamedTuple):
    name: str
    rows: int  # M
    columns: int  # N
    terms: int  # K
    form: str  # a letter each for A and B: "t" if it is transposed in memory, or else "n"
    batch: int = 1
    family: str = "gemm"
    layouts: tuple[str, ...] = ("first",)
    passes: tuple[str, ...] = ("fwd",)

    def operands(self, dtype: str, device: Device) -> list[Tensor]:
        batch = (self.batch,) * (self.batch > 1)
        shapes = ((self.rows, self.terms), (self.terms, self.columns))
        return [
            operand((*batch, *shape[::-1]), "first", dtype, device).mT
            if letter == "t"
            else operand((*batch, *shape), "first", dtype, device)
            for shape, letter in zip(shapes, self.form, strict=True)
        ]

    def tasks(
        self, layout: str, which: str, dtype: str = "bf16", arch: Arch = INTERPRETER
    ) -> Sequence[Task]:
        a, b = self.operands(dtype, "meta")
        return GEMM.describe(GemmArgs(a, b), arch).tasks

    def timed_pass(self, layout: str, which: str, dtype: str, on: Handle) -> TimedPass:
        (a, b), results = self.operands(dtype, on.device), self.batch * self.rows * self.columns
        return TimedPass(
            lambda: [a @ b], 2 * results * self.terms, a.nbytes + b.nbytes + results * a.itemsize
        )


BENCHMARK = [
    GemmCase("square", 8192, 8192, 8192, "nn"),
    GemmCase("vit.mlp", 25216, 3072, 768, "nt"),
    GemmCase("vit.mlp.wgrad", 3072, 768, 25216, "tn"),
    GemmCase("convnext.mlp", 401408, 384, 96, "nt"),
    GemmCase("llm.decode", 16, 14336, 4096, "nt"),
    GemmCase("vocabulary", 4096, 50257, 768, "nt"),
    GemmCase("batched", 512, 512, 64, "nt", 384),
]
SELF_TEST = [Job(GemmCase("", m, n, 264, "nt"), "first", "fwd") for m, n in ((200, 136), (2, 132))]
