"""The heuristic by which `auto` leaves a GEMM to the vendor. It takes only the calls that the
vendor's library runs badly, such as misaligned ones, and short ones, where host time counts."""

from __future__ import annotations

import functools
from math import hypot, prod
from typing import NamedTuple

from stridewise.core.errors import require
from stridewise.core.view import VECTOR_BYTES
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
_MAX_WINDOW = 256  # the longest side of a batch's matrices, as in attention written by hand
_MAX_SHORT_US = 40.0  # of the vendor's device time; the host keeps ahead of longer calls
# The device time that a short call may lose to spare the host: a factor, and the two fits' error.
_SHORT_SLACK, _ALLOWANCE_US = 1.1, 0.5


class Rates(NamedTuple):
    """cuBLAS's, for one kind of 16-bit product."""

    launch: float  # microseconds
    flops: float  # in a microsecond, as the next two are
    memory_bytes: float
    terms: float  # along K, in a product too small to fill the card


def kind_of(problem: GemmProblem) -> str:
    aligned = min(map(access_bytes, (problem.a, problem.b, problem.result))) == VECTOR_BYTES
    batch, *sides = problem.sizes
    if aligned:
        return "batched" if batch > 1 else "aligned"
    return "misaligned_windows" if batch > 1 and max(sides) <= _MAX_WINDOW else "misaligned"


def vendor_time(problem: GemmProblem, rates: Rates) -> float:
    times = (problem.flops / rates.flops, problem.nbytes / rates.memory_bytes)
    return rates.launch + hypot(*times, problem.sizes[-1] / rates.terms)


def may_be_judged(arch: Arch, multiplications: int) -> bool:
    """Whether a 16-bit product is small enough for `_is_level_with_cublas`."""
    most = _MAX_SHORT_US * arch.profile.peak_half_flops_per_us / 2
    return bool(arch.profile.cublas_rates) and multiplications <= most


def _is_level_with_cublas(problem: GemmProblem, arch: Arch, microseconds: float) -> bool:
    """Our launch costs the host under half of cuBLAS's, which is worth a little of a short call."""
    rates = arch.profile.cublas_rates.get(kind_of(problem))
    if not (rates and problem.precision == "half" and may_be_judged(arch, prod(problem.sizes[1:]))):
        return False
    vendor_us = vendor_time(problem, Rates(**rates))
    if vendor_us > _MAX_SHORT_US:
        return microseconds * _MARGIN <= vendor_us
    return microseconds <= vendor_us * _SHORT_SLACK + _ALLOWANCE_US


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
    if _is_level_with_cublas(problem, arch, microseconds):
        return
    batch, m, *sizes = problem.sizes
    worth_a_look = may_gain(2 if batch == 1 else 3, m, *sizes)
    if worth_a_look and arch.platform == "cuda" and fits_gemv(problem):
        return
    require_timings(arch.is_timed, arch)
    require(problem.precision == "half" and worth_a_look and m > MAX_GEMV_M, VENDORS_OWN)
    narrowest = min(map(access_bytes, (problem.a, problem.b, problem.result)))
    rate = arch.profile.cublas_misaligned_flops_per_us.get(str(narrowest))
    require(rate and _MARGIN * microseconds < problem.flops / rate, VENDORS_OWN)
