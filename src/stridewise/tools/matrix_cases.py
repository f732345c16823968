"""The GEMM and attention calls that the benchmark runs."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from stridewise.core.tensors import DTYPES
from stridewise.device.arch import INTERPRETER
from stridewise.ops.attention.operator import ATTENTION, ATTENTION_BACKWARD
from stridewise.ops.attention.signature import AttentionArgs, AttentionGradArgs, Options
from stridewise.ops.gemm.operator import GEMM, GemmArgs
from stridewise.runtime.dispatch.operator import Task

Step = Callable[[], tuple[Tensor, ...]]


class GemmCase(NamedTuple):
    name: str
    rows: int  # M
    columns: int  # N
    terms: int  # K
    form: str  # a letter each for A and B: "t" if it is transposed in memory, or else "n"
    batch: int = 1

    @property
    def family(self) -> str:
        return "gemm"

    @property
    def layouts(self) -> tuple[str, ...]:
        return ("first",)

    @property
    def passes(self) -> tuple[str, ...]:
        return ("fwd",)

    def operands(self, dtype: str, device: torch.device | str) -> list[Tensor]:
        tensors, batch = [], (self.batch,) * (self.batch > 1)
        shapes = ((self.rows, self.terms), (self.terms, self.columns))
        for shape, letter in zip(shapes, self.form, strict=True):
            stored = shape[::-1] if letter == "t" else shape
            operand = torch.randn(*batch, *stored, dtype=DTYPES[dtype], device=device)
            tensors.append(operand.mT if letter == "t" else operand)
        return tensors

    def work(self, which: str, operands: list[Tensor]) -> tuple[float, float]:
        """The flops, and the bytes moved."""
        results = self.batch * self.rows * self.columns
        nbytes = sum(t.nbytes for t in operands) + results * operands[0].itemsize
        return 2 * results * self.terms, nbytes

    def step(self, which: str, operands: list[Tensor]) -> Step:
        return lambda: (torch.matmul(*operands),)

    def calls(self, layout: str, which: str, dtype: str = "bf16") -> list[Task]:
        a, b = self.operands(dtype, "meta")
        return [*GEMM.describe(GemmArgs(a, b), INTERPRETER).tasks]


class AttentionCase(NamedTuple):
    name: str
    query: tuple[int, ...]
    key: tuple[int, ...]
    causal: bool = False
    masked: bool = False  # by a boolean [batch, 1, queries, keys]

    @property
    def family(self) -> str:
        return "attention"

    @property
    def layouts(self) -> tuple[str, ...]:
        return ("first",)

    @property
    def passes(self) -> tuple[str, ...]:
        return ("fwd", "train") if self.query[2] > 1 else ("fwd",)

    def operands(self, dtype: str, device: torch.device | str) -> list[Any]:
        """q, k, v, the mask and a gradient."""
        shapes = (self.query, self.key, self.key, self.query)
        *inputs, grad = (torch.randn(s, dtype=DTYPES[dtype], device=device) for s in shapes)
        shape = (self.query[0], 1, self.query[2], self.key[2])
        return [*inputs, torch.rand(shape, device=device) < 0.9 if self.masked else None, grad]

    def work(self, which: str, operands: list[Any]) -> tuple[float, float]:
        """The flops, and the bytes moved."""
        flops = 4 * prod(self.query) * self.key[2] / (2 if self.causal else 1)
        nbytes = 2 * (operands[0].nbytes + operands[1].nbytes)
        return (3.5 * flops, 3 * nbytes) if which == "train" else (flops, nbytes)

    def step(self, which: str, operands: list[Any]) -> Step:
        *inputs, mask, grad = operands
        q, k, v = leaves = [t.detach().requires_grad_(which == "train") for t in inputs]
        grouped = self.query[1] != self.key[1]

        def run() -> tuple[Tensor, ...]:
            out = scaled_dot_product_attention(q, k, v, mask, 0.0, self.causal, enable_gqa=grouped)
            gradients = torch.autograd.grad(out, leaves, grad) if which == "train" else ()
            return out.detach(), *gradients

        return run

    def calls(self, layout: str, which: str, dtype: str = "bf16") -> list[Task]:
        q, k, v, mask, grad = self.operands(dtype, "meta")
        options = Options(causal=self.causal, grouped=True)
        tasks = [*ATTENTION.describe(AttentionArgs(q, k, v, mask, options), INTERPRETER).tasks]
        if which == "train":
            stats, wanted = (
                torch.empty(2, prod(q.shape[:3]), device="meta"),
                (True, True, True, False),
            )
            args = AttentionGradArgs(q, k, v, mask, options, grad, stats, None, grad, wanted)
            tasks += ATTENTION_BACKWARD.describe(args, INTERPRETER).tasks
        return tasks


MATRIX_CASES: tuple[GemmCase | AttentionCase, ...] = (
    GemmCase("square", 8192, 8192, 8192, "nn"),
    GemmCase("vit.mlp", 25216, 3072, 768, "nt"),
    GemmCase("vit.mlp.wgrad", 3072, 768, 25216, "tn"),
    GemmCase("convnext.mlp", 401408, 384, 96, "nt"),
    GemmCase("llm.decode", 16, 14336, 4096, "nt"),
    GemmCase("vocabulary", 4096, 50257, 768, "nt"),
    GemmCase("batched", 512, 512, 64, "nt", 384),
    AttentionCase("llm", (4, 32, 4096, 128), (4, 32, 4096, 128), causal=True),
    AttentionCase("llm.gqa", (2, 32, 4096, 128), (2, 8, 4096, 128), causal=True),
    AttentionCase("unet", (2, 10, 4096, 64), (2, 10, 4096, 64)),
    AttentionCase("vit", (128, 12, 197, 64), (128, 12, 197, 64)),
    AttentionCase("masked", (16, 12, 512, 64), (16, 12, 512, 64), masked=True),
    AttentionCase("decode", (8, 32, 1, 128), (8, 8, 8192, 128)),
    AttentionCase("vae.512", (1, 1, 16384, 512), (1, 1, 16384, 512)),
    AttentionCase("videovae.384", (1, 1, 6240, 384), (1, 1, 6240, 384)),
)
