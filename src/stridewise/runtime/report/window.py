"""One stretch of a program under the profiler."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator

import torch

from stridewise.core import notices, torch_api, torch_profiler
from stridewise.runtime.report import spans
from stridewise.runtime.report.timings import Timings, attributed

_TAKEN = "a timed trace cannot start while a profiler is running"


class _Claim:
    """A thread holds one while it may have our profiler's state. If the thread ends first, its
    claim closes the window."""

    def __init__(self, window: Window) -> None:
        weakref.finalize(self, self._end, window, os.getpid()).atexit = False

    @staticmethod
    def _end(window: Window, process: int) -> None:
        if os.getpid() == process:  # a forked child drops the claims of the threads that it lacks
            window.close()


class _Own(threading.local):
    claim: _Claim | None = None
    depth = 0  # of `exclusive`


current: Window | None = None
program_profiles = False  # whether it has ever started a profiler of its own
_lock = threading.RLock()
_program_records = False
_own = _Own()


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    _own.depth += 1
    try:
        with _lock:
            yield
    finally:
        _own.depth -= 1


def is_changing() -> bool:
    """Whether this thread is in the middle of opening or closing a window."""
    return _own.depth > 0


class Window:
    """It opens at once, and gives its timings to `receive` when it is closed."""

    def __init__(self, receive: Callable[[Timings], None], is_sample: bool = False) -> None:
        global current
        self._receive = receive
        self.is_sample: bool = is_sample
        self._thread, self._on_gpu = threading.get_ident(), torch.cuda.is_available()
        watch_for_others()
        with exclusive():
            if current is not None and current.is_sample:
                current.close()
            drop_leftover()
            if not is_free():
                raise RuntimeError(_TAKEN)
            torch_profiler.finish_launches()
            try:
                torch_profiler.start(self._on_gpu)
            except RuntimeError as error:  # one was warming up before we began to watch
                raise RuntimeError(_TAKEN) from error
            self.log, self.start = spans.Log(), time.perf_counter()
            current, spans.log, _own.claim = self, self.log, _Claim(self)

    def close(self) -> None:
        """From another thread, or in a backward pass, which restores the thread's state when it
        ends, the timings are lost and the state is left over."""
        global current
        with exclusive():
            if current is not self:
                drop_leftover()
                return
            current = spans.log = None
            timings = Timings(self._on_gpu)
            try:
                if threading.get_ident() == self._thread and not torch_api.is_in_backward():
                    timings = self._read()
                else:
                    torch_profiler.end_recording()
            finally:
                self.log.spans.clear()
                self._receive(timings)

    def _read(self) -> Timings:
        try:
            torch_profiler.finish_launches()
        finally:
            elapsed = int((time.perf_counter() - self.start) * 1e9)
            events = torch_profiler.stop()
        with notices.dispensable("reading a profile"):
            return attributed(*events, self.log.spans, elapsed, self._on_gpu)
        return Timings(self._on_gpu)


def is_free() -> bool:
    return current is None and not _program_records and not torch_profiler.is_running()


def drop_leftover() -> None:
    """Until then, this thread would keep a record of each of its ops."""
    if _own.claim is None or torch_api.is_in_backward():
        return
    with exclusive():
        if current is None and not _program_records:
            if torch_profiler.is_running():
                torch_profiler.drop_state()
            _own.claim = None


@functools.cache
def watch_for_others() -> None:
    """The program's own profiler ends a window. So does a fork, whose child would never end it."""

    def close() -> None:
        if (opened := current) is not None:
            opened.close()

    def make_way() -> None:
        global program_profiles, _program_records
        with exclusive():
            close()
            drop_leftover()
            program_profiles = _program_records = True

    def note_end() -> None:
        global _program_records
        _program_records = False

    def before_fork() -> None:
        _lock.acquire()  # so that no other thread is halfway through a change
        close()

    def renew_lock() -> None:
        global _lock
        _lock = threading.RLock()

    torch_profiler.watch_others(make_way, note_end)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=before_fork, after_in_parent=lambda: _lock.release(), after_in_child=renew_lock
        )
