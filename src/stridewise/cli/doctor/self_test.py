"""Runs every solver on every device, whatever verdicts are stored."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from stridewise.cli.bench.operators import Planned
from stridewise.core.errors import Unsupported, refusal
from stridewise.ops import families
from stridewise.runtime.handle import CPU, Handle, handle_for, interpreting, require_supported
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


def jobs_for(handle: Handle) -> Iterator[Planned]:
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
    jobs = list(jobs_for(handle))
    handle.load(v for f, problem, c in jobs for v in variants_of(f, problem, handle.arch, [c]))
    for job in jobs:
        what, fault = " ".join(job.family.describe(job.problem).split()[:4]), fault_of(handle, job)
        outcome = f"FAILED: {fault}" if fault else "ok"
        yield f"  {handle.arch.name} {job.best.solver} {what}: {outcome}", not fault


def fault_of(handle: Handle, job: Planned) -> str:
    """Compiles, loads, launches and checks the job's kernels. Gives "" if all of that works."""
    family, problem, candidate = job
    try:
        recipe = family.build(problem, handle.arch, candidate)
        handle.bind(candidate, recipe)
        variants = [launch.variant for launch in handle.lower(recipe)]
        run_check(handle, family, problem, candidate, variants)
    except KernelError as error:
        return str(error)
    except (RuntimeError, OSError) as error:  # a kernel's fault shows in a later call of PyTorch's
        return cause_of(error)
    return ""


def cause_of(error: Exception) -> str:
    """PyTorch follows a GPU's error with lines of advice."""
    return str(error).partition("\n")[0] or type(error).__name__


def distinct_cards() -> list[Handle]:
    """The first GPU of each name, among those on which our kernels can run."""
    first: dict[str, int] = {}
    for index in range(torch.cuda.device_count()):
        if not refusal(require_supported, index):
            first.setdefault(torch.cuda.get_device_name(index), index)
    return list(map(handle_for, first.values()))
