"""Compiles many candidates in parallel, then checks and times each."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from stridewise.core.family import Candidate, Family, P, Trial
from stridewise.device.arch import Arch
from stridewise.runtime.handle import Handle
from stridewise.runtime.jit.triton_api import KernelError
from stridewise.runtime.jit.variant import Variant, lower
from stridewise.runtime.tuning.timing import Stopwatch
from stridewise.runtime.verify.tolerance import poison, trial_error


class Outcome(NamedTuple):
    candidate: Candidate
    microseconds: float | None  # a candidate that failed has no time
    failure: str | None = None


def shortlist(ranked: Sequence[Candidate], slack: float, alike: int = 2) -> list[Candidate]:
    """The candidates that are predicted within `slack` times their own solver's best.

    Of those whose configs differ only in their number of splits, at most `alike` are kept.
    """
    best: dict[str, float] = {}
    seen: Counter[object] = Counter()
    likely = []
    for candidate in ranked:
        config = candidate.config
        if hasattr(config, "num_splits") and hasattr(config, "_replace"):
            config = config._replace(num_splits=1)
        key = (candidate.solver, config)
        seen[key] += 1
        limit = slack * best.setdefault(candidate.solver, candidate.microseconds)
        if candidate.microseconds <= limit and seen[key] <= alike:
            likely.append(candidate)
    return likely


def variants_of(
    family: Family[P], problem: P, arch: Arch, candidates: Iterable[Candidate]
) -> list[Variant]:
    launches = [launch for c in candidates for launch in family.build(problem, arch, c).launches]
    return list(dict.fromkeys(lower(launch, arch.platform).variant for launch in launches))


def measure(
    handle: Handle,
    family: Family[P],
    problem: P,
    trial: Trial,
    candidates: Sequence[Candidate],
    stopwatch: Stopwatch,
    repeats: int = 5,
) -> Iterator[Outcome]:
    for candidate in candidates:
        try:
            solution = handle.bind(candidate, family.build(problem, handle.arch, candidate))
            run = functools.partial(solution.run, trial.addresses)
            results = [poison(result) for result in trial.results]
            run()
            excess = trial_error(trial, results)
        except (KernelError, torch.OutOfMemoryError) as error:
            yield Outcome(candidate, None, str(error))
            continue
        if excess > 1:
            yield Outcome(candidate, None, f"wrong values: {excess:.3g} times the allowed error")
        else:
            yield Outcome(candidate, stopwatch.medians([run], repeats)[0])
