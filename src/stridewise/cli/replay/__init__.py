"""`stridewise replay`: the problems of a MIOpen log, on stock and on Stridewise."""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from stridewise.cli.common import (
    checked,
    compile_with_progress,
    fail,
    gpu_handle,
    logged_calls,
    table,
    timing_progress,
)
from stridewise.core.errors import refusal
from stridewise.runtime.settings import BACKENDS, Settings

if TYPE_CHECKING:
    from collections import Counter

    from stridewise.cli.replay.commands import Command
    from stridewise.cli.replay.outcomes import Outcome


def replay(
    file: Annotated[
        str, typer.Argument(help="MIOpenDriver commands, or a MIOpen log; - for standard input.")
    ],
    backend: Annotated[str, typer.Option(help="auto, triton or vendor.")] = "auto",
    tune: Annotated[bool, typer.Option("--tune", help="Tune each, and store the winner.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list the problems. Needs no GPU.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON in place of a table.")
    ] = False,
) -> None:
    """Check and time a MIOpen workload on stock PyTorch and on Stridewise."""
    from stridewise.cli.bench.operators import STOCK_WRONG
    from stridewise.cli.replay.wording import in_pytorchs_terms, summary

    checked("backend", [backend], BACKENDS)
    calls = logged_calls(file)
    outcomes = {} if dry_run else _measure(calls, Settings(backend, tune=tune))
    ranked = list(calls)
    if outcomes:
        ranked.sort(key=lambda command: -calls[command] * (outcomes[command].stock_us or 0))
    if as_json:
        problems = [
            {**in_pytorchs_terms(c), "calls": calls[c]}
            | (dataclasses.asdict(outcomes[c]) if outcomes else {})
            for c in ranked
        ]
        typer.echo(json.dumps(problems, indent=1))
    elif dry_run:
        typer.echo("\n".join(f"{calls[command]:7} x {summary(command)}" for command in ranked))
    else:
        _show([(summary(command), calls[command], outcomes[command]) for command in ranked])
    for command, outcome in outcomes.items():
        if remark := outcome.failure or outcome.stock_wrong * STOCK_WRONG:
            typer.echo(f"stridewise: {summary(command)}: {remark}", err=True)
    if any(outcome.wrong for outcome in outcomes.values()):
        fail("a result was wrong")
    if outcomes and all(outcome.failure for outcome in outcomes.values()):
        fail("no problem could be run")


def _measure(calls: Counter[Command], ours: Settings) -> dict[Command, Outcome]:
    from stridewise.cli.bench import operators as bench
    from stridewise.cli.replay import outcomes as tool
    from stridewise.runtime.handle import handle_for, interpreting
    from stridewise.runtime.tuning.timing import Stopwatch

    handle = handle_for() if interpreting() else gpu_handle("replaying, without --dry-run,")
    if interpreting():
        typer.echo("stridewise: the interpreter shows values, not speed.", err=True)
    stopwatch = Stopwatch(handle.device)
    if ours.backend != "vendor" and not interpreting():
        fitting = [c for c in calls if not refusal(tool.require_memory, c, handle.device)]
        jobs = [job for command in fitting for job in tool.jobs_of(command)]
        compile_with_progress(bench.needed_kernels(jobs, handle.arch, None), handle.arch)
    timing = timing_progress(list(calls))
    return {command: tool.replay(command, handle, ours, stopwatch) for command in timing}


def _show(problems: list[tuple[str, int, Outcome]]) -> None:
    rows = [
        (text, n, o.solver or "", o.stock_us, o.ours_us)
        for text, n, o in problems
        if o.stock_us and o.ours_us
    ]
    lines = [
        [text, by, str(n), f"{stock:.0f}", f"{ours:.0f}", f"{stock / ours:.2f}x"]
        for text, n, by, stock, ours in rows
    ]
    if lines:
        console = Console()
        console.print(table(["problem", "solver"], ["calls", "stock", "ours", "gain"], lines))
        stock = sum(n * time for _, n, _, time, _ in rows) / 1000
        ours = sum(n * time for _, n, _, _, time in rows) / 1000
        console.print("Times are microseconds a call, the largest total first.")
        console.print(
            f"All these calls take {stock:.2f} ms on stock and {ours:.2f} ms on Stridewise: "
            f"{stock / ours:.2f}x."
        )
        if left_out := len(problems) - len(rows):
            console.print(f"That leaves out {left_out} of {len(problems)} problems, named below.")
