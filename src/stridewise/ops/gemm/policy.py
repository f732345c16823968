"""The heuristic by which `auto` leaves a GEMM to the vendor. It takes only the calls that the
vendor's library runs badly, such as misaligned ones, and those that are launch-bound."""

from __future__ import annotations

import functools

from stridewise.core.errors import Unsupported, require
from stridewise.device.arch import Arch
from stridewise.ops.common import vendor_faults
from stridewise.ops.gemm.pointer import MAX_GEMV_M, access_bytes, fits_gemv
from stridewise.ops.gemm.problem import GemmProblem
from stridewise.runtime import libraries

VENDORS_OWN = "auto: the vendor's library is expected to be as fast"

_MIN_SIDE, _MIN_VOLUME = 64, 1 << 30
# The peak rate of cuBLAS on an H100, by the bytes in the problem's narrowest access.
_CUBLAS_FLOPS_PER_US = {2: 150e6, 4: 245e6, 8: 245e6}
_MARGIN = 1.25
_MAX_LAUNCH_BOUND = 1 << 24  # M * N * K up to which a call with a small M is mostly host time


@functools.cache
def vendor_is_trusted() -> bool:
    """Whether the vendor's library has no known fault with the cards that are visible."""
    count = len({arch.name for arch in libraries.visible_archs()})
    return not vendor_faults.any_applies(
        "gemm", platform=libraries.platform() or "", architectures=count
    )


def may_gain(rank: int, m: int, n: int, k: int) -> bool:
    """A cheap first test, so that most of the vendor's calls are never planned."""
    if m <= MAX_GEMV_M:
        sides = n >= _MIN_SIDE <= k and not k & 7
        return rank == 2 and sides and m * n * k <= _MAX_LAUNCH_BOUND
    if not (m | n | k) & 7:
        return False
    return m * n * k >= _MIN_VOLUME and min(m, n, k) >= _MIN_SIDE


def require_gain(problem: GemmProblem, arch: Arch, microseconds: float) -> None:
    if arch.platform == "interpreter":
        return
    if arch.platform == "hip" and arch.matrix and problem.epilogue.activation:
        require(problem.precision == "half", VENDORS_OWN)
        return  # stock cannot fuse the activation
    batch, m, *sizes = problem.sizes
    worth_a_look = may_gain(2 if batch == 1 else 3, m, *sizes)
    if worth_a_look and arch.platform == "cuda" and fits_gemv(problem):
        return
    if arch.generation != "hopper":
        raise Unsupported(f"auto: no timings for this on {arch.name}; `stridewise tune` takes them")
    if problem.precision != "half" or not worth_a_look or m <= MAX_GEMV_M:
        raise Unsupported(VENDORS_OWN)
    rate = _CUBLAS_FLOPS_PER_US.get(min(map(access_bytes, problem[:3])))
    require(rate and _MARGIN * microseconds < problem.flops / rate, VENDORS_OWN)
