"""Checks and times our tiles and the vendor's library on the GEMMs of typical layers, and fits both
sides' costs to those times. Fitting needs SciPy.

    python benchmarks/gemm_sweep.py sweep times.jsonl
    python benchmarks/gemm_sweep.py fit times.jsonl
"""

from __future__ import annotations

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import torch
import typer

from stridewise.ops.gemm.cases import GemmCase
from stridewise.ops.gemm.family import family
from stridewise.ops.gemm.problem import GemmProblem
from stridewise.ops.gemm.reference import make_trial, vendor_call
from stridewise.runtime.handle import handle_for
from stridewise.runtime.jit import workers
from stridewise.runtime.tuning import trials
from stridewise.runtime.tuning.timing import Stopwatch

app = typer.Typer()

_DECODED = (1, 1, 1, 2, 4, 8, 16, 32)
_TOKENS = (64, 128, 154, 256, 394, 512, 1000, 1024, 2048, 3152, 3992, 4096, 6272, 8192, 25088)
_WIDTHS = (96, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 3072, 4096)
_LENGTHS = (16, 36, 49, 49, 64, 77, 100, 128, 144, 197, 256)
_MAX_VOLUME = 3 << 33  # about 80 microseconds on an H100


def cases(count: int) -> Iterator[GemmCase]:
    """Linear layers in decoding and in their three training passes, and attention by hand."""
    dice = random.Random(0)
    while count:
        k = dice.choice(_WIDTHS)
        n = int(k * dice.choice((1, 1, 1, 3, 4, 0.25, 8)))
        n, k = dice.choice(((n, k), (k, n)))
        m, length, head = dice.choice(_TOKENS), dice.choice(_LENGTHS), dice.choice((32, 64))
        batch = dice.choice((24, 96, 384, 3072, 12288))
        case = dice.choice(
            [
                *[GemmCase("", dice.choice(_DECODED), 2 * n, 2 * k, "nt")] * 2,
                *[GemmCase("", m, n, k, "nt")] * 3,
                GemmCase("", m, k, n, "nn"),
                GemmCase("", n, k, m, "tn"),
                GemmCase("", length, length, head, dice.choice(("nn", "nt")), batch),
                GemmCase("", length, head, length, dice.choice(("nn", "tn")), batch),
            ]
        )
        elements = case.batch * case.rows * case.columns
        if elements * case.terms <= _MAX_VOLUME and max(elements, n * k) <= 1 << 26:
            count -= 1
            yield case


def problem_of(case: GemmCase) -> GemmProblem:
    return cast("GemmProblem", case.tasks("first", "fwd")[0].problem)


@app.command()
def sweep(output: Path, count: int = 280, slack: float = 1.8) -> None:
    handle, jobs = handle_for(torch.cuda.current_device()), []
    for case in cases(count):
        ranked = family.candidates(problem := problem_of(case), handle.arch)
        likely = [c for c in ranked if c.microseconds < slack * ranked[0].microseconds]
        jobs.append((case, problem, trials.shortlist(likely, slack)))
    variants = [v for _, p, some in jobs for v in trials.variants_of(family, p, handle.arch, some)]
    print(f"compiled {len(list(workers.compile_on_every_core(variants, handle.arch)))} kernels")
    stopwatch = Stopwatch(handle.device, sleep_us=100)
    with output.open("a") as lines:
        for case, problem, some in jobs:
            trial = make_trial(problem, handle.device)
            outcomes = list(trials.measure(handle, family, problem, trial, some, stopwatch, 3))
            stock = stopwatch.medians([vendor_call(problem, trial)], 7)[0]
            times = [[o.candidate.solver, o.candidate.config, *o[1:]] for o in outcomes]
            print(
                json.dumps({"case": case, "stock": stock, "times": times}), file=lines, flush=True
            )


if __name__ == "__main__":
    app()
