"""`stridewise bench`: stock beside ours beside the floor."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from stridewise.cli.common import (
    Dtypes,
    Layouts,
    Names,
    Passes,
    benchmark_jobs,
    checked,
    compile_with_progress,
    fail,
    gpu_handle,
    table,
    timing_progress,
    versions,
)
from stridewise.runtime.settings import BACKENDS, Settings

if TYPE_CHECKING:
    from stridewise.cli.bench.operators import Row, Summary
    from stridewise.ops.common.case import Job

_NAMES = "Families or cases of operators, by default all. "
_NAMES += "Or models: `models`, `host-bound`, `third-party`, `zoo`, or their names."
_COMPILED = ("gain on compiled", "our backend's")


def bench(
    names: Annotated[Names, typer.Argument(help=_NAMES)] = None,
    layout: Layouts = None,
    passes: Passes = None,
    dtype: Dtypes = None,
    backend: Annotated[str, typer.Option(help="auto, triton or vendor.")] = "auto",
    solver: Annotated[str | None, typer.Option(help="Time this solver alone.")] = None,
    compiled: Annotated[
        bool,
        typer.Option("--compiled", help="Time torch.compile too, where a case has it."),
    ] = False,
    fused: Annotated[bool, typer.Option("--fused", help="Time models after `fuse`.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")] = False,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the models' times into this file.")
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Models that compile side by side.")] = 1,
) -> None:
    """Time stock PyTorch and Stridewise on this GPU, and check every result."""
    from stridewise.cli.bench.models import NAMES, bench_models

    if fused and compiled:
        fail("choose one of --fused and --compiled", 2)
    if plot or fused or set(NAMES).intersection(names or ()):
        if layout or passes or dtype or solver or backend != "auto":
            fail("--layout, --pass, --dtype, --solver and --backend are for operators alone", 2)
        level = "fused" if fused else "compiled" if compiled else "eager"
        bench_models(names or [], level, jobs, as_json, plot)
    else:
        checked("backend", [backend], BACKENDS)
        ours = Settings(backend="triton" if solver else backend, solver=solver)
        _bench_operators(
            benchmark_jobs(names, layout, passes, dtype, solver), ours, compiled, as_json
        )


def _bench_operators(jobs: list[Job], ours: Settings, compiled: bool, as_json: bool) -> None:
    handle = gpu_handle("the benchmark")

    from stridewise.cli.bench import host_time
    from stridewise.cli.bench import operators as tool
    from stridewise.runtime.tuning.timing import Stopwatch

    host = host_time.measure({job.case.family for job in jobs}, ours._replace(backend="triton"))
    compile_with_progress(tool.needed_kernels(jobs, handle.arch, ours.solver), handle.arch)
    stopwatch = Stopwatch(handle.device)
    rows = [tool.measure(job, handle, ours, stopwatch, compiled) for job in timing_progress(jobs)]
    summary = tool.summarise(rows)
    report = versions() | {
        "backend": ours.backend,
        "rows": [dataclasses.asdict(row) for row in rows],
        "summary": [each._asdict() for each in summary],
        "host_us": host,
    }
    if as_json:
        typer.echo(json.dumps(report, indent=1))
    else:
        _show(report, rows, summary, host)
    for row in (row for row in rows if row.stock_wrong):
        typer.echo(f"stridewise: {row.name} {row.layout}.{row.which}: {tool.STOCK_WRONG}", err=True)
    if wrong := [f"{r.name} {r.layout}.{r.which}" for r in rows if r.ours_us is None]:
        fail(f"wrong results: {', '.join(wrong)}")


def _line(row: Row) -> list[str]:
    line = [row.name, f"{row.layout}.{row.which}", row.dtype, row.solver, f"{row.stock_us:.0f}"]
    if not row.ours_us:
        return [*line, "WRONG"]
    return [*line, f"{row.ours_us:.0f}", f"{row.floor_us:.0f}", f"{row.speedup:.2f}x"]


def _show(
    report: dict[str, object],
    rows: list[Row],
    summary: list[Summary],
    host: dict[str, dict[str, float]],
) -> None:
    console = Console()
    console.print("{device}, torch {torch}, Triton {triton}, backend {backend}".format(**report))
    labels, numbers = ["case", "pass", "dtype", "solver"], ["stock", "ours", "floor", "gain"]
    console.print(table(labels, numbers, map(_line, rows)))
    console.print("Times are microseconds. The floor is a timed card's, or for a layout op a copy.")
    compiled = any(row.compiled_us for row in rows)
    means = [
        [
            s.family,
            f"{s.layout}.{s.which}",
            s.dtype,
            f"{s.speedup:.2f}x",
            f"{s.least:.2f}x",
            f"{s.over_floor:.2f}x",
            f"{s.speedup_over_compiled:.2f}x" if s.speedup_over_compiled else "",
            f"{s.backend_over_compiled:.2f}x" if s.backend_over_compiled else "",
        ]
        for s in summary
    ]
    numbers = ["mean gain", "least", "over floor", *(_COMPILED if compiled else ("", ""))]
    console.print(table(["family", "pass", "dtype"], numbers, means))
    calls = [[name, f"{us:.1f}", f"{host['ours'][name]:.1f}"] for name, us in host["stock"].items()]
    console.print(table(["host time of a call"], ["stock", "ours"], calls))
