"""The structured arguments of the portable implicit GEMM.

Each ends with a constant. Without one, Triton 3.6 forgets the constants of the tuples inside it.
"""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.recipe import Const, Int
from stridewise.ops.common.walks import Divisor, Stride, Walk


class Source(NamedTuple):
    """The activation that the taps slide over: its positions, and its channels in one group."""

    pixel_runs: Int
    positions: tuple[Divisor, ...]  # innermost first; the first counts runs of PIXEL_VEC
    batch_stride: Stride
    channel_runs: Divisor
    channel_stride: Stride
    group_stride: Stride
    PIXEL_VEC: Const
    CHANNEL_VEC: Const


class Filter(NamedTuple):
    outs: Walk  # the channels of the result, in one group
    channel_stride: Stride
    group_stride: Stride
    END: None = None


class Target(NamedTuple):
    """A tensor with one pixel for each position and phase."""

    pixels: Walk
    outs: Walk
    group_stride: Stride
    phase_strides: tuple[Stride, ...] | None
    END: None = None
