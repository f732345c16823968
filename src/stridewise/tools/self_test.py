"""Runs every solver on every device, whatever verdicts are stored."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from stridewise.core.errors import Unsupported
from stridewise.core.family import Candidate
from stridewise.core.view import make_view
from stridewise.ops.conv.family import family as conv
from stridewise.ops.conv.problem import BIAS_GRAD, ConvProblem, Moments, W
from stridewise.ops.conv.ranking import SPECIALISTS
from stridewise.runtime.handle import CPU, Handle, handle_for, interpreting
from stridewise.runtime.jit.triton_api import KernelError
from stridewise.runtime.tuning.trials import variants_of
from stridewise.runtime.verify.spot_check import run_check
from stridewise.tools.cases import PASSES, ConvCase
from stridewise.tools.layout_cases import LayoutCase
from stridewise.tools.matrix_cases import AttentionCase, GemmCase
from stridewise.tools.reduction_cases import ReductionCase

_CASE = ConvCase("", "", (8, 64, 63, 64), (96, 64, 3, 3), (2, 1), (1, 1), (1, 1), False, (0, 0), 1)
_SPECIAL = [
    (_CASE._replace(input=(4, 32, 20, 24), weight=(32, 1, 3, 3), groups=32), "first"),
    (_CASE._replace(input=(4, 32, 20, 24), weight=(32, 4, 3, 3), groups=8), "last"),
    (_CASE._replace(input=(4, 32, 20, 24), weight=(3, 32, 3, 3)), "last"),
    (
        _CASE._replace(weight=(32, 4, 4, 4), input=(4, 4, 32, 32), stride=(4, 4), padding=(0, 0)),
        "last",
    ),
]
_LAYOUT = LayoutCase("", "reflect", (2, 8, 20, 24), (1, 2, 2, 1))
_OTHERS: list[tuple[Any, str]] = [
    (GemmCase("", 200, 136, 264, "nt"), "first"),
    (GemmCase("", 2, 132, 264, "nt"), "first"),
    (AttentionCase("", (1, 2, 200, 64), (1, 2, 200, 64), causal=True), "first"),
    (AttentionCase("", (1, 2, 1, 512), (1, 1, 200, 512)), "first"),
    (ReductionCase("reduce", "", "argmax", (24, 9000), 1), "first"),
    (ReductionCase("reduce", "", "softmax", (24, 200), 1), "first"),
    (ReductionCase("norm", "", "layer_norm", (200, 96), 0), "first"),
    (ReductionCase("norm", "", "group_norm", (2, 32, 40, 40), 4), "last"),
    (ReductionCase("norm", "", "batch_norm", (64, 16, 7, 7), 0), "first"),
]


def run_self_test() -> Iterator[tuple[str, bool]]:
    """A line for each check, and whether it passed."""
    indices = [CPU] if interpreting() else list(range(torch.cuda.device_count()))
    if not indices:
        yield "  no GPU is visible; set TRITON_INTERPRET=1 to test in the interpreter", False
    for index in indices:
        try:
            yield from _test_device(handle_for(index))
        except Unsupported as reason:
            yield f"  device {index}: {reason}", False


def _problems(handle: Handle) -> Iterator[ConvProblem]:
    settings = [("last", "bf16"), ("first", "fp16"), ("last", "fp32")]
    for (layout, dtype), which in product(settings, PASSES):
        problem = _CASE.problem(layout, which, dtype)
        yield problem._replace(tf32=False)
        if problem.tf32 and handle.arch.has_tf32:
            yield problem
    yield _CASE.problem("last", "fwd")._replace(moments=Moments(1, _CASE.weight[0]))
    bias = make_view(W, "fp32", problem.y.shape[1:2], (1,))
    yield problem._replace(direction=BIAS_GRAD, w=bias, tf32=False)


def _jobs(handle: Handle) -> Iterator[tuple[Any, Any, Candidate]]:
    """Each problem with each solver's best candidate."""
    problems: list[tuple[Any, Any]] = [(conv, problem) for problem in _problems(handle)]
    for case, layout in _OTHERS:
        problems += [call[:2] for call in case.calls(layout, case.passes[-1])]
    for which in _LAYOUT.passes:
        problems += [call[:2] for call in _LAYOUT.calls("first", which)]
    for (special, layout), which in product(_SPECIAL, ("fwd", "wgrad")):
        problem = special.problem(layout, which)
        leaders = {c.solver: c for c in reversed(conv.candidates(problem, handle.arch))}
        yield from ((conv, problem, c) for name, c in leaders.items() if name in SPECIALISTS)
    for family, problem in problems:
        leaders = {c.solver: c for c in reversed(family.candidates(problem, handle.arch))}
        yield from ((family, problem, candidate) for candidate in leaders.values())


def _test_device(handle: Handle) -> Iterator[tuple[str, bool]]:
    jobs = list(_jobs(handle))
    handle.load(v for f, problem, c in jobs for v in variants_of(f, problem, handle.arch, [c]))
    for family, problem, candidate in jobs:
        try:
            recipe = family.build(problem, handle.arch, candidate)
            handle.bind(candidate, recipe)
            variants = [launch.variant for launch in handle.lower(recipe)]
            run_check(handle, family, problem, candidate, variants)
            fault = ""
        except KernelError as error:
            fault = str(error)
        what = " ".join(family.describe(problem).split()[:4])
        outcome = f"FAILED: {fault}" if fault else "ok"
        yield f"  {handle.arch.name} {candidate.solver} {what}: {outcome}", not fault
