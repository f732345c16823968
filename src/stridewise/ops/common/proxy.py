"""Sizes for the families' proxy problems."""

from __future__ import annotations

from itertools import count
from math import gcd

PERIOD = 8  # a kernel is specialised on what its sizes and strides divide by, up to this


def alike(size: int, minimum: int) -> int:
    """The first size from `minimum` up that has the same gcd with PERIOD as `size`. 1 stays 1.

    Products of such sizes keep their gcd too, and so do dense strides in any dimension order.
    """
    if size == 1:
        return 1
    return next(n for n in count(max(minimum, 2)) if gcd(n, PERIOD) == gcd(size, PERIOD))
