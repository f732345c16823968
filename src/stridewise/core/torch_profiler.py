"""PyTorch's profiler, through its private names. The public one is slow to give its events, and
cannot leave out the program's own ranges."""

from __future__ import annotations

import functools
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
    options = _PROFILER.profile(use_device="cuda" if on_gpu else None, use_kineto=True)
    options.record_shapes = True
    setup = options.config(), options.kineto_activities
    _C._autograd._prepare_profiler(*setup)
    _C._autograd._enable_profiler(*setup, {_C._profiler.RecordScope.FUNCTION})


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


def before_others_start(action: Callable[[], None]) -> None:
    """Only one profiler can run at a time, so ours has to make way for the program's."""

    def wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            action()
            return function(*args, **kwargs)

        return wrapper

    for name in ("_prepare_profiler", "_enable_profiler"):
        setattr(_PROFILER, name, wrapped(getattr(_PROFILER, name)))
