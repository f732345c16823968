"""`stridewise tune`: run a program, and time the candidates of every problem that it meets."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from stridewise.cli import run
from stridewise.cli.common import fail
from stridewise.cli.program import Options
from stridewise.core.notices import tell
from stridewise.runtime.tuning.records import Store

_INTERRUPTED = 130


def tune(
    target: run.Target,
    arguments: run.Arguments = None,
    module: run.AsModule = False,
    backend: run.Backend = None,
    channels_last: run.ChannelsLast = False,
    fuse: run.Fuse = False,
    compile: run.Compile = False,
    budget: Annotated[float, typer.Option(help="Seconds to spend on each problem.")] = 10.0,
) -> None:
    """Run a Python program, tuning each new problem. Ctrl-C keeps what was finished."""
    if not budget > 0:
        fail(f"the budget must be a positive number of seconds, not {budget}", 2)
    options = Options(
        run.check(target, module, backend), channels_last, fuse, compile, budget=budget
    )

    def program() -> None:
        before = len(list(Store().records()))
        try:
            run.start(options, target, arguments or [], module)
        except KeyboardInterrupt:
            tell("interrupted; what was finished is kept")
            sys.exit(_INTERRUPTED)
        finally:
            store = Store()
            count = len(list(store.records()))
            tell(f"{count - before} new tuning records, {count} in all, in {store.folder}")

    raise run.Handover(program)
