"""When `auto` leaves a reduction to PyTorch."""

from __future__ import annotations

from stridewise.ops.reduce.engine.problem import Problem
from stridewise.runtime.arch import Arch

# A smaller reduction is all launch, and not worth a kernel to compile.
LEAST_ELEMENTS = 1 << 20
TOO_SMALL = "auto: the tensor is too small to gain"


def leave_to_vendor(problem: Problem, arch: Arch, microseconds: float) -> str | None:
    return None
