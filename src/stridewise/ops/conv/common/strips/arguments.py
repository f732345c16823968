"""The structured arguments of the kernels that work in strips."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.recipe import Const
from stridewise.ops.common.walks import Divisor, Stride


class Strip(NamedTuple):
    """Result `o` of a strip takes tap `k` from its row (o * STEP + k * REACH + SHIFT) / PHASES,
    where that is whole. Rows and results lie `spacing` apart, so a dilation costs no reuse."""

    size: int  # of the source
    origin: int
    spacing: Const | int
    LENGTH: Const  # or a number, for a kernel that slides along the strip
    ROWS: Const
    TAPS: Const
    STEP: Const
    REACH: Const
    SHIFT: Const
    PHASES: Const


class Frame(NamedTuple):
    """Numbers the strips: by the first axis across, spacing, strip, second axis and sample."""

    runs: int
    order: tuple[Divisor, ...]  # the first counts runs of VEC
    result_size: int  # along the strips
    VEC: Const
    SCALAR_ROWS: bool  # neighbouring strips are neighbours in the target, but make no vector


class Strides(NamedTuple):
    """The strides of an activation."""

    first: Stride  # the axes across
    second: Stride
    along: Stride
    sample: Stride
    channel: Stride


class Filter(NamedTuple):
    """The strides of the weights."""

    first: Stride
    second: Stride
    along: Stride
    start: Stride  # the offset of a strip's first tap, which may be the filter's last
    group: Stride
    result: Stride  # the channels within a group
    source: Stride
