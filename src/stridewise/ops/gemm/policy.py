"""The heuristic by which `auto` leaves a GEMM to the vendor. It takes only the calls that the
vendor's library runs badly, such as misaligned ones, and those that are launch-bound."""

from __future__ import annotations

import functools

from stridewise.core.errors import require
from stridewise.device.arch import Arch
from stridewise.ops.common import vendor_faults
from stridewise.ops.common.costs import require_timings
from stridewise.ops.gemm.pointer import MAX_GEMV_M, access_bytes, fits_gemv
from stridewise.ops.gemm.problem import GemmProblem
from stridewise.runtime import libraries

VENDORS_OWN = "auto: the vendor's library is expected to be as fast"

_MIN_SIDE, _MIN_VOLUME = 64, 1 << 30
_MARGIN = 1.25  # the speed-up over cuBLAS's peak rate that we require
_MAX_LAUNCH_BOUND = 1 << 24  # M * N * K up to which a call with a small M is mostly host time


@functools.cache
def vendor_is_trusted() -> bool:
    """Whether the vendor's library has no known fault with the cards that are visible."""
    count = len({arch.name for arch in libraries.visible_archs()})
    platform = libraries.platform() or ""
    return not vendor_faults.any_applies("gemm", platform=platform, architectures=count)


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
    require_timings(arch.is_timed, arch)
    require(problem.precision == "half" and worth_a_look and m > MAX_GEMV_M, VENDORS_OWN)
    narrowest = min(map(access_bytes, (problem.a, problem.b, problem.result)))
    rate = arch.profile.cublas_misaligned_flops_per_us.get(str(narrowest))
    require(rate and _MARGIN * microseconds < problem.flops / rate, VENDORS_OWN)
