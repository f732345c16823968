"""The norm family, as the runtime sees it."""

from __future__ import annotations

import functools

from stridewise.core.family import Trial
from stridewise.device.arch import Arch
from stridewise.ops.norm.formulas import arrange
from stridewise.ops.norm.reference import make_trial, tame
from stridewise.ops.reduce.engine import program, proxy
from stridewise.ops.reduce.engine.problem import Problem, describe

NAME = "norm"
KERNEL_PACKAGES: tuple[str, ...] = tuple(
    f"stridewise.ops.{package}" for package in ("norm", "reduce", "common")
)

candidates = functools.partial(program.candidates, arrange)
build = functools.partial(program.build, arrange)
proxies = functools.partial(proxy.proxies, arrange, tame)


def leave_to_vendor(problem: Problem, arch: Arch, microseconds: float) -> None:
    """On an H100 ours is faster in every class that was timed, mostly severalfold."""


def vendor_call(problem: Problem, trial: Trial) -> None:
    """A problem no longer says which of PyTorch's norms it was."""


__all__ = ["describe", "make_trial"]
