"""Records which kernel took each call."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

import torch

_LIBRARY_FOLDERS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
)


@dataclass(frozen=True)
class Call:
    op: str
    family: str
    backend: str  # "triton" or "vendor"
    solver: str | None  # ours, if it was ours
    reason: str | None  # why it was not
    copies: int  # activation-sized layout copies that we made
    source: str  # "file:line" in the caller's code


class Trace:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._thread = threading.get_ident()

    def __str__(self) -> str:
        if not self.calls:
            return (
                "No calls were recorded. Is stridewise.enable() on, and are the tensors on a GPU?"
            )
        counts: Counter[tuple[str, ...]] = Counter()
        copies: Counter[tuple[str, ...]] = Counter()
        for call in self.calls:
            key = (call.op, call.backend, call.solver or call.reason or "")
            counts[key] += 1
            copies[key] += call.copies
        rows = [("calls", "copies", "op", "backend", "solver or reason")]
        rows += [(str(count), str(copies[key]), *key) for key, count in counts.most_common()]  # type: ignore[misc]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


open_traces: list[Trace] = []


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Record the calls of every thread, backward passes included, in the result's `calls`."""
    opened = Trace()
    open_traces.append(opened)
    try:
        yield opened
    finally:
        open_traces.remove(opened)


def record(
    op: str, family: str, solver: str | None, reason: str | None = None, copies: int = 0
) -> None:
    own = _source(sys._getframe())
    for opened in tuple(open_traces):
        # Autograd's thread has no frames of the user's: take the line that waits for it.
        source = own or _source(sys._current_frames().get(opened._thread))
        backend = "triton" if reason is None else "vendor"
        opened.calls.append(Call(op, family, backend, solver, reason, copies, source))


def decline(op: str, family: str, reason: str, copies: int = 0) -> None:
    if open_traces:
        record(op, family, None, reason, copies)


def _source(frame: FrameType | None) -> str:
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
