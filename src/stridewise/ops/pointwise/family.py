"""The family of elementwise ops."""

from __future__ import annotations

from stridewise.core.family import Family
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import require_timings
from stridewise.ops.pointwise import reference, solver
from stridewise.ops.pointwise.problem import Problem, describe


def require_gain(problem: Problem, arch: Arch, microseconds: float) -> None:
    """These kernels have been timed against stock's on no card."""
    require_timings(arch.platform == "interpreter", arch)


family = Family(
    name="pointwise",
    packages=("pointwise", "common"),
    solvers={"strided": solver},
    describe=describe,
    proxies=reference.proxies,
    make_trial=reference.make_trial,
    require_gain=require_gain,
    vendor_call=reference.vendor_call,
)
