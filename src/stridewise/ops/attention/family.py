"""The attention family, as the runtime sees it."""

from __future__ import annotations

from stridewise.ops.attention.policy import leave_to_vendor, vendor_call, vendor_fault
from stridewise.ops.attention.problem import describe
from stridewise.ops.attention.proxy import branches, proxies
from stridewise.ops.attention.reference import make_trial
from stridewise.ops.attention.solver import SOLVERS, build, candidates

NAME = "attention"
KERNEL_PACKAGES: tuple[str, ...] = tuple(
    f"stridewise.ops.{package}" for package in ("attention", "layout", "common")
)


__all__ = [
    "SOLVERS",
    "branches",
    "build",
    "candidates",
    "describe",
    "leave_to_vendor",
    "make_trial",
    "proxies",
    "vendor_call",
    "vendor_fault",
]
