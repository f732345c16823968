"""Times stock PyTorch and Stridewise on the same tensors. `docs/benchmarks.md` has the method."""

from __future__ import annotations

import contextlib
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stridewise.core.errors import Unsupported
from stridewise.core.family import Candidate, Trial
from stridewise.device.arch import Arch
from stridewise.eager import switch
from stridewise.ops.conv.family import family as conv
from stridewise.ops.conv.precision import with_tf32_allowed
from stridewise.ops.conv.problem import ConvProblem
from stridewise.ops.conv.reference import make_trial
from stridewise.runtime.dispatch import tracing
from stridewise.runtime.handle import Handle
from stridewise.runtime.jit.variant import Variant
from stridewise.runtime.settings import Settings
from stridewise.runtime.tuning import trials
from stridewise.runtime.tuning.timing import Stopwatch
from stridewise.runtime.verify.tolerance import trial_error
from stridewise.tools.cases import ConvCase
from stridewise.tools.layout_cases import LayoutCase
from stridewise.tools.matrix_cases import AttentionCase, GemmCase
from stridewise.tools.operands import stock_call
from stridewise.tools.reduction_cases import ReductionCase

_STOCK_DIFFERENCE = 0.03  # in norm; stock's own error is not ours to bound element by element
_REPEATS = 7
# Without these, stock on ROCm copies channels-last operands to channels-first.
_MIOPEN_CHANNELS_LAST = ("PYTORCH_MIOPEN_SUGGEST_NHWC", "PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM")
STOCK_WRONG = "stock's result differs from the reference, and ours does not"

Case = ConvCase | ReductionCase | LayoutCase | GemmCase | AttentionCase


class Job(NamedTuple):
    case: Case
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
    stock_mb: float  # the peak beyond the operands
    ours_mb: float
    compiled_us: float | None = None  # under plain `torch.compile`
    backend_us: float | None = None  # under our compile backend
    stock_wrong: bool = False  # the results differ, and a reference sides with ours


def jobs_of(cases: Iterable[Case], *wanted: Sequence[str]) -> list[Job]:
    """Of the `wanted` layouts, passes and dtypes, those that each case has."""
    return [
        Job(case, layout, which, dtype)
        for case in cases
        for layout, which, dtype in product(*wanted)
        if layout in case.layouts and which in case.passes
    ]


def default_plans(
    job: Job, arch: Arch, solver: str | None
) -> Iterator[tuple[Any, Any, Candidate | str]]:
    """The family and problem of each call in a job, with its best candidate or why it has none."""
    case, layout, which, dtype = job
    problems: list[tuple[Any, Any]]
    try:
        if isinstance(case, ConvCase):
            problems = [(conv, _conv_problem(job, case, arch))]
        else:
            problems = [call[:2] for call in case.calls(layout, which, dtype)]
        for family, problem in problems:
            ranked = family.candidates(problem, arch, only_best=solver is None)
            found = [c for c in ranked if solver in (None, c.solver)]
            yield family, problem, found[0] if found else f"the {solver} solver does not apply"
    except Unsupported as reason:
        yield None, None, str(reason)


def _conv_problem(job: Job, case: ConvCase, arch: Arch) -> ConvProblem:
    problem = case.problem(*job[1:])
    allowed = problem.tf32 and arch.platform == "cuda" and arch.has_tf32
    return with_tf32_allowed(problem) if allowed else problem._replace(tf32=False)


def needed_kernels(jobs: Iterable[Job], arch: Arch, solver: str | None) -> list[Variant]:
    variants = [
        variant
        for job in jobs
        for family, problem, best in default_plans(job, arch, solver)
        if not isinstance(best, str)
        for variant in trials.variants_of(family, problem, arch, [best])
    ]
    return list(dict.fromkeys(variants))


class _Contest(NamedTuple):
    step: Callable[[], Sequence[Tensor]]
    floor: float | Callable[[], object]  # microseconds, or a copy to time
    trial: Trial | None = None  # with our own reference's answer
    compiled: Sequence[Callable[[], Sequence[Tensor]]] = ()  # by Inductor, and by our backend
    exact: Callable[[], Sequence[Tensor]] | None = None  # the step in float64


def _contest(job: Job, handle: Handle, compiled: bool) -> _Contest:
    (case, layout, which, dtype), device = job, handle.device
    profile, slowdown = handle.arch.profile, 2 if dtype == "fp32" else 1  # TF32 has half the rate
    rate, bandwidth = profile.peak_half_flops_per_us / slowdown, profile.peak_dram_bytes_per_us
    if isinstance(case, ConvCase):
        problem = _conv_problem(job, case, handle.arch)
        trial = make_trial(problem, device)
        call = stock_call(case, layout, which, trial.operands)
        floor = max(problem.flops / rate, problem.nbytes / bandwidth)
        return _Contest(lambda: [call()], floor, trial)
    if isinstance(case, GemmCase | AttentionCase):
        tensors = case.operands(dtype, device)
        flops, nbytes = case.work(which, tensors)
        return _Contest(case.step(which, tensors), max(flops / rate, nbytes / bandwidth))
    if isinstance(case, LayoutCase):
        x, grad = case.operands(layout, dtype, device)
        read = x if (case.mode, which) == ("constant", "dgrad") else grad  # a crop skips the rest
        source, target = x.new_zeros(2, (x.numel() + read.numel()) // 16 * 8)
        return _Contest(case.step(which, x, grad), lambda: target.copy_(source))
    operands = case.operands(layout, dtype, device)
    contest = _Contest(
        case.step(which, operands, case.forward),
        case.floor_bytes(which, dtype) / bandwidth,
        exact=lambda: case.step(which, [t.double() for t in operands], case.forward)(),
    )
    if not compiled:
        return contest
    from stridewise.compiler.backend import compile_graph

    torch.compiler.reset()
    forwards = [torch.compile(case.forward, backend=b) for b in ("inductor", compile_graph)]
    return contest._replace(compiled=[case.step(which, operands, f) for f in forwards])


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
    step, floor, trial, compiled_steps, exact = _contest(job, handle, compiled)
    ours = ours._replace(keep_channels_last=job.layout == "last")

    def under(wanted: Settings | None, call: Callable[[], Any] = step) -> Callable[[], Any]:
        def run() -> Any:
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
    floor = stopwatch.medians([floor], _REPEATS)[0] if callable(floor) else floor
    compiled_us, backend_us = others or (None, None)
    return Row(
        family=job.case.family,
        name=job.case.name,
        layout=job.layout,
        which=job.which,
        dtype=job.dtype,
        solver=solver,
        floor_us=floor,
        stock_us=stock_us,
        ours_us=ours_us if right else None,
        speedup=stock_us / ours_us if right else None,
        stock_mb=stock_mb,
        ours_mb=ours_mb,
        compiled_us=compiled_us,
        backend_us=backend_us,
        stock_wrong=right and not alike,
    )


def summarise(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """The geometric mean and the least of the speed-ups, for each pass and for all together."""
    groups: dict[tuple[str, ...], list[Any]] = defaultdict(list)
    for row in rows:
        for which in (row.which, "all") if row.speedup else ():
            groups[row.family, row.dtype, row.layout, which].append(row)

    def figures(found: list[Any]) -> dict[str, Any]:
        speedups, over = [r.speedup for r in found], [r.ours_us / r.floor_us for r in found]
        compiled = [r.compiled_us / r.ours_us for r in found if r.compiled_us]
        backend = [r.compiled_us / r.backend_us for r in found if r.compiled_us]
        return {
            "rows": len(found),
            "speedup": statistics.geometric_mean(speedups),
            "least": min(speedups),
            "over_floor": statistics.geometric_mean(over),
            "most_over_floor": max(over),
            "most_extra_mb": max(r.ours_mb - r.stock_mb for r in found),
            "speedup_over_compiled": statistics.geometric_mean(compiled) if compiled else None,
            "backend_over_compiled": statistics.geometric_mean(backend) if backend else None,
            "least_backend_over_compiled": min(backend, default=None),
        }

    return [
        dict(zip(("family", "dtype", "layout", "which"), key, strict=True)) | figures(found)
        for key, found in sorted(groups.items())
    ]
