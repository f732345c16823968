"""Times stock PyTorch and Stridewise on the same tensors. `docs/benchmarks.md` has the method."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stridewise.eager import switch
from stridewise.ops.conv import family as conv
from stridewise.ops.conv.reference import make_trial
from stridewise.runtime import sweep, tracing
from stridewise.runtime.accuracy import excess_error
from stridewise.runtime.handle import Handle
from stridewise.runtime.settings import Settings
from stridewise.runtime.timing import Stopwatch
from stridewise.runtime.variant import Variant
from stridewise.tools.cases import ConvCase
from stridewise.tools.operands import stock_call

# What an H100 80GB HBM3 reaches, for each microsecond. TF32 runs at half the 16-bit rate.
_H100_FLOPS, _H100_BYTES = 793e6, 3.02e6
_STOCK_DIFFERENCE = 0.03  # in norm; stock's own error is not ours to bound element by element
_REPEATS = 7


class Job(NamedTuple):
    case: ConvCase
    layout: str
    which: str
    dtype: str


@dataclass
class Row:
    family: str
    name: str
    layout: str
    which: str
    dtype: str
    solver: str
    floor_us: float
    stock_us: float
    ours_us: float | None  # a wrong result has no time
    speedup: float | None


def needed_kernels(jobs: Iterable[Job], handle: Handle, solver: str | None) -> list[Variant]:
    variants = []
    for case, *setting in jobs:
        problem = case.problem(*setting)
        ranked = [c for c in conv.candidates(problem, handle.arch) if solver in (None, c.solver)]
        variants += sweep.variants_of(conv, problem, handle.arch, ranked[:1])
    return list(dict.fromkeys(variants))


def measure(job: Job, handle: Handle, ours: Settings, stopwatch: Stopwatch) -> Row:
    problem = job.case.problem(*job[1:])
    trial = make_trial(problem, handle.device)
    call = stock_call(job.case, job.layout, job.which, trial.operands)
    ours = ours._replace(keep_channels_last=job.layout == "last")

    def under(wanted: Settings | None) -> Callable[[], Tensor]:
        def run() -> Tensor:
            switch.switch_to(wanted)
            return call()

        return run

    with switch.restoring(), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        expected = under(None)().float()
        with tracing.trace() as trace:
            result = under(ours)()
        solver = "+".join(c.solver or "vendor" for c in trace.calls) or "vendor"
        right = bool((result - expected).norm() <= _STOCK_DIFFERENCE * expected.norm())
        right &= solver == "vendor" or excess_error(result, trial.answers[0].exact, trial.tf32) <= 1
        del expected, result
        stock_us, ours_us = stopwatch.medians([under(None), under(ours)], _REPEATS)
    rate = _H100_FLOPS / (2 if job.dtype == "fp32" else 1)
    floor = max(problem.flops / rate, problem.nbytes / _H100_BYTES)
    times = (ours_us, stock_us / ours_us) if right else (None, None)
    return Row(job.case.family, job.case.name, *job[1:], solver, floor, stock_us, *times)


def summarise(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """The geometric mean and the least of the speed-ups, for each pass and for all together."""
    groups: dict[tuple[str, ...], list[float]] = defaultdict(list)
    for row in rows:
        for which in (row.which, "all") if row.speedup else ():
            groups[row.family, row.dtype, row.layout, which].append(row.speedup or 0)
    return [
        dict(zip(("family", "dtype", "layout", "which"), key, strict=True))
        | {"rows": len(found), "speedup": statistics.geometric_mean(found), "least": min(found)}
        for key, found in sorted(groups.items())
    ]


def host_times(ours: Settings | None) -> dict[str, float]:
    """Wall microseconds of a tiny convolution in each layout.

    Take stock's (`None`) before anything is enabled: an installed hook slows its calls too.
    """
    times = {}
    for name, layout in (("last", torch.channels_last), ("first", torch.contiguous_format)):
        x, w = (
            torch.randn(shape, device="cuda", dtype=torch.bfloat16).to(memory_format=layout)
            for shape in ((1, 64, 8, 8), (64, 64, 3, 3))
        )
        with switch.restoring():
            switch.switch_to(ours)
            for label, bias in ((name, None), (f"{name} with bias", x.new_zeros(64))):
                times[label] = statistics.median(_burst(x, w, bias) for _ in range(31))
    return times


def _burst(x: Tensor, w: Tensor, bias: Tensor | None, calls: int = 100) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        torch.conv2d(x, w, bias, 1, 1)
    return 1e6 * (time.perf_counter() - start) / calls
