"""What the families' miniatures share."""

from __future__ import annotations

from itertools import count
from math import gcd

PERIOD = 8  # a kernel is specialised on what its sizes and strides divide by, up to this


def alike(size: int, least: int) -> int:
    """The first size from `least` up that divides as `size` does. A size of 1 stays.

    Products of such sizes divide alike too, and so do dense strides, in whatever order.
    """
    if size == 1:
        return 1
    return next(n for n in count(max(least, 2)) if gcd(n, PERIOD) == gcd(size, PERIOD))
