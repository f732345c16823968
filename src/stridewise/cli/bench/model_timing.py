"""Times whole models, stock's way and ours. `docs/benchmarks.md` has the method.

Each side of each model has a process of its own, so that stock never meets our hooks. Those of a
round compile side by side, and then take turns at being timed while the others wait.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Barrier, BrokenBarrierError, Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor

import stridewise
from stridewise.cli.bench import third_party
from stridewise.cli.bench.workloads import HOST_BOUND, WORKLOADS
from stridewise.runtime import settings
from stridewise.runtime.tuning.timing import wall_seconds

FAMILIES = {"models": WORKLOADS, "host-bound": HOST_BOUND, "third-party": third_party.workloads()}
EVERY = {name: found for family in FAMILIES.values() for name, found in family.items()}

_TURNS = 3  # since a host's speed drifts
_WARM_UP, _REPEATS, _MIN_SECONDS = 2, 5, 0.2  # in each turn
_FURTHER = 1.25  # from fp32 than stock is, past which our result counts as wrong
_CACHES = ("STRIDEWISE_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


class Setup(NamedTuple):
    layout: str
    mode: str  # "eager", or one of `torch.compile`'s


EAGER = (Setup("first", "eager"), Setup("last", "eager"))
COMPILED = (Setup("last", "default"), Setup("last", "reduce-overhead"))


@dataclass
class Run:
    model: str
    ours: bool
    layout: str
    mode: str
    first_step_s: float
    step_ms: float
    peak_mb: float  # as asked for: the allocator's rounding varies by megabytes from run to run
    output_error: float  # in norm, relative to eager fp32
    gradient_error: float  # of all parameters together


class _Shared(NamedTuple):
    """By the processes of a round."""

    turn: Lock
    everyone: Barrier
    folder: Path


def to_channels_last(model: torch.nn.Module, x: Tensor) -> Tensor:
    """By PyTorch's own means, where they serve. Gives the input to use."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim())
    if layout and {p.dim() for p in model.parameters() if p.dim() > 3} == {x.dim()}:
        model.to(memory_format=layout)  # type: ignore[call-overload]
    else:
        stridewise.channels_last(model)
    return x.to(memory_format=layout) if layout else x


def _step(name: str, setup: Setup, ours: bool, exact: bool = False) -> Callable[[], list[Tensor]]:
    """Gives the output, and then the gradients."""
    build, shape, trains, _ = EVERY[name]
    torch.manual_seed(0)
    model: Any = build().cuda().train(trains)
    x = torch.randn(shape, device="cuda")
    if not trains:
        model, x = (t.bfloat16().float() if exact else t.bfloat16() for t in (model, x))
    if setup.layout == "last":
        x = to_channels_last(model, x)
    run = model
    if setup.mode != "eager":
        from stridewise.compiler.backend import compile_graph

        # Random numbers are eager's, so that the results can be compared.
        options: Any = {"fallback_random": True, "triton.cudagraphs": setup.mode != "default"}
        run = torch.compile(model, backend=compile_graph if ours else "inductor", options=options)
    elif ours:
        stridewise.enable(keep_channels_last=setup.layout == "last")

    def step() -> list[Tensor]:
        if not trains:
            with torch.no_grad():
                return [run(x)]
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=not exact):
            y = run(x)
        y.float().square().mean().backward()
        return [y.detach(), *[p.grad for p in model.parameters() if p.grad is not None]]

    return step


def _seconds(step: Callable[[], object]) -> list[float]:
    for _ in range(_WARM_UP):
        step()
    torch.cuda.reset_peak_memory_stats()
    times: list[float] = []
    while len(times) < _REPEATS or sum(times) < _MIN_SECONDS:
        times.append(wall_seconds(step))
    return times


def _results(step: Callable[[], list[Tensor]]) -> list[Tensor]:
    torch.manual_seed(1)
    y, *gradients = (t.flatten().float() for t in step())
    return [y.clone(), torch.cat([y.new_ones(int(not gradients)), *gradients])]


def _errors(step: Callable[[], list[Tensor]], answers: Path) -> list[float]:
    results = _results(step)
    with settings.passing_on():
        pairs = zip(results, torch.load(answers), strict=True)
        return [float(torch.dist(result, exact) / exact.norm()) for result, exact in pairs]


def _save_answers(name: str, answers: Path, turn: Lock) -> None:
    step = _step(name, EAGER[0], False, exact=True)
    with turn, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        results = _results(step)
        torch.cuda.empty_cache()
    torch.save(results, answers)


def _contend(name: str, ours: bool, setups: Sequence[Setup], shared: _Shared) -> list[Run]:
    (turn, everyone), answers = shared[:2], shared.folder / f"{name}.pt"
    if not ours:
        _save_answers(name, answers, turn)
    torch.backends.cudnn.benchmark, runs = True, []
    for setup in setups:
        everyone.wait()
        step = _step(name, setup, ours)
        first, times = wall_seconds(step), []
        torch.cuda.empty_cache()
        for _ in range(_TURNS):
            everyone.wait()
            with turn:
                times += _seconds(step)
                torch.cuda.empty_cache()
        peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
        everyone.wait()
        with turn:
            errors = _errors(step, answers)
            figures = (first, 1000 * statistics.median(times), peak / 1e6, errors[0], errors[1])
            runs.append(Run(name, ours, *setup, *figures))
            del step
            torch.compiler.reset()
            torch.cuda.empty_cache()
    return runs


def _side(name: str, ours: bool, setups: Sequence[Setup], shared: _Shared) -> list[Run]:
    if setups == COMPILED:  # its first step is to show the time of compiling
        os.environ.update({c: str(shared.folder / f"{name}.{ours}.{c}") for c in _CACHES})
    try:
        return _contend(name, ours, setups, shared)
    except Exception as error:
        shared.everyone.abort()  # or the others would wait for ever
        if isinstance(error, BrokenBarrierError | torch.OutOfMemoryError):
            raise
        raise RuntimeError(f"{name} failed: {error}") from error  # Inductor's cannot be pickled


def measure(names: Sequence[str], setups: Sequence[Setup], jobs: int) -> Iterator[Run]:
    """A round has `jobs` models."""
    context = multiprocessing.get_context("spawn")
    for start in range(0, len(names), jobs):
        sides = [(name, ours) for name in names[start : start + jobs] for ours in (False, True)]
        with (
            tempfile.TemporaryDirectory(prefix="stridewise-", ignore_cleanup_errors=True) as folder,
            context.Manager() as manager,
            ProcessPoolExecutor(len(sides), context) as pool,
        ):
            shared = _Shared(manager.Lock(), manager.Barrier(len(sides)), Path(folder))
            done = [pool.submit(_side, *side, setups, shared) for side in sides]
            errors = [error for side in done if (error := side.exception())]
            if errors:
                raise min(errors, key=lambda error: isinstance(error, BrokenBarrierError))
            yield from (run for side in done for run in side.result())


def summarise(runs: Sequence[Run]) -> list[dict[str, object]]:
    """For each model, stock's figure over ours. A wrong result has no speed-up."""
    found: list[dict[str, object]] = []
    for model in dict.fromkeys(run.model for run in runs):
        stock, ours = ([r for r in runs if (r.model, r.ours) == (model, side)] for side in (0, 1))
        right = all(map(_is_as_close, ours, stock))
        best = min(r.step_ms for r in stock) / min(r.step_ms for r in ours)
        found.append(
            {
                "model": model,
                "first_setup": stock[0].step_ms / ours[0].step_ms if right else None,
                "better_setup": best if right else None,
                "first_step": stock[0].first_step_s / ours[0].first_step_s,
                "peak": min(a.peak_mb / b.peak_mb for a, b in zip(stock, ours, strict=True)),
            }
        )
    return found


def _is_as_close(ours: Run, stock: Run) -> bool:
    pairs = ((ours.output_error, stock.output_error), (ours.gradient_error, stock.gradient_error))
    return all(own <= _FURTHER * theirs for own, theirs in pairs)
