"""Times stock PyTorch and Stridewise on the same tensors. `docs/benchmarks.md` has the method."""

from __future__ import annotations

import contextlib
import functools
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from stridewise.core.errors import Unsupported, require
from stridewise.core.family import Candidate, SomeFamily
from stridewise.device.arch import Arch
from stridewise.eager import switch
from stridewise.ops.common.case import Job, Step, TimedPass
from stridewise.runtime.dispatch import tracing
from stridewise.runtime.handle import Handle
from stridewise.runtime.jit.variant import Variant
from stridewise.runtime.settings import Settings
from stridewise.runtime.tuning import trials
from stridewise.runtime.tuning.timing import Stopwatch
from stridewise.runtime.verify.tolerance import trial_error

_STOCK_DIFFERENCE = 0.03  # in norm; stock's own error is not ours to bound element by element
_REPEATS = 7
# Without these, stock on ROCm copies channels-last operands to channels-first.
_MIOPEN_CHANNELS_LAST = ("PYTORCH_MIOPEN_SUGGEST_NHWC", "PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM")
STOCK_WRONG = "stock's result differs from the reference, and ours does not"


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
    stock_mb: float  # the peak beyond the operands
    ours_mb: float
    compiled_us: float | None = None  # under plain `torch.compile`
    backend_us: float | None = None  # under our compile backend
    stock_wrong: bool = False  # the results differ, and a reference sides with ours


class Summary(NamedTuple):
    family: str
    dtype: str
    layout: str
    which: str
    rows: int
    speedup: float
    least: float
    over_floor: float
    most_over_floor: float
    most_extra_mb: float
    speedup_over_compiled: float | None
    backend_over_compiled: float | None
    least_backend_over_compiled: float | None


class Planned(NamedTuple):
    family: SomeFamily
    problem: Hashable
    best: Candidate


def default_plans(job: Job, arch: Arch, solver: str | None) -> Iterator[Planned]:
    """Each problem of a job with its best candidate. Raises `Unsupported` at one that has none."""
    for family, problem, *_ in job.tasks(arch):
        ranked = family.candidates(problem, arch, only_best=solver is None)
        fitting = [candidate for candidate in ranked if solver in (None, candidate.solver)]
        require(fitting, f"the {solver} solver does not apply")
        yield Planned(family, problem, fitting[0])


def needed_kernels(jobs: Iterable[Job], arch: Arch, solver: str | None) -> list[Variant]:
    variants = []
    for job in jobs:
        with contextlib.suppress(Unsupported):
            for family, problem, best in default_plans(job, arch, solver):
                variants += trials.variants_of(family, problem, arch, [best])
    return list(dict.fromkeys(variants))


def _floor_us(timed_pass: TimedPass, job: Job, arch: Arch, stopwatch: Stopwatch) -> float:
    if timed_pass.copy:
        return stopwatch.medians([timed_pass.copy], _REPEATS)[0]
    rate = arch.profile.peak_half_flops_per_us / (2 if job.dtype == "fp32" else 1)  # TF32's is half
    return max(timed_pass.flops / rate, timed_pass.nbytes / arch.profile.peak_dram_bytes_per_us)


def _compiled_steps(timed_pass: TimedPass) -> list[Step]:
    """By Inductor, and by our backend."""
    from stridewise.compiler.backend import compile_graph

    torch.compiler.reset()
    compilers = [functools.partial(torch.compile, backend=b) for b in ("inductor", compile_graph)]
    return list(map(timed_pass.compiled, compilers)) if timed_pass.compiled else []


def _agrees(result: Tensor, expected: Tensor) -> bool:
    if not result.is_floating_point():
        return torch.equal(result, expected)
    expected = expected.to(result.dtype).float()
    difference = (result - expected).masked_fill_(result == expected, 0)  # both may overflow
    size = expected.nan_to_num(nan=torch.nan, posinf=0, neginf=0).norm()
    return bool(difference.norm() <= _STOCK_DIFFERENCE * size)


@contextlib.contextmanager
def _stock_at_its_best(layout: str) -> Iterator[None]:
    """Switches us off, and afterwards back to what we were."""
    wanted = _MIOPEN_CHANNELS_LAST if torch.version.hip and layout == "last" else ()
    with switch.restoring(), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        switch.switch_to(None)
        unset = [name for name in wanted if name not in os.environ]
        os.environ.update(dict.fromkeys(unset, "1"))
        try:
            yield
        finally:
            switch.switch_to(None)
            for name in unset:
                del os.environ[name]


def _peak_mb(run: Callable[[], object]) -> float:
    if not torch.cuda.is_available():
        return 0.0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def measure(
    job: Job, handle: Handle, ours: Settings, stopwatch: Stopwatch, compiled: bool = False
) -> Row:
    timed_pass = job.case.timed_pass(job.layout, job.which, job.dtype, handle)
    trial, exact = timed_pass.trial, timed_pass.exact
    compiled_steps = _compiled_steps(timed_pass) if compiled else []
    ours = ours._replace(keep_channels_last=job.layout == "last")

    def under(wanted: Settings | None, call: Step = timed_pass.step) -> Step:
        def run() -> Sequence[Tensor]:
            switch.switch_to(wanted)
            return call()

        return run

    runs = [under(None), under(ours), *[under(None, call) for call in compiled_steps]]
    with _stock_at_its_best(job.layout):
        runs[1]()
        with tracing.trace() as trace:
            results = runs[1]()
        right = alike = all(map(_agrees, results, runs[0]()))
        solver = "+".join(dict.fromkeys(c.solver or "vendor" for c in trace.calls)) or "vendor"
        if trial and solver != "vendor":
            right = trial_error(trial, results) <= 1
        elif exact and not alike:
            right = all(map(_agrees, results, under(None, exact)()))
        right &= all(all(map(_agrees, run(), results)) for run in runs[2:])
        del results
        stock_mb, ours_mb = map(_peak_mb, runs[:2])
        stock_us, ours_us, *others = stopwatch.medians(runs, _REPEATS)
    compiled_us, backend_us = others or (None, None)
    return Row(
        family=job.case.family,
        name=job.case.name,
        layout=job.layout,
        which=job.which,
        dtype=job.dtype,
        solver=solver,
        floor_us=_floor_us(timed_pass, job, handle.arch, stopwatch),
        stock_us=stock_us,
        ours_us=ours_us if right else None,
        speedup=stock_us / ours_us if right else None,
        stock_mb=stock_mb,
        ours_mb=ours_mb,
        compiled_us=compiled_us,
        backend_us=backend_us,
        stock_wrong=right and not alike,
    )


def summarise(rows: Sequence[Row]) -> list[Summary]:
    """The geometric mean and the least of the speed-ups, for each pass and for all together."""
    groups: dict[tuple[str, str, str, str], list[Row]] = defaultdict(list)
    for row in rows:
        for which in (row.which, "all") if row.speedup else ():
            groups[row.family, row.dtype, row.layout, which].append(row)

    def summary(key: tuple[str, str, str, str], found: list[Row]) -> Summary:
        speedups = [r.speedup for r in found if r.speedup]
        over = [r.ours_us / r.floor_us for r in found if r.ours_us]
        compiled = [r.compiled_us / r.ours_us for r in found if r.compiled_us and r.ours_us]
        backend = [r.compiled_us / r.backend_us for r in found if r.compiled_us and r.backend_us]
        return Summary(
            *key,
            rows=len(found),
            speedup=statistics.geometric_mean(speedups),
            least=min(speedups),
            over_floor=statistics.geometric_mean(over),
            most_over_floor=max(over),
            most_extra_mb=max(r.ours_mb - r.stock_mb for r in found),
            speedup_over_compiled=statistics.geometric_mean(compiled) if compiled else None,
            backend_over_compiled=statistics.geometric_mean(backend) if backend else None,
            least_backend_over_compiled=min(backend, default=None),
        )

    return [summary(key, found) for key, found in sorted(groups.items())]
