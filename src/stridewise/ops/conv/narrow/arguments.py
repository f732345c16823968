"""The structured arguments of the narrow kernels."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.ops.shared.walks import Divisor
from stridewise.runtime.recipe import Const


class Packs(NamedTuple):
    """Source channels are counted in runs of IN_LANES, and result channels of OUT_LANES."""

    terms: tuple[Divisor, ...]  # a pack's source runs, then the taps of each axis across
    group: tuple[Divisor, ...]  # a group's source channels, and its result channels
    in_runs: int  # in all
    pack_out_runs: int
    out_runs: int
    IN_LANES: Const
    OUT_LANES: Const
