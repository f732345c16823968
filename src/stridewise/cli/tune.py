"""`stridewise tune`: run a program, and time the candidates of every problem that it meets."""

from __future__ import annotations

import functools
import sys
from typing import Annotated

import typer

from stridewise.cli import run
from stridewise.cli.common import fail

_INTERRUPTED = 130


def tune(
    target: run.Target,
    arguments: run.Arguments = None,
    module: run.AsModule = False,
    backend: run.Backend = None,
    budget: Annotated[float, typer.Option(help="Seconds to spend on each problem.")] = 10.0,
) -> None:
    """Run a Python program, tuning each new problem. Ctrl-C keeps what was finished."""
    if not budget > 0:
        fail(f"the budget must be a positive number of seconds, not {budget}", 2)
    run.prepare(target, module, backend, tune=True)
    from stridewise.runtime import tuner

    tuner.budget_seconds = budget
    raise run.Handover(functools.partial(_execute, target, arguments or [], module))


def _execute(target: str, arguments: list[str], module: bool) -> None:
    from stridewise.runtime.notices import tell
    from stridewise.runtime.store import Store

    before = len(list(Store().records()))
    try:
        run.execute(target, arguments, module, report=False)
    except KeyboardInterrupt:
        tell("interrupted; what was finished is kept")
        sys.exit(_INTERRUPTED)
    finally:
        store = Store()
        count = len(list(store.records()))
        tell(f"{count - before} new tuning records, {count} in all, in {store.folder}")
