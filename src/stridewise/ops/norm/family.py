"""The norm family, as the runtime sees it."""

from __future__ import annotations

import functools

from stridewise.core.family import Trial
from stridewise.device.arch import Arch
from stridewise.ops.norm.formulas import arrange
from stridewise.ops.norm.reference import make_trial, proxy_options
from stridewise.ops.reduce.engine import program, proxy
from stridewise.ops.reduce.engine.problem import Problem, describe

NAME = "norm"
KERNEL_PACKAGES: tuple[str, ...] = tuple(
    f"stridewise.ops.{package}" for package in ("norm", "reduce", "common")
)

candidates = functools.partial(program.candidates, arrange)
build = functools.partial(program.build, arrange)
proxies = functools.partial(proxy.proxies, arrange, proxy_options)


def leave_to_vendor(problem: Problem, arch: Arch, microseconds: float) -> None:
    """Never declines: on an H100 our kernels won in every class timed, mostly severalfold."""


def vendor_call(problem: Problem, trial: Trial) -> None:
    """There is no vendor call to time: a problem does not record which norm it came from."""


__all__ = ["describe", "make_trial"]
