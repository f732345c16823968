"""Shares a profile's GPU time among the calls that launched it."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stridewise.core.torch_profiler import Kernel, Op
from stridewise.runtime.native import activation
from stridewise.runtime.report.spans import PREFIX, Span

TAKEN, PASSED_ON, NOT_COVERED = GROUPS = ("taken", "passed on", "not covered")
NEEDS_CORE = "it is hooked only with the native core"
_GATED = "its operands are small, or dense and laid out alike"
_REPACKS = ("stridewise_repack", "nchwToNhwc", "nhwcToNchw")  # in the names of kernels
_MAX_SHAPES, _MAX_NAME = 3, 60
_EVENT_NS = 3_000  # about what the profiler takes to record an op, or a launch


class Kind(NamedTuple):
    group: str
    op: str
    family: str = ""
    detail: str = ""  # the solver, or the reason
    shapes: tuple[tuple[int, ...], ...] = ()
    source: str = ""


@dataclass(frozen=True)
class Timing:
    """The calls of one op, on one line, with the same shapes."""

    ms: float
    count: int
    group: str
    op: str
    family: str
    detail: str
    shapes: tuple[tuple[int, ...], ...]
    source: str


@dataclass
class Timings:
    """Those of one profile, or of several together. Times are in nanoseconds."""

    on_gpu: bool = True  # otherwise they are the CPU's
    times: Counter[Kind] = field(default_factory=Counter)
    counts: Counter[Kind] = field(default_factory=Counter)
    repacks: int = 0  # within convolutions
    busy: int = 0  # while any kernel ran
    elapsed: int = 0  # less what the trace itself has cost the host

    def __add__(self, other: Timings) -> Timings:
        sums = {k: v + getattr(other, k) for k, v in vars(self).items() if k != "on_gpu"}
        return Timings(self.on_gpu and other.on_gpu, **sums)

    @property
    def total(self) -> int:
        return self.times.total()

    @property
    def busy_share(self) -> float | None:
        return self.busy / max(self.busy, self.elapsed) if self.on_gpu and self.busy else None

    def ranked(self) -> list[Timing]:
        return [Timing(ns / 1e6, self.counts[k], *k) for k, ns in self.times.most_common()]


@dataclass
class _Placed:
    op: Op
    owner: Op  # the innermost span with a call that holds it, or else itself
    own: int  # its time, less that of the ops inside it
    is_tracing: bool  # whether that time is spent in our Python: it is a span, or has one inside


def attributed(
    ops: Sequence[Op],
    kernels: Sequence[Kernel],
    spans: Mapping[int, Span],
    elapsed: int,
    on_gpu: bool,
) -> Timings:
    calls = {f"{PREFIX}{key}": span for key, span in spans.items() if span.op}
    placed = {each.op.id: each for each in _nested(ops, calls)}
    kinds, timings = _Kinds(ops, calls), Timings(on_gpu)
    work = [(placed.get(k.op_id), k.name, k.end - k.start) for k in kernels]
    if not on_gpu:
        counts = [p for p in placed.values() if not p.is_tracing or p.owner.name in calls]
        work = [(each, each.op.name, each.own) for each in counts]
    counted: set[tuple[int, Kind]] = set()
    for number, (place, name, time) in enumerate(work):
        kind = kinds.of(place.owner if place else None, name)
        timings.times[kind] += time
        counted.add((place.owner.id if place else -number, kind))
        if kind.family == "conv" and any(part in name for part in _REPACKS):
            timings.repacks += time
    timings.counts.update([kind for _, kind in counted])
    timings.busy = _union([(k.start, k.end) for k in kernels])
    overhead = sum([each.own if each.is_tracing else _EVENT_NS for each in placed.values()])
    timings.elapsed = max(timings.busy, elapsed - overhead - _EVENT_NS * len(kernels))
    return timings


def _nested(ops: Sequence[Op], calls: Mapping[str, Span]) -> list[_Placed]:
    placed: list[_Placed] = []
    stack: list[_Placed] = []
    for op in sorted(ops, key=lambda op: (op.thread, op.start, -op.end)):
        while stack and (stack[-1].op.thread != op.thread or stack[-1].op.end <= op.start):
            stack.pop()
        each = _Placed(op, op, max(op.end - op.start, 0), op.name.startswith(PREFIX))
        if stack:
            parent = stack[-1]
            parent.own = max(parent.own - each.own, 0)
            parent.is_tracing |= each.is_tracing
            if parent.owner.name in calls and op.name not in calls:
                each.owner = parent.owner
        stack.append(each)
        placed.append(each)
    return placed


class _Kinds:
    def __init__(self, ops: Sequence[Op], calls: Mapping[str, Span]) -> None:
        self._calls, self._hooked = calls, activation.hooked_ops()
        self._lines = sorted([(op.start, calls[op.name].source) for op in ops if op.name in calls])

    def of(self, op: Op | None, kernel: str) -> Kind:
        if op and (span := self._calls.get(op.name)):
            group, detail = (PASSED_ON, span.reason) if span.reason else (TAKEN, span.solver or "")
            return Kind(group, span.op, span.family, detail, span.shapes[:_MAX_SHAPES], span.source)
        source = self._line_before(op.start) if op else ""
        if not (op and "::" in op.name and " " not in op.name):  # as in a compiled graph
            name = kernel.removeprefix("void ")[:_MAX_NAME]
            return Kind(
                TAKEN if name.startswith("stridewise_") else NOT_COVERED, name, source=source
            )
        shapes = [tuple(shape) for shape in op.shapes if shape and type(shape[0]) is int]
        is_installed = self._hooked.get(op.name)
        reason = {None: "", True: _GATED, False: NEEDS_CORE}[is_installed]
        name, group = op.name.removeprefix("aten::"), PASSED_ON if reason else NOT_COVERED
        return Kind(group, name, "", reason, tuple(shapes[:_MAX_SHAPES]), source)

    def _line_before(self, time: int) -> str:
        """An op that never enters our Python has no line of its own."""
        index = bisect.bisect(self._lines, (time, ""))
        return f"after {line}" if index and (line := self._lines[index - 1][1]) else ""


def _union(intervals: Iterable[tuple[int, int]]) -> int:
    total = reached = 0
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
