"""When `auto` leaves a matrix product to the vendor: everywhere but where cuBLAS gives up."""

from __future__ import annotations

from stridewise.ops.gemm.pointer import access_bytes
from stridewise.ops.gemm.problem import GemmProblem
from stridewise.runtime.arch import Arch

VENDORS_OWN = "auto: the vendor's library is expected to be as fast"

_LEAST_SIDE, _LEAST_VOLUME = 64, 1 << 30
# The most operations a microsecond of cuBLAS on an H100, by the bytes in its narrowest access.
_RATES = {2: 150e6, 4: 245e6, 8: 245e6}
_MARGIN = 1.25


def may_gain(rows: int, columns: int, terms: int) -> bool:
    """A quick first test, which spares most calls their planning."""
    if not (rows | columns | terms) & 7:
        return False
    return rows * columns * terms >= _LEAST_VOLUME and min(rows, columns, terms) >= _LEAST_SIDE


def leave_to_vendor(problem: GemmProblem, arch: Arch, microseconds: float) -> str | None:
    if arch.platform == "interpreter":
        return None
    if arch.generation != "hopper":
        return f"auto: no timings for this on {arch.name}; `stridewise tune` takes them"
    if problem.precision != "half" or not may_gain(*problem.sizes[1:]):
        return VENDORS_OWN
    rate = _RATES.get(min(map(access_bytes, problem[:3])))
    return None if rate and _MARGIN * microseconds < problem.flops / rate else VENDORS_OWN
