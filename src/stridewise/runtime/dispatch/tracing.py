"""Records which kernel took each call."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FrameType

import torch

from stridewise.runtime.dispatch.copies import watching
from stridewise.runtime.native import core
from stridewise.runtime.report import advice, spans, text
from stridewise.runtime.report.timings import Timing, Timings
from stridewise.runtime.report.window import Window

_Kind = tuple[str, str, str]  # an op, its backend, and the solver or the reason

LAYOUTS_ALONE = "layouts alone"  # the solver of a module with no fusions
_LISTED = 20  # copies in a printed trace
_MAX_SHAPES = 4096  # past these, a line's copies of further shapes are added together
_LIBRARY_FOLDERS = (
    str(Path(__file__).parents[2]) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
)


@dataclass(frozen=True)
class Call:
    op: str
    family: str
    backend: str  # "triton" or "vendor"
    solver: str | None  # our solver, if we took the call
    reason: str | None  # why the call fell back, otherwise
    copies: int  # activation-sized layout copies that we made
    source: str  # "file:line" in the caller's code


@dataclass(frozen=True)
class Copy:
    """The layout copies that one line made, of tensors of one shape."""

    bytes: int  # in total
    count: int
    shape: tuple[int, ...]
    source: str


class Trace:
    def __init__(self, lists_calls: bool = True) -> None:
        self.calls: list[Call] = []
        self.counts: Counter[_Kind] = Counter()
        self._own_copies: Counter[_Kind] = Counter()
        self._lists_calls = lists_calls
        self._copied: dict[tuple[tuple[int, ...], str], tuple[int, int]] = {}
        self._thread = threading.get_ident()
        self._timings: Timings | None = None
        self._advice: list[str] = []
        self._is_fused = False

    @property
    def timings(self) -> list[Timing]:
        """The calls by GPU time, the longest first. Like the next two, it needs `timed=True` and
        is there once the block has ended."""
        return self._timings.ranked() if self._timings else []

    @property
    def waits_for_host(self) -> bool | None:
        """None if no GPU was timed."""
        return advice.waits_for_host(self._timings) if self._timings else None

    @property
    def advice(self) -> list[str]:
        """The one or two steps that would help most."""
        return self._advice

    def add_timings(self, timings: Timings) -> None:
        self._timings, self._advice = timings, advice.next_steps(timings, self._is_fused)

    def as_json(self) -> dict[str, object]:
        names = ("op", "backend", "detail", "count", "copies")
        counts = [(*kind, n, self._own_copies[kind]) for kind, n in self.counts.most_common()]
        return {
            "counts": [dict(zip(names, row, strict=True)) for row in counts],
            "copies": [asdict(copy) for copy in self.copies],
            "timings": [asdict(timing) for timing in self.timings],
            "gpu_busy_share": self._timings and self._timings.busy_share,
            "waits_for_host": self.waits_for_host,
            "advice": self.advice,
        }

    @property
    def copies(self) -> list[Copy]:
        """Layout copies by PyTorch or the program, most bytes first. Needs `copies=True`."""
        totals = [Copy(*amounts, *key) for key, amounts in tuple(self._copied.items())]
        return sorted(totals, key=lambda copy: -copy.bytes)

    def _source(self) -> str:
        """The user's line. Autograd's thread has none, so use the line that waits for it."""
        return _source(sys._getframe()) or _source(sys._current_frames().get(self._thread))

    def _note_copy(self, tensor: torch.Tensor) -> None:
        key = (tuple(tensor.shape), self._source())
        if key not in self._copied and len(self._copied) >= _MAX_SHAPES:
            key = ((), key[1])
        nbytes, count = self._copied.get(key, (0, 0))
        self._copied[key] = (nbytes + tensor.nbytes, count + 1)

    def __str__(self) -> str:
        totals = self.copies
        rows = [("bytes", "copies", "shape", "source")]
        rows += [
            (f"{c.bytes:,}", str(c.count), text.shape_text(c.shape), c.source)
            for c in totals[:_LISTED]
        ]
        more = f"\nand {len(totals) - _LISTED} smaller ones" * (len(totals) > _LISTED)
        listed = f"\n\nLayout copies by PyTorch or the program:\n{text.table(rows)}{more}"
        timed = f"\n\n{text.timed(self._timings, self.advice)}" if self._timings else ""
        return self._summary() + listed * bool(totals) + timed

    def _summary(self) -> str:
        if not self.counts:
            return (
                "No calls were recorded. Is stridewise.enable() on or the model fused, and are "
                "the tensors on a GPU?"
            )
        rows = [("calls", "copies", "op", "backend", "solver or reason")]
        rows += [(str(n), str(self._own_copies[key]), *key) for key, n in self.counts.most_common()]
        return text.table(rows)


open_traces: list[Trace] = []
_counts = threading.local()


@contextlib.contextmanager
def trace(copies: bool = False, timed: bool = False) -> Iterator[Trace]:
    """Record the calls of every thread, backward passes included, in the result's `calls`.

    Args:
        copies: also list, in the result's `copies`, the layout copies that PyTorch or the program
            makes on this thread and in its backward passes.
        timed: also rank that work by GPU time, in the result's `timings`, and give `advice`.
    """
    with _open(Trace(), copies) as opened, contextlib.ExitStack() as stack:
        if timed:
            stack.callback(Window(opened.add_timings).close)
        yield opened


def counting() -> contextlib.AbstractContextManager[Trace]:
    """A trace for a whole run. It lists no call, so that its memory stays flat."""
    return _open(Trace(lists_calls=False), copies=True)


@contextlib.contextmanager
def _open(opened: Trace, copies: bool) -> Iterator[Trace]:
    open_traces.append(opened)
    try:
        with core.bypassed(), watching(opened._note_copy) if copies else contextlib.nullcontext():
            yield opened
    finally:
        open_traces.remove(opened)


def is_open() -> bool:
    return bool(open_traces) and not torch.compiler.is_dynamo_compiling()


def record(
    op: str, family: str, solver: str | None, reason: str | None = None, copies: int = 0
) -> None:
    backend = "triton" if reason is None else "vendor"
    for opened in tuple(open_traces):
        opened.counts[kind := (op, backend, solver or reason or "")] += 1
        opened._own_copies[kind] += copies
        if opened._lists_calls:
            opened.calls.append(Call(op, family, backend, solver, reason, copies, opened._source()))
        opened._is_fused |= family == "fuse" and solver not in (None, LAYOUTS_ALONE)
        setattr(_counts, family, recorded_here(family) + 1)
    if (span := spans.innermost()) and family != "fuse" and op != "copy":
        span.op, span.family, span.solver, span.reason = op, family, solver, reason
        span.source = next((opened._source() for opened in open_traces[-1:]), "")


def recorded_here(family: str) -> int:
    """A number that grows whenever this thread records a call of the family."""
    return getattr(_counts, family, 0)


def count_copy(reason: str, copies: int = 1) -> None:
    """Records a layout copy that we make outside any plan."""
    if open_traces and not torch.compiler.is_compiling():
        record("copy", "layout", None, reason, copies)


def _source(frame: FrameType | None) -> str:
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
