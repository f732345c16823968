"""The entry point."""

from __future__ import annotations

from typing import Annotated

import typer

import stridewise
from stridewise.cli import bench, db, doctor, inspect, replay, run, tune, warm

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"stridewise {stridewise.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Fast GPU primitives for PyTorch, in Python and Triton."""


@app.command()
def demo() -> None:
    """Run a VAE decoder on stock PyTorch and on Stridewise. Needs no GPU and no network."""
    from stridewise.cli.demo import run_demo

    if not run_demo(typer.echo):
        raise typer.Exit(1)


app.command(cls=run.Command, context_settings=run.PASS_ON)(run.run)
app.command(context_settings=run.PASS_ON)(warm.warm)
app.command()(bench.bench)
app.command(context_settings=run.PASS_ON)(tune.tune)
app.add_typer(db.app, name="db")
app.command()(doctor.doctor)
app.command()(inspect.inspect)
app.command()(replay.replay)


def main() -> None:
    try:
        app(prog_name="stridewise")
    except run.Handover as handover:
        program = handover.program
    else:
        return
    program()
