"""One stretch of a program under the profiler."""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Callable

import torch

from stridewise.core import notices, torch_profiler
from stridewise.runtime.report import spans
from stridewise.runtime.report.timings import Timings, attributed

current: Window | None = None
program_profiles = False  # whether it has started a profiler of its own


class Window:
    """It opens at once, and gives its timings to `receive` when it is closed."""

    def __init__(self, receive: Callable[[Timings], None], is_sample: bool = False) -> None:
        global current
        if current is not None and current.is_sample:
            current.close()
        if current is not None or torch_profiler.is_running():
            raise RuntimeError("a timed trace cannot start while a profiler is running")
        watch_for_others()
        self._receive = receive
        self.is_sample: bool = is_sample
        self._thread, self._on_gpu = threading.get_ident(), torch.cuda.is_available()
        self._synchronize()
        torch_profiler.start(self._on_gpu)
        self.log, self.start = spans.Log(), time.perf_counter()
        current, spans.log = self, self.log

    def close(self) -> None:
        """Only the thread that has opened it can."""
        global current
        if current is not self or threading.get_ident() != self._thread:
            return
        current = spans.log = None
        try:
            self._synchronize()
        finally:
            elapsed = int((time.perf_counter() - self.start) * 1e9)
            events = torch_profiler.stop()
        timings = Timings(self._on_gpu)
        with notices.dispensable("reading a profile"):
            timings = attributed(*events, self.log.spans, elapsed, self._on_gpu)
        self.log.spans.clear()
        self._receive(timings)

    @staticmethod
    def _synchronize() -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


@functools.cache
def watch_for_others() -> None:
    """The program's own profiler ends a window. So does a fork, whose child would never end it."""

    def close() -> None:
        if current is not None:
            current.close()

    def make_way() -> None:
        global program_profiles
        program_profiles = True
        close()

    torch_profiler.before_others_start(make_way)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=close)
