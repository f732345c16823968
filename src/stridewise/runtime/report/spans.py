"""Marks our calls in a profile, so that their kernels can be told from the rest."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import torch

from stridewise.core import torch_profiler

_P = ParamSpec("_P")
_T = TypeVar("_T")

PREFIX = "stridewise call "  # of a span's name in the profile; its identity follows


@dataclass
class Span:
    op: str = ""  # empty unless a call was traced in it
    family: str = ""
    solver: str | None = None
    reason: str | None = None
    source: str = ""
    shapes: tuple[tuple[int, ...], ...] = ()


class Log:
    def __init__(self) -> None:
        self.spans: dict[int, Span] = {}  # by their identity
        self.seconds = 0.0  # that the outermost spans took


class _Open(threading.local):
    def __init__(self) -> None:
        self.spans: list[Span] = []


log: Log | None = None  # while a profile is being taken
before_call: Callable[[], None] | None = None
_open = _Open()


def spanned(function: Callable[_P, _T]) -> Callable[_P, _T]:
    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if (log is None and before_call is None) or torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if before_call is not None and not _open.spans:
            before_call()
        if (kept := log) is None or not torch_profiler.is_running():
            return function(*args, **kwargs)
        span, start = Span(), time.perf_counter()
        kept.spans[id(span)] = span
        _open.spans.append(span)
        try:
            with torch_profiler.named_range(f"{PREFIX}{id(span)}"):
                return function(*args, **kwargs)
        finally:
            _open.spans.pop()
            if not _open.spans:
                kept.seconds += time.perf_counter() - start

    return wrapper


def innermost() -> Span | None:
    return _open.spans[-1] if _open.spans else None


def note_shapes(arguments: Iterable[object]) -> None:
    """The spans further out get them too, since one of those may pass the call on."""
    if not _open.spans:
        return
    tensors = [t for t in arguments if type(t) in (torch.Tensor, torch.nn.Parameter)]
    shapes = tuple(
        [tuple(t.shape) for t in tensors if isinstance(t, torch.Tensor) and not t.is_nested]
    )
    for span in _open.spans:
        span.shapes = span.shapes or shapes
