"""Runs each compiled kernel once on synthetic operands before it sees a user's.

The operands belong to a proxy problem: large enough for a main loop, many tiles and a ragged
edge, and small enough for a reference in float64 on the CPU. The proxy is launched through the
same variants that the user's problem needs. Operands and reference results are made on the host,
so the GPU sees only two copies and our own launches.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from stridewise.core import notices
from stridewise.core.errors import NotNow, Unsupported
from stridewise.core.family import Candidate, Family, MakeTrial, P, Trial
from stridewise.core.notices import warn_once
from stridewise.core.recipe import Recipe
from stridewise.core.view import View
from stridewise.device.arch import Arch
from stridewise.runtime import cache_files, identity, isolation
from stridewise.runtime.handle import Handle
from stridewise.runtime.jit.triton_api import KernelError
from stridewise.runtime.jit.variant import Lowered, Variant, conform, lower
from stridewise.runtime.native.plans import run_trial
from stridewise.runtime.verify.tolerance import is_poison, poison, trial_error, with_tolerances

FORMAT = 1
_NUM_SMS = 2  # a proxy is planned for a tiny card, so that a persistent block loops
_GUARD = 1024  # elements on each side of the result that must stay as they were

# The limits of a proxy problem.
MAX_ELEMENTS = 24_000_000  # of its operands together; the reference materialises broadcasts
MAX_SPAN = 64_000_000  # of the operands' memory together, gaps included
MAX_WORKSPACE_BYTES = 128 << 20
MAX_FLOPS = 2e10
MAX_TAPS = 1 << 14  # of a filter, which the reference takes one at a time


class NoProxy(Unsupported):
    """No problem within the limits runs on a candidate's kernels."""


class WrongResult(KernelError):
    """A kernel has run on its proxy problem, and failed."""


class _Verdict(NamedTuple):
    fault: str  # empty for a pass


def _known(
    handle: Handle, family: Family[P], variants: Sequence[Variant]
) -> tuple[list[Variant], str]:
    """The loaded kernels that have not passed, and their fault if one is on record."""
    for variant in set(variants) - handle.checked:
        if _stored(handle, family, [variant]) == _Verdict(""):
            handle.checked.add(variant)
    # A failure is recorded against the new kernels as a group: each may pass in another plan.
    suspects = [v for v in dict.fromkeys(variants) if v not in handle.checked]
    fault = handle.faults.get(tuple(suspects), "")
    if suspects and not fault and (stored := _stored(handle, family, suspects)):
        fault = stored.fault
    return suspects, fault


def has_verdict(handle: Handle, family: Family[P], variants: Sequence[Variant]) -> bool:
    suspects, fault = _known(handle, family, variants)
    return not suspects or bool(fault)


def require_checked(
    handle: Handle,
    family: Family[P],
    problem: P,
    candidate: Candidate,
    variants: Sequence[Variant],
    trials: Sequence[Trial] | None = None,
) -> None:
    """Raises `KernelError` unless each of these loaded kernels has passed, or now passes. `trials`
    are those of `proxies_of`, if a worker has made them."""
    if handle.checked.issuperset(variants):
        return
    with handle.lock:
        suspects, fault = _known(handle, family, variants)
        if not suspects:
            return
        if not fault:
            if handle.capturing():
                raise NotNow("a kernel that is not yet checked cannot be used during graph capture")
            try:
                run_check(handle, family, problem, candidate, variants, trials)
            except WrongResult as error:
                fault = str(error)
            except (torch.OutOfMemoryError, MemoryError):
                raise NotNow("there is no memory to check a new kernel in") from None
            handle.checks_run += 1
            for group in [suspects] if fault else [[variant] for variant in suspects]:
                verdict = {"format": FORMAT, "kernels": [v.kernel for v in group], "fault": fault}
                cache_files.write_or_warn(_path(handle, family, group), verdict)
        if fault:
            handle.faults[tuple(suspects)] = fault
            names = " or ".join(dict.fromkeys(variant.kernel for variant in suspects))
            raise KernelError(f"{names} failed its check on {handle.arch.name}: {fault}")
        handle.checked.update(suspects)


def _path(handle: Handle, family: Family[P], variants: Sequence[Variant]) -> Path:
    source = identity.kernels_digest(family)
    kernels = [handle.kernels[variant].fingerprint for variant in variants]
    key = [kernels, source, identity.compiler(), handle.driver]
    return cache_files.verdict_folder() / f"{cache_files.digest(key)}.json"


def _stored(handle: Handle, family: Family[P], variants: Sequence[Variant]) -> _Verdict | None:
    path = _path(handle, family, variants)
    try:
        match cache_files.read(path):
            case {"format": version, "fault": str(fault)} if version == FORMAT:
                return _Verdict(fault)
    except FileNotFoundError:
        return None
    except ValueError:
        pass
    warn_once(f"cannot use the verdict {path}, so its kernel is checked again", "bad record")
    return None


def find_proxy(
    arch: Arch, family: Family[P], problem: P, candidate: Candidate, variants: Sequence[Variant]
) -> tuple[P, Recipe, list[Lowered]]:
    """The first proxy problem within the limits that can be launched through `variants`.

    A small problem may be its own proxy. Raises `NoProxy`.
    """
    tiny = arch._replace(num_sms=_NUM_SMS)
    tries = ((*pair, tiny) for pair in family.proxies(problem, arch, candidate))
    itself = [(problem, candidate, tiny), (problem, candidate, arch)]
    for proxy, adapted, card in chain(tries, itself):
        if not _is_within_limits(proxy):
            continue
        recipe = family.build(proxy, card, adapted)
        fits = sum(recipe.scratch.values()) <= MAX_WORKSPACE_BYTES
        if fits and len(recipe.launches) == len(variants):
            pairs = zip(recipe.launches, variants, strict=True)
            launches = [conform(lower(launch, arch.platform), variant) for launch, variant in pairs]
            if None not in launches:
                return proxy, recipe, [launch for launch in launches if launch]
    raise NoProxy("its kernels cannot be checked on a problem of a modest size")


def _is_within_limits(problem: object) -> bool:
    views = list(views_in(problem))
    return (
        sum([prod(view.shape) for view in views]) <= MAX_ELEMENTS
        and sum([view.span for view in views]) <= MAX_SPAN
        and getattr(problem, "flops", 0) <= MAX_FLOPS
        and getattr(problem, "taps", 0) <= MAX_TAPS
    )


def views_in(item: object) -> Iterator[View]:
    if isinstance(item, View):
        yield item
    elif isinstance(item, tuple):
        for part in item:
            yield from views_in(part)


def proxies_of(
    arch: Arch, family: Family[P], problem: P, candidate: Candidate, variants: Sequence[Variant]
) -> list[P]:
    return [find_proxy(arch, family, problem, b, variants)[0] for b in family.branches(candidate)]


def make_trials(make_trial: MakeTrial[P], proxies: Sequence[P]) -> list[Trial]:
    host = torch.device("cpu")
    return [with_tolerances(make_trial(proxy, host, on_host=True)) for proxy in proxies]


@isolation.isolated()
def run_check(
    handle: Handle,
    family: Family[P],
    problem: P,
    candidate: Candidate,
    variants: Sequence[Variant],
    trials: Sequence[Trial] | None = None,
) -> None:
    """Raises `WrongResult`, or another `KernelError` if a kernel does not launch."""
    for i, branch in enumerate(family.branches(candidate)):
        proxy, recipe, launches = find_proxy(handle.arch, family, problem, branch, variants)
        trial = trials[i] if trials else make_trials(family.make_trial, [proxy])[0]
        _run_trial(handle, trial, branch, recipe, launches)


def _run_trial(
    handle: Handle, trial: Trial, candidate: Candidate, recipe: Recipe, launches: Sequence[Lowered]
) -> None:
    operands = [t if t is None else isolation.to_device(t, handle.device) for t in trial.operands]
    memories = [isolation.to_device(_guarded(like), handle.device) for like in trial.results]
    for answer, like, memory in zip(trial.answers, trial.results, memories, strict=True):
        operands[answer.slot] = _within(memory, like)
    try:
        if not run_trial(solution := handle.bind(candidate, recipe, launches), operands):
            solution.run(trial._replace(operands=operands).addresses)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        notices.raise_if_interruption(error)
        raise KernelError(f"{launches[-1].variant.kernel} does not launch: {error}") from error
    memories = isolation.to_host(memories)
    results = [_within(*pair) for pair in zip(memories, trial.results, strict=True)]
    if (excess := trial_error(trial, results)) > 1:
        raise WrongResult(f"its error is {excess:.3g} times what is allowed")
    for result in results:
        poison(result)
    if not all(map(is_poison, memories)):
        raise WrongResult("it wrote outside its result")


def _guarded(like: Tensor) -> Tensor:
    return poison(like.new_empty(like.untyped_storage().nbytes() // like.itemsize + 2 * _GUARD))


def _within(memory: Tensor, like: Tensor) -> Tensor:
    return memory.as_strided(like.shape, like.stride(), _GUARD + int(like.storage_offset()))
