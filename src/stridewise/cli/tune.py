"""`stridewise tune`: run a program, and time the candidates of every problem that it meets."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

import stridewise
from stridewise.cli import run
from stridewise.cli.common import fail
from stridewise.cli.launching import after_torch, run_as_main
from stridewise.core.notices import tell
from stridewise.runtime.tuning.records import Store

_INTERRUPTED = 130


def tune(
    target: run.Target,
    arguments: run.Arguments = None,
    module: run.AsModule = False,
    backend: run.Backend = None,
    channels_last: run.ChannelsLast = False,
    budget: Annotated[float, typer.Option(help="Seconds to spend on each problem.")] = 10.0,
) -> None:
    """Run a Python program, tuning each new problem. Ctrl-C keeps what was finished."""
    if not budget > 0:
        fail(f"the budget must be a positive number of seconds, not {budget}", 2)
    backend = run.check(target, module, backend)

    def start() -> None:
        stridewise.enable(backend=backend, keep_channels_last=channels_last, tune=True)
        from stridewise.runtime.tuning import tuner

        tuner.budget_seconds = budget

    def program() -> None:
        before = len(list(Store().records()))
        after_torch(start)
        try:
            run_as_main(target, arguments or [], module)
        except KeyboardInterrupt:
            tell("interrupted; what was finished is kept")
            sys.exit(_INTERRUPTED)
        finally:
            store = Store()
            count = len(list(store.records()))
            tell(f"{count - before} new tuning records, {count} in all, in {store.folder}")

    raise run.Handover(program)
