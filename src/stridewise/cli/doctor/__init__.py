"""`stridewise doctor`: what is installed, and what works."""

from __future__ import annotations

import os
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from stridewise.cli.common import fail


def doctor(
    self_test: Annotated[
        bool,
        typer.Option("--self-test", help="Run every solver, time each family, and write a report."),
    ] = False,
    timing: Annotated[bool, typer.Option(help="Whether the self-test times the families.")] = True,
    report: Annotated[Path, typer.Option(help="Where the self-test writes.")] = Path(
        "stridewise-report.md"
    ),
) -> None:
    """Show versions, devices, backends and the cache."""
    import torch

    if self_test and not torch.cuda.device_count():
        os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported, which fixes its mode

    from stridewise.cli.doctor.installation import describe_installation
    from stridewise.core import versions

    lines = []
    for line in describe_installation():  # each shows at once, in case a launch is fatal
        typer.echo(line)
        lines.append(line)
    if not self_test:
        return
    if not versions.is_supported():
        fail("the self-test cannot run on this PyTorch")
    _write_report(report, "\n".join(lines), timing)


def _write_report(path: Path, installation: str, timing: bool) -> None:
    from stridewise.cli.doctor.report import Report
    from stridewise.cli.doctor.self_test import run_self_test
    from stridewise.cli.doctor.speed import run_timings

    report = Report(path)

    def keep(line: str, passed: bool = True) -> None:
        try:
            report.add(line, passed)
        except OSError as error:
            fail(f"cannot write the report: {error}")

    keep(installation)
    sections = {"Self-test": run_self_test()}
    if timing:
        sections["Speed"] = run_timings(report.cards)
    for title, results in sections.items():
        for line, passed in chain([(f"\n{title}", True)], results):
            typer.echo(line)
            keep(line, passed)
    verdict = f"{report.failures} checks failed." if report.failures else "Every check passed."
    keep(verdict)
    typer.echo(f"{verdict} The report is in {path}.")
    if report.failures:
        raise typer.Exit(1)
