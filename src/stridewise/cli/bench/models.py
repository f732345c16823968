"""`stridewise bench models`: whole models, stock beside ours."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path

import torch
import typer
from rich.console import Console

from stridewise.cli.bench import model_timing
from stridewise.cli.bench.model_timing import EVERY, FAMILIES
from stridewise.cli.common import checked, fail, gpu_handle, table, versions

NAMES = (*FAMILIES, *EVERY)


def _require(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        fail(f"{purpose} needs {package}: pip install {package}")


def bench_models(
    names: Sequence[str], compiled: bool, jobs: int, as_json: bool, plot: Path | None
) -> None:
    checked("model", names, NAMES)
    models = [model for name in names or ["models"] for model in FAMILIES.get(name, [name])]
    names = list(dict.fromkeys(models))
    for name in names:
        _require(EVERY[name].package, name)
    if plot:
        _require("matplotlib", "--plot")
        if plot.suffix not in (".svg", ".png", ".pdf") or not plot.parent.is_dir():
            fail(f"--plot takes an .svg, .png or .pdf file in a folder that exists, not {plot}", 2)
    gpu_handle("the benchmark")
    setups = model_timing.COMPILED if compiled else model_timing.EAGER
    try:
        runs = list(model_timing.measure(names, setups, jobs))
    except torch.OutOfMemoryError:
        fail("the GPU has too little memory: both sides of a model need up to 40 GB for each job")
    summary = model_timing.summarise(runs)
    report: dict[str, object] = versions()
    report |= {"runs": list(map(dataclasses.asdict, runs)), "summary": summary}
    if as_json:
        typer.echo(json.dumps(report, indent=1))
    else:
        _show(str(report["device"]), runs)
    if wrong := [str(row["model"]) for row in summary if row["better_setup"] is None]:
        fail(f"wrong results: {', '.join(wrong)}")
    if plot:
        from stridewise.cli.bench.chart import draw

        draw(str(report["device"]), runs, plot)


def _show(device: str, runs: Sequence[model_timing.Run]) -> None:
    stock = {(run.model, run.layout, run.mode): run for run in runs if not run.ours}
    lines = []
    for ours in (run for run in runs if run.ours):
        pair = (stock[ours.model, ours.layout, ours.mode], ours)
        times = [*[f"{run.step_ms:.1f}" for run in pair], f"{pair[0].step_ms / ours.step_ms:.2f}x"]
        peaks = " / ".join(f"{run.peak_mb:.0f}" for run in pair)
        firsts = " / ".join(f"{run.first_step_s:.0f}" for run in pair)
        lines.append([ours.model, ours.layout, ours.mode, *times, peaks, firsts])
    numbers = ["stock ms", "ours ms", "gain", "peak MB", "first step s"]
    Console().print(device, table(["model", "layout", "mode"], numbers, lines))
