"""When `auto` leaves a padding or an upsampling to PyTorch."""

from __future__ import annotations

from math import prod

from stridewise.device.arch import Arch
from stridewise.ops.common.costs import require_large
from stridewise.ops.layout.problem import Problem


def require_gain(problem: Problem, arch: Arch, microseconds: float) -> None:
    require_large(max([prod(view.shape) for view in problem.operands]), arch)
