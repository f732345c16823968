"""The family of padding and upsampling, as the runtime sees it."""

from __future__ import annotations

from math import prod

from stridewise.core.family import Trial
from stridewise.device.arch import Arch
from stridewise.ops.layout.problem import Problem, describe
from stridewise.ops.layout.reference import make_trial, proxies
from stridewise.ops.layout.remap import build, candidates

NAME = "layout"
KERNEL_PACKAGES: tuple[str, ...] = ("stridewise.ops.layout", "stridewise.ops.common")

_MIN_ELEMENTS = 1 << 18  # a smaller tensor is launch-bound, and not worth compiling a kernel for


def leave_to_vendor(problem: Problem, arch: Arch, microseconds: float) -> str | None:
    largest = max([prod(view.shape) for view in problem.operands])
    if arch.platform != "interpreter" and largest < _MIN_ELEMENTS:
        return "auto: the tensor is too small to gain"
    return None


def vendor_call(problem: Problem, trial: Trial) -> None:
    """There is no vendor call to time: coalescing has lost the dimensions of PyTorch's op."""


__all__ = ["build", "candidates", "describe", "make_trial", "proxies"]
