"""From a problem to a plan."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from stridewise.runtime import settings
from stridewise.runtime.family import Candidate, Family, Unsupported
from stridewise.runtime.handle import Handle
from stridewise.runtime.notices import warn_once
from stridewise.runtime.plan import Plan
from stridewise.runtime.triton_api import KernelError

_ATTEMPTS = 6  # after so many kernels have failed, the fault is not in one config


def first_plan(
    handle: Handle, family: Family, problem: Any, ranked: Iterable[Candidate], frugal: bool = False
) -> Plan:
    """The plan of the first candidate whose kernels work. Raises `Unsupported` if none's do.

    With `frugal`, only candidates that need no workspace count.
    """
    failures = []
    for candidate in ranked:
        recipe = family.build(problem, handle.arch, candidate)
        if frugal and recipe.scratch:
            continue
        fallback = functools.cache(functools.partial(_frugal_plan, handle, family, problem))
        try:
            return handle.bind(candidate, recipe, fallback)
        except KernelError as error:
            warn_once(f"{error}. That kernel is set aside.")
            failures.append(str(error))
            if len(failures) == _ATTEMPTS:
                break
    raise Unsupported(failures[0] if failures else "no solver applies")


def _frugal_plan(handle: Handle, family: Family, problem: Any) -> Plan:
    return first_plan(handle, family, problem, family.candidates(problem, handle.arch), frugal=True)


def plan_for(handle: Handle, family: Family, problem: Any) -> Plan:
    """The plan that the settings ask for. Raises `Unsupported` if the call is the vendor's."""
    active = settings.active or settings.Settings()
    if active.backend == "vendor":
        raise Unsupported("the backend is set to vendor")
    ranked = family.candidates(problem, handle.arch)
    if active.solver:
        ranked = [candidate for candidate in ranked if candidate.solver == active.solver]
    return first_plan(handle, family, problem, ranked)
