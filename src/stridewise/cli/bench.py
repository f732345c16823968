"""`stridewise bench`: stock beside ours beside the floor."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from stridewise.cli.common import checked, fail, gpu_handle
from stridewise.ops.conv.ranking import SOLVERS
from stridewise.runtime.settings import BACKENDS, Settings
from stridewise.runtime.view import FLOATS
from stridewise.tools.cases import LAYOUTS, PASSES, load_cases

if TYPE_CHECKING:
    from stridewise.tools.bench import Row

Names = list[str] | None


def bench(
    names: Annotated[Names, typer.Argument(help="Families or cases. The default is all.")] = None,
    layout: Annotated[Names, typer.Option(help="last or first. The default is both.")] = None,
    passes: Annotated[
        Names, typer.Option("--pass", help="fwd, dgrad or wgrad. The default is all.")
    ] = None,
    dtype: Annotated[Names, typer.Option(help="bf16 (the default), fp16 or fp32.")] = None,
    backend: Annotated[str, typer.Option(help="auto, triton or vendor.")] = "auto",
    solver: Annotated[str | None, typer.Option(help="Time this solver alone.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")] = False,
) -> None:
    """Time stock PyTorch and Stridewise on this GPU, and check every result."""
    cases = load_cases()
    known = list(dict.fromkeys([c.family for c in cases] + [c.name for c in cases]))
    wanted = checked("family or case", names, known)
    settings = product(
        [case for case in cases if case.family in wanted or case.name in wanted],
        checked("layout", layout, LAYOUTS),
        checked("pass", passes, PASSES),
        checked("dtype", dtype or ["bf16"], FLOATS),
    )
    checked("backend", [backend], BACKENDS)
    checked("solver", [solver] if solver else [], list(SOLVERS))
    handle = gpu_handle("the benchmark")

    import torch
    import triton

    from stridewise.runtime.timing import Stopwatch
    from stridewise.runtime.workers import compile_on_every_core
    from stridewise.tools import bench as tool

    ours = Settings(backend="triton" if solver else backend, solver=solver)
    jobs, progress = [tool.Job(*setting) for setting in settings], Console(stderr=True)
    host = {
        "stock": tool.host_times(None),
        "ours": tool.host_times(ours._replace(backend="triton")),
    }
    variants = tool.needed_kernels(jobs, handle, solver)
    compiling = compile_on_every_core(variants, handle.arch)
    list(track(compiling, "Compiling", len(variants), console=progress, transient=True))
    stopwatch = Stopwatch(handle.device)
    timing = track(jobs, "Timing", console=progress, transient=True, auto_refresh=False)
    rows = [tool.measure(job, handle, ours, stopwatch) for job in timing]
    report = {
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "backend": ours.backend,
        "rows": [dataclasses.asdict(row) for row in rows],
        "summary": tool.summarise(rows),
        "host_us": host,
    }
    if as_json:
        typer.echo(json.dumps(report, indent=1))
    else:
        show(report, rows)
    if wrong := [f"{r.name} {r.layout}.{r.which}" for r in rows if r.ours_us is None]:
        fail(f"wrong results: {', '.join(wrong)}")


def show(report: dict[str, Any], rows: list[Row]) -> None:
    console = Console()
    console.print("{device}, torch {torch}, Triton {triton}, backend {backend}".format(**report))
    lines = [
        [r.name, f"{r.layout}.{r.which}", r.dtype, r.solver, f"{r.stock_us:.0f}"]
        + (
            [f"{r.ours_us:.0f}", f"{r.floor_us:.0f}", f"{r.speedup:.2f}x"]
            if r.ours_us
            else ["WRONG"]
        )
        for r in rows
    ]
    console.print(
        _table(["case", "pass", "dtype", "solver"], ["stock", "ours", "floor", "gain"], lines)
    )
    console.print("Times are microseconds. The floor is an H100's.")
    means = [
        [
            s["family"],
            f"{s['layout']}.{s['which']}",
            s["dtype"],
            f"{s['speedup']:.2f}x",
            f"{s['least']:.2f}x",
        ]
        for s in report["summary"]
    ]
    console.print(_table(["family", "pass", "dtype"], ["geometric mean", "least"], means))
    for layout, stock in report["host_us"]["stock"].items():
        ours = report["host_us"]["ours"][layout]
        console.print(f"Host time of a call, channels-{layout}: stock {stock:.1f}, ours {ours:.1f}")


def _table(labels: list[str], numbers: list[str], lines: Iterable[list[str]]) -> Table:
    table = Table(*labels, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in numbers:
        table.add_column(title, justify="right")
    for line in lines:
        table.add_row(*line)
    return table
