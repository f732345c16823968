"""Times each of the compile backend's rules, on and off, and prints one line of JSON for each.

python benchmarks/fusion_gains.py
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.compiler import late_fusions
from stridewise.compiler.backend import compile_graph
from stridewise.fusion import rules
from stridewise.runtime.tuning.timing import Stopwatch


class Example(NamedTuple):
    function: Callable[[Tensor, Tensor, Tensor], Tensor]  # of an image, a filter and a vector
    trains: bool = False  # under autocast


def _conv(x: Tensor, w: Tensor) -> Tensor:
    return F.conv2d(x, w, padding=1)


def _normed(x: Tensor, vector: Tensor) -> Tensor:
    return F.group_norm(x, 32, vector, vector)


def _block(x: Tensor, w: Tensor, vector: Tensor) -> Tensor:
    return _conv(y := _conv(x, w), w) + y


EXAMPLES = {
    "padding": Example(lambda x, w, v: F.conv2d(F.pad(x, (2, 0, 2, 0)), w)),
    "upsampling": Example(lambda x, w, v: _conv(F.interpolate(x, scale_factor=2.0), w)),
    "batch_norm": Example(lambda x, w, v: F.batch_norm(_conv(x, w), v, v, v, v)),
    "residual": Example(lambda x, w, v: _conv(x, w) + x),
    "activation": Example(lambda x, w, v: _conv(F.silu(_normed(x, v)), w)),
    "rounding": Example(lambda x, w, v: _conv(_normed(x, v), w), trains=True),
    "statistics": Example(lambda x, w, v: _conv(_normed(_conv(x, w), v), w)),
    "cancelled_bias": Example(
        lambda x, w, v: F.batch_norm(F.conv2d(x, w, v, 1, 1), None, None, training=True),
        trains=True,
    ),
    "accumulation": Example(_block, trains=True),
}


def _step(example: Example, without: str | None) -> Callable[[], list[Tensor]]:
    """Compiled and run once. The image is 8 x 128 x 256 x 256, and the filter 3 x 3."""
    torch.manual_seed(0)
    x, w = torch.randn(8, 256, 256, 128, device="cuda"), torch.randn(128, 3, 3, 128, device="cuda")
    tensors = [x.movedim(3, 1).bfloat16(), (w / 34).movedim(3, 1), w[:, 0, 0, 0].exp()]
    tensors = [t.requires_grad_() if example.trains else t.bfloat16() for t in tensors]
    compiled = torch.compile(example.function, backend=lambda *graph: compile_graph(*graph))

    def step() -> list[Tensor]:
        with torch.autocast("cuda", torch.bfloat16, enabled=example.trains):
            y = compiled(*tensors)
        return [y, *torch.autograd.grad(y, tensors[0], tensors[0])] if example.trains else [y]

    early = {rule: steps for rule, steps in rules.RULES.items() if rule.__name__ != without}
    late = [rule for rule in late_fusions.RULES if rule.__name__ != without]
    with mock.patch.object(rules, "RULES", early), mock.patch.object(late_fusions, "RULES", late):
        step()
    return step


def gain(rule: str, stopwatch: Stopwatch) -> dict[str, Any]:
    steps = [_step(EXAMPLES[rule], without) for without in (rule, None)]
    for off, on in zip(*[step() for step in steps], strict=True):
        if not torch.dist(off.float(), on.float()) <= 0.01 * off.float().norm():
            raise AssertionError(f"the {rule} rule changes the result")
    off_us, on_us = stopwatch.medians(steps, 7)
    return {"rule": rule, "off_us": off_us, "on_us": on_us, "gain": off_us / on_us}


if __name__ == "__main__":
    with torch.compiler.config.patch(force_disable_caches=True):  # type: ignore[attr-defined]
        for name in EXAMPLES:
            print(json.dumps(gain(name, Stopwatch(torch.device("cuda")))))
