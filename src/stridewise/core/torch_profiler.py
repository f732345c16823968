"""PyTorch's profiler, through its private names. The public one is slow to give its events, and
cannot leave out the program's own ranges."""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

_C: Any = torch._C
_PROFILER: Any = torch.autograd.profiler

is_running = _C._autograd._profiler_enabled  # on this thread
named_range = _C._profiler._RecordFunctionFast  # a context that the profiler takes for an op


class Op(NamedTuple):
    thread: int
    start: int  # nanoseconds
    end: int
    name: str
    id: int
    shapes: Sequence[Any]


class Kernel(NamedTuple):
    """Or a copy, or a fill."""

    start: int
    end: int
    name: str
    op_id: int  # of the innermost op that was running at its launch


def start(on_gpu: bool) -> None:
    """A program's `record_function` is not recorded: if one began under this profile and ended
    under the next, PyTorch would write to freed memory."""
    setup = _setup(on_gpu)
    _C._autograd._prepare_profiler(*setup)
    _C._autograd._enable_profiler(*setup, {_C._profiler.RecordScope.FUNCTION})


def _setup(on_gpu: bool) -> tuple[Any, Any]:
    options = _PROFILER.profile(use_device="cuda" if on_gpu else None, use_kineto=True)
    options.record_shapes = True
    return options.config(), options.kineto_activities


def end_recording() -> None:
    """A profile has two parts: the process's one recording, and a state on the thread that has
    started it. This ends the recording from any thread, and drops only the caller's state."""
    if not is_running():
        _C._autograd._enable_profiler(*_setup(on_gpu=False))
    _C._autograd._disable_profiler()


def drop_state() -> None:
    """For a thread whose recording has ended. With no recording at all, PyTorch would crash."""
    # It would warn of the events that are dropped, and blame whichever op is running.
    warnings.filterwarnings("ignore", "Failed to recover relationship between all profiler")
    _C._autograd._prepare_profiler(*_setup(on_gpu=False))
    _C._autograd._disable_profiler()


def finish_launches() -> None:
    """Waits for this thread's streams. Waiting for a whole device could deadlock on a transfer
    whose peer needs this thread's next send."""
    for device in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if _C._cuda_hasPrimaryContext(device):
            torch.cuda.current_stream(device).synchronize()


def is_capturing() -> bool:
    """Asking a device that the program does not use would take some of its memory."""
    is_used = torch.cuda.is_initialized() and _C._cuda_hasPrimaryContext(_C._cuda_getDevice())
    return is_used and torch.cuda.is_current_stream_capturing()


def stop() -> tuple[list[Op], list[Kernel]]:
    """On the thread that has called `start`."""
    ops, kernels = [], []
    for event in _C._autograd._disable_profiler().events():
        times, name, linked = (
            (event.start_ns(), event.end_ns()),
            event.name(),
            event.linked_correlation_id(),
        )
        if event.device_type().name != "CPU":
            if not event.is_user_annotation():
                kernels.append(Kernel(*times, name, linked))
        elif not linked and not name.startswith(_NOT_OPS):
            ops.append(
                Op(event.start_thread_id(), *times, name, event.correlation_id(), event.shapes())
            )
    return ops, kernels


_NOT_OPS = ("cu", "hip", "Activity Buffer", "Runtime Triggered", "Lazy Function", "Command Buffer")


def watch_others(before_start: Callable[[], None], after_stop: Callable[[], None]) -> None:
    """Only one profiler can run at a time, so ours has to make way for the program's."""

    def wrap(module: object, name: str) -> None:
        function = getattr(module, name)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not name.startswith("_disable"):
                before_start()
                return function(*args, **kwargs)
            try:
                return function(*args, **kwargs)
            finally:
                after_stop()

        setattr(module, name, wrapper)

    for name in ("_prepare_profiler", "_enable_profiler", "_disable_profiler"):
        wrap(_PROFILER, name)
    for name in ("_enable_profiler_legacy", "_disable_profiler_legacy"):
        wrap(importlib.import_module("torch.autograd.profiler_legacy"), name)
