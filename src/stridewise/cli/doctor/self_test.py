"""Runs every solver on every device, whatever verdicts are stored."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from stridewise.cli.bench.operators import Planned
from stridewise.core.errors import Unsupported
from stridewise.ops import families
from stridewise.runtime.handle import CPU, Handle, handle_for, interpreting
from stridewise.runtime.jit.triton_api import KernelError
from stridewise.runtime.tuning.trials import variants_of
from stridewise.runtime.verify.spot_check import run_check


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


def _jobs(handle: Handle) -> Iterator[Planned]:
    """Each problem with the best candidate of each solver that applies, in TF32 and without."""
    jobs = [job for name in families.NAMES for job in families.module_of(name, "cases").SELF_TEST]
    for family, described, *_ in [task for job in jobs for task in job.tasks(handle.arch)]:
        problems = [described]
        if getattr(described, "precision", "") in ("fp32", "tf32"):
            problems = [described._replace(tf32=tf32) for tf32 in {False, handle.arch.has_tf32}]
        for problem in problems:
            leaders = {c.solver: c for c in reversed(family.candidates(problem, handle.arch))}
            yield from (Planned(family, problem, candidate) for candidate in leaders.values())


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
