"""`stridewise run --report`: a timed trace of a whole process."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import signal
import sys
import time
from pathlib import Path
from types import FrameType

from stridewise.core import notices
from stridewise.runtime.dispatch.tracing import Trace, counting
from stridewise.runtime.report.sampling import Sampler


def report_at_the_end(file: str | None, is_first: bool) -> None:
    """A child that has made no call, such as a data loader's worker, reports nothing."""
    stack, process, start = contextlib.ExitStack(), os.getpid(), time.time()
    trace, sampler = stack.enter_context(counting()), Sampler()

    @functools.cache
    def report() -> None:
        if os.getpid() != process or not (is_first or trace.counts):
            return
        if trace.counts:
            trace.add_timings(sampler.finish())
        if file:
            with notices.dispensable("writing the report"):
                _write(trace, _own_path(Path(file), is_first), start)
        print(trace, file=sys.stderr, flush=True)

    def on_termination(number: int, frame: FrameType | None) -> None:
        try:
            report()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def after_fork() -> None:
        """A handler in Python would put off a worker's end until its present call returns."""
        if signal.getsignal(signal.SIGTERM) is on_termination:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=after_fork)
    atexit.register(stack.close)
    atexit.register(report)
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        with contextlib.suppress(ValueError):  # only the main thread can set a handler
            signal.signal(signal.SIGTERM, on_termination)


def _own_path(path: Path, is_first: bool) -> Path:
    """Each process but the first of a job puts its rank, or else its id, before the suffix."""
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK")
    if rank == "0" or (is_first and not rank):
        return path
    return path.with_stem(f"{path.stem}.{rank or os.getpid()}")


def _write(trace: Trace, path: Path, start: float) -> None:
    """A launcher has no calls, and must not overwrite the report of its first rank."""
    if trace.counts or not path.exists() or path.stat().st_mtime < start:
        path.write_text(json.dumps(trace.as_json(), indent=1), "utf-8")
