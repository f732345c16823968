"""When `auto` leaves a padding or an upsampling to PyTorch."""

from __future__ import annotations

from math import prod

from stridewise.core.errors import require
from stridewise.device.arch import Arch
from stridewise.ops.layout.problem import Problem

_MIN_ELEMENTS = 1 << 18  # a smaller tensor is launch-bound, and not worth compiling a kernel for


def require_gain(problem: Problem, arch: Arch, microseconds: float) -> None:
    largest = max([prod(view.shape) for view in problem.operands])
    is_large = arch.platform == "interpreter" or largest >= _MIN_ELEMENTS
    require(is_large, "auto: the tensor is too small to gain")
