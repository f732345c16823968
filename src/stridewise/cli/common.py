"""What the commands share."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, NoReturn, TypeVar

import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

if TYPE_CHECKING:
    from collections import Counter

    from stridewise.cli.replay.commands import Command
    from stridewise.device.arch import Arch
    from stridewise.ops.common.case import Job
    from stridewise.runtime.handle import Handle
    from stridewise.runtime.jit.variant import Variant

Names = list[str] | None

# The options that choose among the benchmark's jobs.
Layouts = Annotated[Names, typer.Option(help="last or first. The default is both.")]
Passes = Annotated[
    Names, typer.Option("--pass", help="fwd, dgrad, wgrad or train. The default is all.")
]
Dtypes = Annotated[Names, typer.Option(help="bf16 (the default), fp16 or fp32.")]

_T = TypeVar("_T")

_PASSES = ("fwd", "dgrad", "wgrad", "train")
_MAX_COMPLAINTS = 100


def fail(message: str, status: int = 1) -> NoReturn:
    typer.echo(f"stridewise: {message}", err=True)
    raise typer.Exit(status)


def checked(kind: str, given: Sequence[str] | None, known: Sequence[str]) -> Sequence[str]:
    """The names that were given, or all that are known if none was."""
    for name in given or ():
        if name not in known:
            fail(f"unknown {kind} {name!r}: choose from {', '.join(known)}", 2)
    return given or known


def gpu_handle(purpose: str) -> Handle:
    import torch

    from stridewise.core.errors import Unsupported
    from stridewise.runtime.handle import handle_for

    if not torch.cuda.is_available():
        fail(f"{purpose} needs a GPU, and PyTorch sees none. `stridewise demo` runs without one.")
    try:
        return handle_for(torch.cuda.current_device())
    except Unsupported as reason:
        fail(str(reason))


def compile_with_progress(variants: list[Variant], arch: Arch) -> None:
    from stridewise.runtime.jit.workers import compile_on_every_core

    compiling, console = compile_on_every_core(variants, arch), Console(stderr=True)
    list(track(compiling, "Compiling", len(variants), console=console, transient=True))


def timing_progress(jobs: Sequence[_T]) -> Iterable[_T]:
    """The bar is redrawn only between jobs, so that it disturbs no timing."""
    return track(jobs, "Timing", console=Console(stderr=True), transient=True, auto_refresh=False)


def versions() -> dict[str, object]:
    import torch
    import triton

    device = torch.cuda.get_device_name()
    return {"device": device, "torch": torch.__version__, "triton": triton.__version__}


def check_options(layouts: Names, passes: Names, dtypes: Names, solver: str | None) -> None:
    from stridewise.core.view import FLOATS
    from stridewise.ops import families
    from stridewise.ops.common.case import LAYOUTS

    solvers = {name: None for f in families.NAMES for name in families.family_named(f).solvers}
    checked("layout", layouts, LAYOUTS)
    checked("pass", passes, _PASSES)
    checked("dtype", dtypes, FLOATS)
    checked("solver", [solver] if solver else [], list(solvers))


def benchmark_jobs(
    names: Names, layouts: Names, passes: Names, dtypes: Names, solver: str | None
) -> list[Job]:
    from stridewise.ops.common.case import LAYOUTS, jobs_of
    from stridewise.ops.families import benchmark_cases

    cases = benchmark_cases()
    known = list(dict.fromkeys([c.family for c in cases] + [c.name for c in cases]))
    wanted = checked("family or case", names, known)
    check_options(layouts, passes, dtypes, solver)
    cases = [case for case in cases if case.family in wanted or case.name in wanted]
    jobs = jobs_of(cases, layouts or LAYOUTS, passes or _PASSES, dtypes or ["bf16"])
    return jobs or fail("none of these cases has such a layout and pass", 2)


def logged_calls(file: str) -> Counter[Command]:
    """Of a MIOpen log, or standard input for "-". Each bad line is named, and skipped."""
    from stridewise.cli.replay.log import read_log

    bad = 0

    def complain(number: int, cause: str) -> None:
        nonlocal bad
        bad += 1
        if bad <= _MAX_COMPLAINTS:
            typer.echo(f"stridewise: line {number}: {cause}", err=True)

    def note(number: int, text: str) -> None:
        typer.echo(f"stridewise: line {number}: {text}", err=True)

    try:
        with contextlib.nullcontext(sys.stdin.buffer) if file == "-" else open(file, "rb") as log:
            calls = read_log(log, complain, note)
    except OSError as error:
        fail(f"cannot read {file}: {error.strerror}", 2)
    if bad > _MAX_COMPLAINTS:
        typer.echo(f"stridewise: and {bad - _MAX_COMPLAINTS} more lines were skipped", err=True)
    if not calls:
        fail(
            "no usable MIOpenDriver command was found. To log them, set "
            "MIOPEN_ENABLE_LOGGING_CMD=1 and save standard error, as UTF-8 or as UTF-16 with a "
            "byte-order mark."
        )
    return calls


def table(labels: list[str], numbers: list[str], lines: Iterable[list[str]]) -> Table:
    table = Table(*labels, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in numbers:
        table.add_column(title, justify="right")
    for line in lines:
        table.add_row(*line)
    return table
