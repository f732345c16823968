"""The reduction family, as the runtime sees it."""

from __future__ import annotations

import functools

from stridewise.ops.reduce.engine import program, proxy
from stridewise.ops.reduce.engine.problem import describe
from stridewise.ops.reduce.formulas import arrange
from stridewise.ops.reduce.policy import leave_to_vendor
from stridewise.ops.reduce.reference import make_trial, proxy_options, vendor_call

NAME = "reduce"
KERNEL_PACKAGES: tuple[str, ...] = ("stridewise.ops.reduce", "stridewise.ops.common")

candidates = functools.partial(program.candidates, arrange)
build = functools.partial(program.build, arrange)
proxies = functools.partial(proxy.proxies, arrange, proxy_options)


__all__ = ["describe", "leave_to_vendor", "make_trial", "vendor_call"]
