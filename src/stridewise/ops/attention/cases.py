"""The attention calls that the benchmark and the self-test run."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.device.arch import INTERPRETER, Arch
from stridewise.ops.attention.operator import ATTENTION, ATTENTION_BACKWARD
from stridewise.ops.attention.signature import AttentionArgs, Options
from stridewise.ops.common.case import Device, Job, TimedPass, operand
from stridewise.runtime.dispatch.operator import Task
from stridewise.runtime.handle import Handle


class AttentionCase(NamedTuple):
    name: str
    query: tuple[int, ...]
    key: tuple[int, ...]
    causal: bool = False
    masked: bool = False  # by a boolean [batch, 1, queries, keys]
    family: str = "attention"
    layouts: tuple[str, ...] = ("first",)

    @property
    def passes(self) -> tuple[str, ...]:
        return ("fwd", "train") if self.query[2] > 1 else ("fwd",)

    def args(self, dtype: str, device: Device) -> AttentionArgs:
        q, k, v = (operand(s, "first", dtype, device) for s in (self.query, self.key, self.key))
        shape = (self.query[0], 1, self.query[2], self.key[2])
        mask = torch.rand(shape, device=device) < 0.9 if self.masked else None
        return AttentionArgs(
            q, k, v, mask, Options(causal=self.causal, grouped=self.query[1] != self.key[1])
        )

    def tasks(
        self, layout: str, which: str, dtype: str = "bf16", arch: Arch = INTERPRETER
    ) -> Sequence[Task]:
        call = ATTENTION.describe(args := self.args(dtype, "meta"), arch)
        if which == "fwd":
            return call.tasks
        saved = ATTENTION.save(
            args, [args.q, torch.empty(2, prod(self.query[:3]), device="meta"), None]
        )
        saved = saved._replace(grad=args.q, wanted=(True, True, True, False))
        return [*call.tasks, *ATTENTION_BACKWARD.describe(saved, arch).tasks]

    def timed_pass(self, layout: str, which: str, dtype: str, on: Handle) -> TimedPass:
        args = self.args(dtype, on.device)
        grad = operand(self.query, "first", dtype, on.device)
        trains = which == "train"
        q, k, v = leaves = [t.requires_grad_(trains) for t in (args.q, args.k, args.v)]

        def step() -> Sequence[Tensor]:
            out = F.scaled_dot_product_attention(
                q, k, v, args.mask, 0.0, self.causal, enable_gqa=args.options.grouped
            )
            return out.detach(), *(torch.autograd.grad(out, leaves, grad) if trains else ())

        flops = 4 * q.numel() * self.key[2] / (2 if self.causal else 1)
        nbytes = 2 * (q.nbytes + k.nbytes)
        return TimedPass(step, flops * (3.5 if trains else 1), nbytes * (3 if trains else 1))


BENCHMARK = [
    AttentionCase("llm", (4, 32, 4096, 128), (4, 32, 4096, 128), causal=True),
    AttentionCase("llm.gqa", (2, 32, 4096, 128), (2, 8, 4096, 128), causal=True),
    AttentionCase("unet", (2, 10, 4096, 64), (2, 10, 4096, 64)),
    AttentionCase("vit", (128, 12, 197, 64), (128, 12, 197, 64)),
    AttentionCase("masked", (16, 12, 512, 64), (16, 12, 512, 64), masked=True),
    AttentionCase("decode", (8, 32, 1, 128), (8, 8, 8192, 128)),
    AttentionCase("vae.512", (1, 1, 16384, 512), (1, 1, 16384, 512)),
    AttentionCase("videovae.384", (1, 1, 6240, 384), (1, 1, 6240, 384)),
]
SELF_TEST = [
    Job(AttentionCase("", (1, 2, 200, 64), (1, 2, 200, 64), causal=True), "first", "train"),
    Job(AttentionCase("", (1, 2, 1, 512), (1, 1, 200, 512)), "first", "fwd"),
]
