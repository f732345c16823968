"""`stridewise doctor`: what is installed, and what works."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from stridewise.cli.common import fail


def doctor(
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Run every solver, and write a report.")
    ] = False,
    report: Annotated[Path, typer.Option(help="Where the self-test writes.")] = Path(
        "stridewise-report.md"
    ),
) -> None:
    """Show versions, devices, backends and the cache."""
    import torch

    if self_test and not torch.cuda.device_count():
        os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported, which fixes its mode

    from stridewise.cli.doctor import installation as tool
    from stridewise.core import versions

    lines = list(tool.describe_installation())
    typer.echo("\n".join(lines))
    if not self_test:
        return
    if not versions.is_supported():
        fail("the self-test cannot run on this PyTorch")
    from stridewise.cli.doctor.self_test import run_self_test

    typer.echo("\nSelf-test")
    lines, failures = [*lines, "", "Self-test"], 0
    for line, passed in run_self_test():
        typer.echo(line)
        lines.append(line)
        failures += not passed
    lines.append(f"{failures} checks failed." if failures else "Every check passed.")
    text = "\n".join(["```text", *lines, "```", ""]).replace(str(Path.home()), "~")
    try:
        report.write_text(text, encoding="utf-8")
    except OSError as error:
        fail(f"cannot write the report: {error}")
    typer.echo(f"{lines[-1]} The report is in {report}.")
    if failures:
        raise typer.Exit(1)
