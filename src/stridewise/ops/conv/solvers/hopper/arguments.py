"""The structured arguments of the Hopper kernels. Axes go W, H, D, N; a missing one has size 1."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.recipe import Const
from stridewise.ops.common.walks import Divisor


class Boxes(NamedTuple):
    """How boxes, whose sides are powers of two, cover the positions."""

    counts: tuple[Divisor, ...]  # along W, H and D
    shifts: tuple[int, ...]  # log2 of the sides


class Groups(NamedTuple):
    """No tile straddles two groups."""

    tiles: Divisor  # along N, in a group
    channels: int  # of the source, in a group


class Schedule(NamedTuple):
    """The order of fprop's and dgrad's tiles: N tiles, then phases, boxes, and phases again.

    Phases of equal length go inside, where they share their reads. Unequal ones go outside,
    longest first, so that every block gets its share of each.
    """

    tiles: int
    order: tuple[Divisor, ...]
    chunks: int  # steps in one tap


class SplitSchedule(NamedTuple):
    """The order of wgrad's tiles: N tiles, then M tiles, then the splits of K."""

    tiles: int
    order: tuple[Divisor, ...]
    steps: int  # boxes in one split
    boxes: int


class Columns(NamedTuple):
    """Wgrad's M dimension: the (tap, channel) columns."""

    order: tuple[Divisor, ...]  # chunks in a tap, then taps along W, H and D
    taps: int
    runs: int  # of VEC channels in a tap
    VEC: Const
