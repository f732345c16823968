"""From a problem to a solution: preference, stored tuning, ranking, compilation, spot check."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain

import torch

from stridewise.core import notices
from stridewise.core.errors import NotNow, Unsupported, refusal, require
from stridewise.core.family import Candidate, Family, FamilyOutline, P
from stridewise.core.recipe import Recipe
from stridewise.core.torch_switches import is_repeatable
from stridewise.runtime import callers, identity
from stridewise.runtime.dispatch import reuse
from stridewise.runtime.dispatch.deferral import Need, Pending, stock_can_serve
from stridewise.runtime.handle import Handle
from stridewise.runtime.jit.triton_api import KernelError
from stridewise.runtime.launch.solution import Solution
from stridewise.runtime.settings import Choice
from stridewise.runtime.tuning import nearby, tuner
from stridewise.runtime.tuning.records import Record
from stridewise.runtime.verify.spot_check import NoProxy, find_proxy, has_verdict, require_checked

_ATTEMPTS = 6  # after so many candidates have failed, the fault is not in one config
_MAX_RUNNER_UP = 4  # times the best plan's predicted time; past that, the vendor is likely faster
_MAX_BORROWED = 1.5  # times the best predicted time, for the winner of a nearby size
_MAX_PASSED_OVER = 12  # after so many have no proxy problem, the problem itself is the cause

STOCK_TAKES_IT = "PyTorch's own kernel takes the call."


@contextlib.contextmanager
def declining_on_failure() -> Iterator[None]:
    """Turns any error in the block into `Unsupported`, so that the call falls back to stock."""
    try:
        yield
    except Unsupported:
        raise
    except (torch.OutOfMemoryError, MemoryError):
        raise NotNow("there is no memory to plan a new kind of call in") from None
    except Exception as error:
        raise notices.warn_of(error, "planning", STOCK_TAKES_IT) from error


@declining_on_failure()
def choose(handle: Handle, family: Family[P], problem: P, choice: Choice) -> Candidate:
    """The candidate to try first. Raises `Unsupported` if the call falls back."""
    return _first(handle, family, problem, choice)[0]


def _first(handle: Handle, family: Family[P], problem: P, choice: Choice) -> tuple[Candidate, bool]:
    """It also says whether a timing has decided."""
    if choice.backend not in ("auto", "triton"):
        raise Unsupported(f"the {family.name} backend is set to {choice.backend}")
    auto = _is_auto(family, choice)
    if tuned := _tuned(handle, family, problem, choice):
        best, record = tuned
        slower = record.vendor_microseconds and record.vendor_microseconds < record.microseconds
        if auto and slower and not family.vendor_is_faulty(problem, handle.arch):
            raise Unsupported("auto: the vendor was faster when this was tuned")
        return best, True
    best = family.candidates(problem, handle.arch, only_best=True)[0]
    if auto:
        family.require_gain(problem, handle.arch, best.microseconds)
    return best, False


def _is_auto(family: Family[P], choice: Choice) -> bool:
    """Whether to compare with the vendor. With its library off, stock is far slower than we are."""
    return choice.backend == "auto" and family.vendor_is_on()


@declining_on_failure()
def solve(handle: Handle, family: Family[P], problem: P, choice: Choice) -> Solution:
    """Raises `Unsupported` if the call falls back."""
    if choice.solver and choice.backend in ("auto", "triton"):
        forced = (c for c in family.candidates(problem, handle.arch) if c.solver == choice.solver)
        return first_solution(handle, family, problem, forced, choice)
    best, is_timed = _first(handle, family, problem, choice)
    auto = _is_auto(family, choice)

    def require_gain(candidate: Candidate) -> None:
        """Compares a runner-up with the vendor, since `choose` compared only the best. With memory
        short, a slow kernel is better than the vendor's, which may need a workspace too."""
        if auto and candidate is not best and not choice.no_workspace:
            family.require_gain(problem, handle.arch, candidate.microseconds)
            is_needed = handle.arch.platform != "cuda" or family.vendor_is_faulty(
                problem, handle.arch
            )
            is_close = candidate.microseconds <= _MAX_RUNNER_UP * best.microseconds
            require(is_close or is_needed, "auto: the kernels that are left are far slower")

    ranked, built = _starting_with(best, handle, family, problem), dict[Candidate, Recipe]()
    # A deterministic run's plan must not depend on the calls before it.
    if handle.has_workers and not is_timed and not is_repeatable():
        first, recipe = reuse.preferred(family, problem, handle.arch, best, handle.chosen)
        built[first] = recipe
        if choice.frugal and auto and not reuse.repays(first, recipe, handle.arch, handle.chosen):
            is_needed = not stock_can_serve(family, problem, handle.arch)
            require(is_needed, "auto: a short call on a new size would not repay a new kernel")
        ranked = ranked if first is best else chain([first], ranked)
    return first_solution(handle, family, problem, ranked, choice, require_gain, built)


def is_tuned(handle: Handle, family: FamilyOutline, choice: Choice) -> bool:
    """Whether anything but the family's heuristics may decide a call."""
    with contextlib.suppress(Exception):  # solving a problem meets the same error, and reports it
        return choice.tune or bool(choice.solver) or family.name in handle.store.families
    return False


def _tuned(
    handle: Handle, family: Family[P], problem: P, choice: Choice
) -> tuple[Candidate, Record] | None:
    try:
        if choice.tune or handle.store.names:
            with handle.lock:
                return _recorded_or_timed(handle, family, problem, choice.tune)
    except Unsupported:
        raise
    except Exception as error:
        notices.warn_of(error, "tuning", "The shipped tables decide.")
    return None


def _recorded_or_timed(
    handle: Handle, family: Family[P], problem: P, tune: bool
) -> tuple[Candidate, Record] | None:
    key = identity.record_key(family, problem, handle.arch)
    record = handle.store.get(key, fresh=tune)
    if winner := record and _candidate_of(record, handle, family, problem):
        return winner, record
    # While tuning, only a model whose sizes keep changing makes do with a neighbour's record.
    may_borrow = not tune or callers.sizes() is callers.Sizes.VARYING
    record = handle.neighbours.nearest(key) if may_borrow and not record else None
    if winner := record and _candidate_like(record, handle, family, problem):
        return winner, record
    # Do not tune in a deterministic run, since timing can pick a different winner each time; during
    # a capture, which can time nothing; or in anomaly mode, which slows only the vendor's backward.
    if not tune or is_repeatable() or handle.capturing() or torch.is_anomaly_enabled():
        return None
    record = tuner.tune(handle, family, problem, key)
    if record is None:
        return None
    if family.name not in handle.store.families:
        handle.forget_plans()  # the family's early refusals no longer hold
    handle.neighbours.add(record)
    handle.store.put(record)
    winner = _candidate_of(record, handle, family, problem)
    return winner and (winner, record)


def _candidate_of(
    record: Record, handle: Handle, family: Family[P], problem: P
) -> Candidate | None:
    for candidate in family.candidates(problem, handle.arch):
        if candidate.solver == record.solver and identity.plain(candidate.config) == record.config:
            return candidate
    handle.store.distrust(handle.store.path_of(record.key), "its config is not one of the solver's")
    return None


def _candidate_like(
    record: Record, handle: Handle, family: Family[P], problem: P
) -> Candidate | None:
    """A neighbour's winner, unless the cost model sees that it does not suit this size."""
    ranked = family.candidates(problem, handle.arch)
    wanted = record.solver, nearby.without_splits(record.config)
    for candidate in ranked:
        if candidate.microseconds > _MAX_BORROWED * ranked[0].microseconds:
            break
        if (candidate.solver, nearby.without_splits(identity.plain(candidate.config))) == wanted:
            return candidate
    return None


def _starting_with(
    best: Candidate, handle: Handle, family: Family[P], problem: P
) -> Iterator[Candidate]:
    """`best`, then each solver's best in case a whole solver is broken, then the rest."""
    yield best
    others = [
        c
        for c in family.candidates(problem, handle.arch)
        if (c.solver, c.config) != (best.solver, best.config)
    ]
    leaders = list({c.solver: c for c in reversed(others)}.values())
    yield from sorted(others, key=lambda candidate: candidate not in leaders)


@declining_on_failure()
def first_solution(
    handle: Handle,
    family: Family[P],
    problem: P,
    ranked: Iterable[Candidate],
    choice: Choice,
    require_gain: Callable[[Candidate], None] = lambda candidate: None,
    built: Mapping[Candidate, Recipe] = {},
) -> Solution:
    """Binds the first candidate whose kernels work. Raises `Unsupported` if there is none.

    A candidate is skipped if `require_gain` refuses it, or if it needs workspace and
    there is no memory for one. Unless the choice is to wait, it raises `Pending` for a candidate
    whose kernels are not ready.
    """
    failures: list[str] = []
    passed_over: list[str] = []
    objections: list[str] = []
    try:
        for candidate in ranked:
            if reason := refusal(require_gain, candidate):
                objections.append(str(reason))
                continue
            recipe = built.get(candidate) or family.build(problem, handle.arch, candidate)
            if choice.no_workspace and recipe.scratch:
                continue
            try:
                if not choice.wait:
                    _require_ready(handle, family, problem, candidate, recipe)
                return _checked(handle, family, problem, candidate, recipe)
            except NoProxy as error:
                passed_over.append(str(error))
            except KernelError as error:
                failures.append(str(error))
            if len(failures) == _ATTEMPTS or len(passed_over) == _MAX_PASSED_OVER:
                break
        reasons = [*failures[:1], *passed_over[:1], *objections[:1]]
        otherwise = (
            "there is no memory for the workspace" if choice.no_workspace else "no solver applies"
        )
        raise Unsupported("; then ".join(reasons) or otherwise)
    finally:
        if failures:
            kernel = failures[0].split()[0]
            notices.warn_once(f"{failures[0]}. It is set aside, and results stay right.", kernel)


def _require_ready(
    handle: Handle, family: Family[P], problem: P, candidate: Candidate, recipe: Recipe
) -> None:
    """Raises `Pending` unless the candidate's kernels are known to work, or known not to."""
    variants = [launch.variant for launch in handle.lower(recipe)]
    if handle.checked.issuperset(variants):
        return
    handle.load_finished(variants)
    if any(variant in handle.broken for variant in variants):
        raise KernelError(next(filter(None, map(handle.broken.get, variants))))
    if handle.unknown(variants) or not has_verdict(handle, family, variants):
        find_proxy(handle.arch, family, problem, candidate, variants)
        raise Pending(Need(family, problem, candidate, variants))


def _checked(
    handle: Handle, family: Family[P], problem: P, candidate: Candidate, recipe: Recipe
) -> Solution:
    launches = handle.lower(recipe)
    variants = [launch.variant for launch in launches]
    # Find the proxy problem first, so as not to compile what cannot be checked. A deterministic run
    # always does, since its plan must not depend on which kernels earlier calls have checked.
    if not handle.checked.issuperset(variants) or is_repeatable():
        find_proxy(handle.arch, family, problem, candidate, variants)
    solution = handle.bind(candidate, recipe, launches)
    require_checked(handle, family, problem, candidate, variants)
    handle.chosen.update(variants)
    return solution
