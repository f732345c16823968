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
from stridewise.cli.bench.model_timing import EVERY, FAMILIES, Run, paired, speedup
from stridewise.cli.common import checked, fail, gpu_handle, table, timing_progress, versions

NAMES = (*FAMILIES, *EVERY)
_NO_MEMORY = "the GPU has too little memory: both sides of a model need up to 40 GB for each job"


def _require(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        fail(f"{purpose} needs {package}: pip install {package}")


def bench_models(
    names: Sequence[str], level: str, jobs: int, as_json: bool, plot: Path | None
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
    runs, failures = _measure(names, level, jobs)
    summary = model_timing.summarise(runs)
    report: dict[str, object] = versions()
    report |= {"runs": list(map(dataclasses.asdict, runs)), "summary": summary}
    report["failures"] = failures
    if as_json:
        typer.echo(json.dumps(report, indent=1))
    else:
        _show(str(report["device"]), runs)
    if complaints := [*failures, *_wrong_results(runs)]:
        fail("\nstridewise: ".join(complaints))
    if plot:
        from stridewise.cli.bench.chart import draw

        draw(str(report["device"]), runs, plot)


def _measure(names: Sequence[str], level: str, jobs: int) -> tuple[list[Run], list[str]]:
    """A round that fails is described, and costs no other round its figures."""
    runs, failures = [], []
    for models in timing_progress([names[i : i + jobs] for i in range(0, len(names), jobs)]):
        try:
            runs += model_timing.measure(models, level)
        except RuntimeError as error:
            why = _NO_MEMORY if isinstance(error, torch.OutOfMemoryError) else error
            failures.append(f"{' or '.join(models)} failed: {why}")
    return runs, failures


def _wrong_results(runs: Sequence[Run]) -> list[str]:
    return [
        f"wrong results: {ours.model} ({ours.layout}, {ours.mode}) is {ours.output_error:.3g} from "
        f"fp32 in its output and {ours.gradient_error:.3g} in its gradients, where stock is "
        f"{stock.output_error:.3g} and {stock.gradient_error:.3g}"
        for stock, ours in paired(runs)
        if ours.step_ms is None
    ]


def _times(stock: float | None, ours: float | None) -> list[str]:
    gain = speedup(stock, ours)
    times = ["WRONG" if ms is None else f"{ms:.1f}" for ms in (stock, ours)]
    return [*times, f"{gain:.2f}x" if gain else ""]


def _show(device: str, runs: Sequence[Run]) -> None:
    """Two tables, since one would not fit 80 columns."""
    steps, kernels = [], []
    for stock, ours in paired(runs):
        label = [ours.model, ours.layout, ours.mode]
        peaks = f"{stock.peak_mb:.0f} / {ours.peak_mb:.0f}"
        firsts = f"{stock.first_step_s:.0f} / {ours.first_step_s:.0f}"
        steps.append([*label, *_times(stock.step_ms, ours.step_ms), firsts])
        kernels.append([*label, *_times(stock.kernel_ms, ours.kernel_ms), peaks])
    console, labels, times = Console(), ["layout", "mode"], ["stock ms", "ours ms", "gain"]
    console.print(device, table(["wall time", *labels], [*times, "first step s"], steps))
    console.print(table(["kernel time", *labels], [*times, "peak MB"], kernels))
