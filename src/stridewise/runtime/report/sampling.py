"""Times a whole run in short windows, since a profile grows for as long as it lasts.

A profiler belongs to one thread, so we follow the thread that makes our calls, and open and close
windows before them. On the main thread, where a compiled program may make none, a timer also asks
Python for an interruption, as a signal would.
"""

from __future__ import annotations

import _thread
import ctypes
import math
import os
import platform
import sys
import threading
import time
import traceback
from collections import deque
from types import FrameType

from stridewise.core import notices, torch_api, torch_profiler
from stridewise.runtime.dispatch.deferral import REASON
from stridewise.runtime.report import spans, window
from stridewise.runtime.report.timings import Timings
from stridewise.runtime.report.window import Window

_KEPT = 4  # windows
_MAX_SPANS = 8000  # in a window; a call makes about two
_MAX_SECONDS = 1.0  # of a window, less the time in our calls
_FIRST_GAP, _LAST_GAP, _RETRY = 0.25, 60.0, 0.05  # seconds
_IDLE = 2.0  # seconds with no call, after which we follow another thread
# Under these modules' frames an op, or a range that counts as one, may be running.
_WITHIN_OPS = (
    "torch._ops",
    "torch._dynamo",
    "torch._inductor",
    "torch._functorch",
    "torch.autograd.function",
    "stridewise.eager",
    "stridewise.runtime",
)
_Place = tuple[int, int]  # a frame's identity, and its instruction


class Sampler:
    def __init__(self) -> None:
        self._early: deque[Timings] = deque(maxlen=_KEPT)
        self._steady: deque[Timings] = deque(maxlen=_KEPT)
        self._window: Window | None = None
        self._process, self._gap = os.getpid(), _FIRST_GAP
        self._due, self._is_posted, self._is_over = 0.0, False, False
        self._followed, self._last_call = 0, -math.inf
        self._unfinished: _Place | None = None  # the caller of an op that the last window holds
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
        now = time.monotonic()
        if threading.get_ident() != self._followed:
            if now - self._last_call < _IDLE or not _is_calm():
                window.drop_leftover()
                return
            if not self._followed:
                # `threading` does not count this thread, and a late core looks at that count.
                _thread.start_new_thread(self._keep_time, ())
            self._followed, self._due = threading.get_ident(), now
            if (idle := self._window) is not None:
                idle.close()
        opened = self._window
        if now >= self._due or (opened is not None and len(opened.log.spans) >= _MAX_SPANS):
            self._act()
        self._last_call = time.monotonic()

    def _keep_time(self) -> None:
        post, test = ctypes.pythonapi.Py_AddPendingCall, ctypes.pythonapi.PyObject_IsTrue
        while spans.before_call is not None:
            time.sleep(min(max(self._due - time.monotonic(), _RETRY), _MAX_SECONDS))
            if not self._is_posted:
                self._is_posted = True
                if post(test, ctypes.py_object(self)):
                    self._is_posted = False

    def __bool__(self) -> bool:
        """The interruption. Through a ctypes callback, a Ctrl-C that came during it would be
        lost."""
        try:
            if window.is_changing():
                return False
            window.drop_leftover()
            if threading.get_ident() == self._followed and time.monotonic() >= self._due:
                self._act()
        finally:
            self._is_posted = False
        return False

    def _act(self) -> None:
        self._is_over |= window.program_profiles or os.getpid() != self._process
        self._due = time.monotonic() + (_LAST_GAP if self._is_over else _RETRY)
        if self._is_over or not _is_calm():
            return
        try:
            if (opened := self._window) is None:
                self._open()
            elif self._is_full(opened):
                opened.close()
                _return_freed_memory()
        except Exception as error:
            notices.warn_of(error, "timing the program", "The report has the times so far.")
            self._is_over = True

    def _open(self) -> None:
        """An op that began in one window and ended in the next would write to freed memory."""
        if any(_place(frame) == self._unfinished for frame in _stack()):
            return
        with window.exclusive():
            window.drop_leftover()
            if window.is_free():
                self._window = Window(self._receive, is_sample=True)
                self._due = time.monotonic() + _MAX_SECONDS

    @staticmethod
    def _is_full(opened: Window) -> bool:
        seconds = time.perf_counter() - opened.start - opened.log.seconds
        is_full = seconds >= _MAX_SECONDS or len(opened.log.spans) >= _MAX_SPANS
        return is_full and spans.innermost() is None

    def _receive(self, timings: Timings) -> None:
        self._unfinished = _caller_of_op()
        is_worker = threading.get_ident() != threading.main_thread().ident
        if is_worker and time.monotonic() - self._last_call > _IDLE:
            timings.busy = timings.elapsed = 0  # a server has waited for its next request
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
    return not (torch_profiler.is_capturing() or torch_api.is_in_backward())


def _stack() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(sys._getframe())]


def _place(frame: FrameType) -> _Place:
    return id(frame), frame.f_lasti


def _caller_of_op() -> _Place | None:
    """Of the outermost op that may be running on this thread."""
    for frame in reversed(_stack()):
        module = str(frame.f_globals.get("__name__"))
        is_kernel = module.startswith(_WITHIN_OPS) and module not in (__name__, window.__name__)
        if frame.f_back and (is_kernel or frame.f_code.co_name == "__torch_dispatch__"):
            return _place(frame.f_back)
    return None
