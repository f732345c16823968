"""The structured arguments of the head kernel."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.recipe import Const
from stridewise.ops.common.walks import Divisor


class Fold(NamedTuple):
    """The innermost axis. Result `t * phases + phase` takes from source `t + lowest + shift` the
    tap (phase + origin - shift * phases) / reach, where there is one.

    A column is a shift, and within it a slot: a phase and a result channel.
    """

    outs: Divisor
    phases: int
    lowest: int
    origin: int
    reach: int
    taps: int
    halo: int  # the greatest shift
    result_size: int
    SHIFTS: Const
    SLOTS: Const
