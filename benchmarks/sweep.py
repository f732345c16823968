"""Checks and times every candidate of many convolutions: the data that the cost model is fitted to.

python benchmarks/sweep.py times.jsonl --family dense --layout last
"""

from __future__ import annotations

import json
import re
import time
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from stridewise.core.family import Candidate
    from stridewise.ops.conv.problem import ConvProblem

Names = Annotated[list[str] | None, typer.Option()]


def main(
    output: Path,
    family: Names = None,
    layout: Names = None,
    dtype: Names = None,
    solver: Names = None,
    which: Names = None,
    match: Annotated[str, typer.Option(help="A pattern for the cases' names.")] = "",
    models: Annotated[bool, typer.Option(help="Take the convolutions of real models.")] = False,
    every: Annotated[int, typer.Option(help="Take every n-th case.")] = 1,
    stock: Annotated[bool, typer.Option(help="Time stock PyTorch too.")] = True,
    skip: Annotated[int, typer.Option(help="Start at this case.")] = 0,
    slack: float = 2.0,
    per_tile: int = 2,
) -> None:
    import torch

    from stridewise.ops.conv import cases
    from stridewise.ops.conv.family import family as conv
    from stridewise.ops.conv.reference import make_trial
    from stridewise.runtime.handle import handle_for
    from stridewise.runtime.jit import workers
    from stridewise.runtime.tuning import trials
    from stridewise.runtime.tuning.timing import Stopwatch

    handle, began = handle_for(torch.cuda.current_device()), time.monotonic()
    chosen = cases.load_cases(Path(__file__).with_name("model_cases.json") if models else None)
    chosen = [c for c in chosen if c.family in (family or ("dense", "sequence"))]
    chosen = [c for c in chosen if re.search(match, c.name)][skip::every]
    jobs: list[tuple[Any, list[str], ConvProblem, list[Candidate]]] = []
    for case, *setting in product(
        chosen, layout or ["last"], which or cases.PASSES, dtype or ["bf16"]
    ):
        problem = case.problem_on(handle.arch, *setting)
        ranked = [
            c for c in conv.candidates(problem, handle.arch) if not solver or c.solver in solver
        ]
        jobs.append((case, setting, problem, trials.shortlist(ranked, slack, per_tile)))
    variants = [
        v for *_, p, shortlist in jobs for v in trials.variants_of(conv, p, handle.arch, shortlist)
    ]
    count = sum(1 for _ in workers.compile_on_every_core(variants, handle.arch))
    print(f"compiled {count} kernels in {time.monotonic() - began:.0f} s")

    stopwatch = Stopwatch(handle.device, sleep_us=200)
    with output.open("a") as lines:
        for case, setting, problem, shortlist in jobs:
            trial = make_trial(problem, handle.device)
            outcomes = list(trials.measure(handle, conv, problem, trial, shortlist, stopwatch, 3))
            call = case.stock_call(setting[0], setting[1], trial.operands)
            record = {
                "case": case,
                "setting": setting,
                "stock": stopwatch.medians([call], 5)[0] if stock else None,
                "times": [
                    [o.candidate.solver, o.candidate.config, o.microseconds, o.failure]
                    for o in outcomes
                ],
            }
            print(json.dumps(record), file=lines, flush=True)
    print(
        f"timed {sum(len(job[-1]) for job in jobs)} candidates in {time.monotonic() - began:.0f} s"
    )


if __name__ == "__main__":
    typer.run(main)
