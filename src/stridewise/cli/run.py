"""`stridewise run`: an unmodified program, with Stridewise enabled."""

from __future__ import annotations

import contextlib
import functools
import os
import runpy
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import stridewise
from stridewise.cli.common import fail

# Whatever follows the script's name is the script's.
PASS_ON = {"allow_interspersed_args": False}

Target = Annotated[str, typer.Argument(metavar="SCRIPT", help="A script, or with -m a module.")]
Arguments = Annotated[
    list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed on to it.")
]
Backend = Annotated[str | None, typer.Option(help="auto, triton or vendor.")]
AsModule = Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")]


class Handover(BaseException):
    """Leaves Typer before the program starts, so that its exit and its errors are Python's own."""

    def __init__(self, program: Callable[[], None]) -> None:
        self.program = program


def run(
    target: Target,
    arguments: Arguments = None,
    module: AsModule = False,
    backend: Backend = None,
    report: Annotated[
        bool, typer.Option("--report", help="At the end, list who took the calls.")
    ] = False,
) -> None:
    """Run a Python program with Stridewise enabled. Its arguments and exit status pass through."""
    prepare(target, module, backend, tune=False)
    raise Handover(functools.partial(execute, target, arguments or [], module, report))


def prepare(target: str, module: bool, backend: str | None, tune: bool) -> None:
    if not module and not os.path.exists(target):
        fail(f"cannot open {target!r}: no such file", 2)
    try:
        stridewise.enable(backend=backend, tune=tune)
    except ValueError as error:
        fail(str(error), 2)


def execute(target: str, arguments: list[str], module: bool, report: bool) -> None:
    sys.argv = [target, *arguments]
    sys.path[0] = os.getcwd() if module else os.path.dirname(os.path.realpath(target))
    with contextlib.ExitStack() as stack:
        if report:
            stack.callback(print, stack.enter_context(stridewise.trace()), file=sys.stderr)
        if not module:
            runpy.run_path(target, run_name="__main__")
            return
        try:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        except ImportError as error:
            if error.name is None and target in str(error):  # runpy's own, not the program's
                sys.exit(f"stridewise: {error}")
            raise
