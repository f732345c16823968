"""Finds the fastest candidate for one problem by checking and timing the likely ones."""

from __future__ import annotations

import time

import torch

from stridewise.core import notices
from stridewise.core.family import Candidate, Family, P
from stridewise.runtime import identity, isolation
from stridewise.runtime.handle import Handle
from stridewise.runtime.jit import workers
from stridewise.runtime.jit.triton_api import KernelError
from stridewise.runtime.tuning import trials
from stridewise.runtime.tuning.records import Key, Record
from stridewise.runtime.tuning.timing import Stopwatch
from stridewise.runtime.verify.spot_check import NoProxy, require_checked

budget_seconds = 10.0  # for one problem; the default candidate is timed whatever it takes

_SLACK = 2.0  # a candidate predicted this much slower than its solver's best is not timed
_BATCH = 12  # candidates compiled in parallel
_MAX_TIMED = 24  # candidates timed for one problem


@isolation.isolated()
def tune(handle: Handle, family: Family[P], problem: P, key: Key) -> Record | None:
    """The record of the fastest candidate, or None if none could be timed."""
    start, summary = time.monotonic(), family.describe(problem)
    likely = trials.shortlist(family.candidates(problem, handle.arch), _SLACK)
    likely = likely[: 2 if handle.arch.platform == "interpreter" else _MAX_TIMED]
    try:
        # The vendor's dropout must not draw from the program's random numbers.
        with torch.random.fork_rng([handle.device] * (handle.device.type == "cuda")):
            outcomes, theirs = _race(handle, family, problem, likely, start + budget_seconds)
    except torch.OutOfMemoryError:
        notices.warn_once(f"no memory to tune {summary}, or its like", "no memory to tune")
        return None
    timed = [(o.microseconds, o.candidate) for o in outcomes if o.microseconds]
    for outcome in outcomes:
        if outcome.failure:
            notices.warn_once(f"a candidate for {summary} failed: {outcome.failure}", "candidate")
    if not timed:
        return None
    ours, best = min(timed, key=lambda entry: entry[0])
    versus = "" if theirs is None else f", vendor {theirs:.1f} us"
    notices.tell(
        f"tuned {summary}: {best.solver} {ours:.1f} us{versus} "
        f"({len(outcomes)} of {len(likely)} candidates, {time.monotonic() - start:.1f} s)"
    )
    return Record(key, summary, best.solver, identity.plain(best.config), ours, theirs)


def _race(
    handle: Handle, family: Family[P], problem: P, likely: list[Candidate], deadline: float
) -> tuple[list[trials.Outcome], float | None]:
    trial, stopwatch = family.make_trial(problem, handle.device), Stopwatch(handle.device, 300)
    outcomes: list[trials.Outcome] = []
    for position, candidate in enumerate(likely):
        if position and time.monotonic() > deadline:
            break
        if position % _BATCH == 0:
            batch = likely[position : position + _BATCH]
            variants = trials.variants_of(family, problem, handle.arch, batch)
            new = handle.unknown(variants)
            if len(new) > 2 and handle.arch.platform != "interpreter":
                list(workers.compile_on_every_core(new, handle.arch))
            handle.load(new)
        try:
            recipe = family.build(problem, handle.arch, candidate)
            handle.bind(candidate, recipe)
            variants = [launch.variant for launch in handle.lower(recipe)]
            require_checked(handle, family, problem, candidate, variants)
        except NoProxy:
            continue
        except KernelError as error:
            outcomes.append(trials.Outcome(candidate, None, str(error)))
        else:
            outcomes += trials.measure(handle, family, problem, trial, [candidate], stopwatch)
    # In the interpreter the "vendor" is the CPU's own kernel, which tells nothing.
    vendor = family.vendor_call(problem, trial) if handle.device.type == "cuda" else None
    if vendor is None:
        return outcomes, None
    vendor()
    return outcomes, stopwatch.medians([vendor], 5)[0]
