"""The structured arguments of the band kernels."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.recipe import Const
from stridewise.ops.common.walks import Divisor, Stride


class Band(NamedTuple):
    """Column `i` of a piece's window meets its result `o` at tap
    (i * phases - o * step + origin) / reach, where there is one."""

    phases: int
    step: int
    origin: int
    reach: int
    taps: int


class Rows(NamedTuple):
    """The pieces of rows that a channel is cut into."""

    count: int  # type: ignore[assignment]
    order: tuple[Divisor, ...]  # pieces in a row, then the positions along the other two axes
    END: None = None


class Plane(NamedTuple):
    """An activation, whose rows are contiguous and counted in runs of VEC."""

    first: Stride
    second: Stride
    sample: Stride
    channel: Stride
    runs: int  # in a row
    start: int  # of the first piece's window
    advance: int  # from one piece to the next
    VEC: Const
