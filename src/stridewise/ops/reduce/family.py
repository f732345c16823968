"""The reduction family, as the runtime sees it."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from stridewise.ops.reduce.engine import miniature, program
from stridewise.ops.reduce.engine.problem import Problem, describe
from stridewise.ops.reduce.formulas import arrange
from stridewise.ops.reduce.reference import make_trial, tame, vendor_call
from stridewise.ops.reduce.vendor_cost import leave_to_vendor

NAME = "reduce"
KERNEL_PACKAGES: tuple[str, ...] = ("stridewise.ops.reduce", "stridewise.ops.shared")

candidates = functools.partial(program.candidates, arrange)
build = functools.partial(program.build, arrange)
miniatures = functools.partial(miniature.miniatures, arrange, tame)


def vendor_is_on() -> bool:
    return True


def likely_next(problem: Problem, training: bool) -> Iterator[Problem]:
    return iter(())


__all__ = ["describe", "leave_to_vendor", "make_trial", "vendor_call"]
