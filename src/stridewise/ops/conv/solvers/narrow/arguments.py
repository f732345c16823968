"""The structured arguments of the narrow kernels."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.recipe import Const
from stridewise.ops.common.walks import Divisor


class Packs(NamedTuple):
    """Source channels are counted in runs of IN_VEC, and result channels of OUT_VEC."""

    terms: tuple[Divisor, ...]  # a pack's source runs, then the taps of each axis across
    group: tuple[Divisor, ...]  # a group's source channels, and its result channels
    pack_in_runs: int | None  # if fewer than a pack has terms for
    in_runs: int  # in all
    pack_out_runs: int
    out_runs: int
    IN_VEC: Const
    OUT_VEC: Const


class Windows(NamedTuple):
    """A tile's lanes as windows of SIZE neighbouring pixels, each loaded once. A product with a
    matrix of zeros and ones then shifts them for each tap along the row.

    The source is counted in runs of IN_VEC, and the result of OUT_VEC.
    """

    start: int  # of a row's first window
    advance: int  # from one window to the next: the results of each
    in_runs: int  # in a row
    out_runs: int
    origin: int  # of the first tap, within a window
    SIZE: Const
    IN_VEC: Const
    OUT_VEC: Const
