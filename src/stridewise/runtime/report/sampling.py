"""Times a whole run in short windows, since a profile grows for as long as it lasts.

A profiler belongs to one thread, and no call of ours may come when a window is due to end. So a
timer asks Python to interrupt the main thread, as a signal would.
"""

from __future__ import annotations

import _thread
import ctypes
import os
import platform
import sys
import threading
import time
import traceback
from collections import deque

import torch

from stridewise.core import notices, torch_api, torch_profiler
from stridewise.runtime.dispatch.deferral import REASON
from stridewise.runtime.report import spans, window
from stridewise.runtime.report.timings import Timings
from stridewise.runtime.report.window import Window

_KEPT = 4  # windows
_MAX_SPANS, _MAX_SECONDS = 8000, 1.0  # of a window; the time in our calls does not count
_FIRST_GAP, _LAST_GAP, _RETRY = 0.25, 60.0, 0.05  # seconds
# Under these modules' frames an op may be running, whose record belongs to the last window.
_WITHIN_OPS: tuple[str, ...] = (
    "torch._ops",
    "torch._inductor",
    "torch._functorch",
    "torch.autograd.function",
)
_WITHIN_OPS += ("stridewise.runtime", "stridewise.blocks")


class Sampler:
    def __init__(self) -> None:
        self._early: deque[Timings] = deque(maxlen=_KEPT)
        self._steady: deque[Timings] = deque(maxlen=_KEPT)
        self._window: Window | None = None
        self._process, self._gap = os.getpid(), _FIRST_GAP
        self._due, self._is_posted, self._is_over = 0.0, False, False
        window.watch_for_others()
        torch_api.hide_from_dynamo(Sampler.__bool__)
        spans.before_call = self._before_call

    def finish(self) -> Timings:
        """The latest windows. Those of the start count only in a run that has no others."""
        self._is_over, spans.before_call = True, None
        if self._window is not None:
            with notices.dispensable("timing the program"):
                self._window.close()
        return sum(self._steady or self._early, Timings())

    def _before_call(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        if not self._due:
            self._act()
            # `threading` does not count this thread, and a late core looks at that count.
            _thread.start_new_thread(self._keep_time, ())
        elif self._window is not None and len(self._window.log.spans) >= _MAX_SPANS:
            self._act()

    def _keep_time(self) -> None:
        post, test = ctypes.pythonapi.Py_AddPendingCall, ctypes.pythonapi.PyObject_IsTrue
        while not self._is_over:
            time.sleep(min(max(self._due - time.monotonic(), _RETRY), _MAX_SECONDS))
            if not self._is_posted and time.monotonic() >= self._due:
                self._is_posted = True
                if post(test, ctypes.py_object(self)):
                    self._is_posted = False

    def __bool__(self) -> bool:
        """The interruption. Through a ctypes callback, a Ctrl-C that came during it would be
        lost."""
        try:
            if time.monotonic() >= self._due:
                self._act()
        finally:
            self._is_posted = False
        return False

    def _act(self) -> None:
        is_first, self._due = not self._due, time.monotonic() + _RETRY
        self._is_over |= window.program_profiles or os.getpid() != self._process
        if self._is_over or not _is_calm():
            return
        try:
            if self._window is None:
                if is_first or not _is_within_op():
                    self._open()
            elif self._is_full(self._window):
                self._window.close()
                _return_freed_memory()
        except Exception as error:
            self._is_over = True
            notices.warn_of(error, "timing the program", "The report has the times so far.")

    def _open(self) -> None:
        if window.current is None and not torch_profiler.is_running():
            self._window = Window(self._receive, is_sample=True)
            self._due = time.monotonic() + _MAX_SECONDS

    @staticmethod
    def _is_full(opened: Window) -> bool:
        seconds = time.perf_counter() - opened.start - opened.log.seconds
        is_full = seconds >= _MAX_SECONDS or len(opened.log.spans) >= _MAX_SPANS
        return is_full and spans.innermost() is None

    def _receive(self, timings: Timings) -> None:
        if timings.total:
            is_early = not self._early or any(kind.detail == REASON for kind in timings.times)
            (self._early if is_early else self._steady).append(timings)
        self._window, self._due = None, time.monotonic() + self._gap
        self._gap = min(2 * self._gap, _LAST_GAP)


def _return_freed_memory() -> None:
    """glibc would keep the tens of megabytes that a window's events have taken."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _is_calm() -> bool:
    """A backward pass restores the thread's profiler when it ends, and a capture cannot wait."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return not (is_capturing or torch_api.is_in_backward())


def _is_within_op() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        is_kernel = module.startswith(_WITHIN_OPS) and module != __name__
        if is_kernel or frame.f_code.co_name == "__torch_dispatch__":
            return True
    return False
