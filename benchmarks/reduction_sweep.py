"""Checks and times the tiles of the benchmark's reductions, norms and layout ops, as JSON lines.

python benchmarks/reduction_sweep.py times.jsonl --match batch_norm
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple, cast

import typer

from stridewise.core.family import Candidate
from stridewise.device.arch import Arch
from stridewise.ops.common.case import Case
from stridewise.ops.families import benchmark_cases
from stridewise.ops.layout.cases import LayoutCase
from stridewise.ops.reduce.engine.problem import Problem
from stridewise.runtime.handle import Handle, handle_for
from stridewise.runtime.jit import workers
from stridewise.runtime.tuning import trials
from stridewise.runtime.tuning.timing import Stopwatch


class Job(NamedTuple):
    name: str
    family: Any
    problem: Any
    candidates: list[Candidate]


def jobs_of(cases: Iterable[Case], arch: Arch, slack: float) -> Iterator[Job]:
    """Each pass, with the candidates predicted within `slack` times the best."""
    for case in cases:
        passes = case.passes if isinstance(case, LayoutCase) else case.passes[-1:]
        for layout, which in product(case.layouts, passes):
            for family, problem, *_ in case.tasks(layout, which):
                ranked = family.candidates(problem, arch)
                likely = [c for c in ranked if c.microseconds <= slack * ranked[0].microseconds]
                op = cast(Problem, problem).op  # a layout problem has one too
                yield Job(f"{case.name} {layout} {which} {op}", family, problem, likely)


def measure(job: Job, handle: Handle, stopwatch: Stopwatch) -> dict[str, Any]:
    name, family, problem, candidates = job
    trial = family.make_trial(problem, handle.device)
    outcomes = trials.measure(handle, family, problem, trial, candidates, stopwatch, 3)
    return {"name": name, "times": [[*o.candidate, o.microseconds, o.failure] for o in outcomes]}


def main(
    output: Path,
    match: Annotated[str, typer.Option(help="A pattern for the cases' names.")] = "",
    slack: float = 1.1,
) -> None:
    handle = handle_for()
    cases = benchmark_cases("reduce", "norm", "layout")
    cases = [case for case in cases if re.search(match, case.name)]
    jobs = list(jobs_of(cases, handle.arch, slack))
    variants = [
        v for j in jobs for v in trials.variants_of(j.family, j.problem, handle.arch, j.candidates)
    ]
    list(workers.compile_on_every_core(variants, handle.arch))
    stopwatch = Stopwatch(handle.device, sleep_us=200)
    with output.open("a") as lines:
        for job in jobs:
            print(json.dumps(measure(job, handle, stopwatch)), file=lines, flush=True)


if __name__ == "__main__":
    typer.run(main)
