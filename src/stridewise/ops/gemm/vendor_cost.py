"""When `auto` leaves a matrix product to the vendor: everywhere but where its library gives up."""

from __future__ import annotations

import functools

from stridewise.ops.gemm.pointer import access_bytes
from stridewise.ops.gemm.problem import GemmProblem
from stridewise.runtime import libraries
from stridewise.runtime.arch import Arch

VENDORS_OWN = "auto: the vendor's library is expected to be as fast"

MOST_TINY = 4095  # elements of the left factor: fewer than any that `may_gain`

_LEAST_SIDE, _LEAST_VOLUME = 64, 1 << 30
# The most operations a microsecond of cuBLAS on an H100, by the bytes in its narrowest access.
_RATES = {2: 150e6, 4: 245e6, 8: 245e6}
_MARGIN = 1.25


@functools.cache
def vendor_is_trusted() -> bool:
    """With two architectures in one process, rocBLAS has run one's code on the other, and given
    wrong results: github.com/ROCm/rocBLAS/issues/1346."""
    return libraries.platform() != "hip" or len({a.name for a in libraries.visible_archs()}) < 2


def may_gain(rows: int, columns: int, terms: int) -> bool:
    """A quick first test, which spares most calls their planning."""
    if not (rows | columns | terms) & 7:
        return False
    return rows * columns * terms >= _LEAST_VOLUME and min(rows, columns, terms) >= _LEAST_SIDE


def leave_to_vendor(problem: GemmProblem, arch: Arch, microseconds: float) -> str | None:
    if arch.platform == "interpreter":
        return None
    if arch.platform == "hip" and arch.matrix and problem.epilogue.activation:
        return None if problem.precision == "half" else VENDORS_OWN  # stock cannot fuse it
    if arch.generation != "hopper":
        return f"auto: no timings for this on {arch.name}; `stridewise tune` takes them"
    if problem.precision != "half" or not may_gain(*problem.sizes[1:]):
        return VENDORS_OWN
    rate = _RATES.get(min(map(access_bytes, problem[:3])))
    return None if rate and _MARGIN * microseconds < problem.flops / rate else VENDORS_OWN
