"""`stridewise run`: an unmodified program, with Stridewise enabled."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from stridewise.cli import program
from stridewise.cli.bootstrap.stridewise_import_hook import after_import
from stridewise.cli.common import checked, fail
from stridewise.cli.launching import command_for, launch
from stridewise.cli.program import Options
from stridewise.runtime.settings import BACKENDS

# Whatever follows the script's name is the script's.
PASS_ON = {"allow_interspersed_args": False}
# The families' own tables cannot be read before PyTorch is imported. A test compares the two.
LIBRARIES: tuple[str, ...] = ("cudnn", "cublas", "cublaslt", "flash", "efficient")
LIBRARIES += ("miopen", "hipblas", "hipblaslt", "aotriton", "ck")

Target = Annotated[
    str, typer.Argument(metavar="SCRIPT", help="A script, a command, or with -m a module.")
]
Arguments = Annotated[
    list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed on to it.")
]
Backend = Annotated[
    str | None, typer.Option(help="auto, triton, vendor or a library, such as cudnn.")
]
AsModule = Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")]
ChannelsLast = Annotated[
    bool,
    typer.Option("--channels-last", help="Run its models in channels-last, and keep that layout."),
]
Fuse = Annotated[bool, typer.Option("--fuse", help="Fuse every model that it calls.")]
Compile = Annotated[
    bool, typer.Option("--compile", help="Give our backend to its `torch.compile` calls.")
]


class Handover(BaseException):
    """Leaves Typer before the program starts, so that its exit and its errors are Python's own."""

    def __init__(self, program: Callable[[], None]) -> None:
        self.program = program


class Command(TyperCommand):
    """Gives `--report` an optional value. A word after it may be the script, so it is the report's
    file only if it ends in `.json`. Any name can follow `--report=`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ours, rest = [], list(args)
        while rest and rest[0].startswith("-") and rest[0] != "--":
            word = rest.pop(0)
            if (
                word == "--report"
                and rest[1:]
                and rest[0].lower().endswith(".json")
                and "-m" not in ours
            ):
                word += f"={rest.pop(0)}"
            ours.append(re.sub("^--report=", "--report-file=", word))
            if word == "--backend" and rest:
                ours.append(rest.pop(0))
        return super().parse_args(ctx, ours + rest)


def run(
    target: Target,
    arguments: Arguments = None,
    module: AsModule = False,
    backend: Backend = None,
    channels_last: ChannelsLast = False,
    fuse: Fuse = False,
    compile: Compile = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait for kernels, and let none of stock's stand in.")
    ] = False,
    report: Annotated[
        bool,
        typer.Option(
            "--report",
            help="At the end, rank the calls by GPU time, and say what to do next. "
            "`--report FILE.json` also writes that there.",
        ),
    ] = False,
    report_file: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run a program with Stridewise enabled, also in every Python that it starts."""
    options = Options(check(target, module, backend), channels_last, fuse, compile, wait, report)
    if report_file is not None:
        if report_file.is_dir() or not os.access(report_file.absolute().parent, os.W_OK):
            fail(
                f"cannot write the report to {str(report_file)!r}: "
                "it must be a file in a folder that exists and is writable",
                2,
            )
        options = options._replace(report=True, report_file=str(report_file.absolute()))
    raise Handover(lambda: start(options, target, arguments or [], module))


def start(options: Options, target: str, arguments: list[str], module: bool) -> None:
    program.pass_on(options)
    after_import("torch", program.switch_on)
    launch(target, arguments, module)


def check(target: str, module: bool, backend: str | None) -> str | None:
    """Fails on a missing target or an unknown backend. Returns the backend in lower case."""
    if not module and not os.path.exists(target) and not command_for(target):
        fail(f"cannot open {target!r}: no such file, and no such command on the PATH", 2)
    return backend and checked("backend", [backend.strip().lower()], (*BACKENDS, *LIBRARIES))[0]
