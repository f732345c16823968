"""Checks and times our tiles and the vendor's library on the GEMMs of typical layers, and fits
both sides' costs to those times. Fitting needs SciPy.

    python benchmarks/gemm_sweep.py sweep times.jsonl
    python benchmarks/gemm_sweep.py fit h100 times.jsonl
"""

from __future__ import annotations

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import typer
from fit import fit_positive
from json_text import write_json

from stridewise.device import profile as profiles
from stridewise.device.arch import Arch, named
from stridewise.ops.common.costs import Cost, predict
from stridewise.ops.common.tiles import tables_of
from stridewise.ops.gemm import configs, hopper, pointer
from stridewise.ops.gemm.cases import GemmCase
from stridewise.ops.gemm.configs import Config, Tile, tiles_for
from stridewise.ops.gemm.family import family
from stridewise.ops.gemm.policy import Rates, kind_of, vendor_time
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
_VENDOR_GUESS = Rates(5.0, 650e6, 2.6e6, 1500.0)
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


class Swept(NamedTuple):
    problem: GemmProblem
    stock: float
    times: dict[tuple[str, Any], float]  # by solver and config


def read(path: Path) -> Iterator[Swept]:
    for record in map(json.loads, path.read_text().splitlines()):
        times: dict[tuple[str, Any], float] = {
            (solver, Config(Tile(*tile), num_splits)): time
            for solver, (tile, num_splits), time, _ in record["times"]
            if time is not None
        }
        yield Swept(problem_of(GemmCase(*record["case"][:6])), record["stock"], times)


def fit_tile(sweeps: Sequence[Swept], arch: Arch, solver: str, tile: Tile, known: Cost) -> Cost:
    samples = []
    for swept in sweeps:
        for (name, config), time in swept.times.items():
            if (name, config.tile) == (solver, tile):
                choices = {hopper.NAME: hopper, pointer.NAME: pointer}[name].choices
                _, cost, work = next(c for c in choices(swept.problem, arch) if c[0] == tile)
                samples.append((work, config.num_splits, cost.launch - known.launch, time))

    def errors(values: Any) -> Any:
        cost = Cost(*map(float, values))
        return np.log(
            [
                (repack_us + predict(cost, tile.blocks_per_sm, work, num_splits, arch)) / time
                for work, num_splits, repack_us, time in samples
            ]
        )

    return Cost(*fit_positive(errors, known[:4], (0.1, 0.05, 0.05, 0.05))) if samples else known


def fit_vendor(sweeps: Sequence[Swept]) -> Rates:
    def errors(values: Any) -> Any:
        return np.log([vendor_time(s.problem, Rates(*values)) / s.stock for s in sweeps])

    return Rates(*fit_positive(errors, _VENDOR_GUESS, (0.05, 0.02, 0.02, 0.02)))


def score(sweeps: Sequence[Swept], arch: Arch) -> str:
    regrets, speedups = [], []
    for swept in sweeps:
        ranked = family.candidates(swept.problem, arch)
        best = next(c for c in ranked if (c.solver, c.config) in swept.times)
        time = swept.times[best.solver, best.config]
        regrets.append(time / min(swept.times.values()))
        speedups += [swept.stock / time] * family.gains(swept.problem, arch, best.microseconds)
    return (
        f"of {len(sweeps)} products, the default plan takes {geometric_mean(regrets):.3f} times "
        f"the best; auto takes {len(speedups)}, at {geometric_mean(speedups):.3f} times cuBLAS's "
        f"speed, a tenth under {np.percentile(speedups, 10):.2f}, and at worst {min(speedups):.2f}"
    )


@app.command()
def fit(card: str, times: Path) -> None:
    """Fits two products in three, scores the third, and rewrites the card's costs."""
    path, sweeps = profiles.FOLDER / f"{card}.json", list(read(times))
    figures, fitted = json.loads(path.read_bytes()), [s for i, s in enumerate(sweeps) if i % 3]
    profile = profiles.profile_for(figures["architecture"], figures["device_name"])
    arch = named(profile.architecture)._replace(profile=profile)
    table = {
        f"{solver}.{key}": [
            tile._asdict() | {"cost": fit_tile(fitted, arch, solver, tile, cost)._asdict()}
            for tile, cost in tiles_for(arch, solver, key)
        ]
        for solver, key in (("hopper", "half"), ("pointer", "half"), ("pointer", "row"))
    }
    figures["cublas_rates"] = rates = {
        kind: fit_vendor([s for s in fitted if kind_of(s.problem) == kind])._asdict()
        for kind in sorted({kind_of(swept.problem) for swept in fitted})
    }
    profile = replace(profile, cublas_rates=rates, tiles=profile.tiles | {"gemm": table})
    print(score(sweeps[::3], arch._replace(profile=profile)))
    if card == profiles.REFERENCE:
        tables = tables_of("gemm")
        tables[arch.generation] |= table
        write_json(Path(configs.__file__).with_suffix(".json"), tables)
    else:
        figures["tiles"] = profile.tiles
    write_json(path, figures)


if __name__ == "__main__":
    app()
