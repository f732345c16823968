"""The structured arguments of the halo kernels. Axes go W, H, D, N; a missing one has size 1.

Each that holds a constant ends with one. Without it, Triton 3.6 forgets the constants inside.
"""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.recipe import Const
from stridewise.ops.common.walks import Divisor


class Ring(NamedTuple):
    """Stages of shared memory that a producer fills and the consumers hand back, in turn."""

    barriers: int  # the index of the first: 16 that say "full", then 16 that say "empty"
    first_page: int
    pages: int  # in a stage
    stages: int
    nbytes: int  # that TMA brings to a stage


class Boxes(NamedTuple):
    """How boxes cover the positions. A box is some segments along W, each with its own halo,
    since TMA moves at most 256 elements along an axis."""

    counts: tuple[Divisor, ...]  # along W, H and D
    shifts: tuple[int, ...]  # log2 of a segment's sides, and then of the number of segments


class Slide(NamedTuple):
    """Along one axis, the halo of position `p` for outer tap `j` starts at
    p * step + origin + j * reach. An outer tap is one that the halo does not cover."""

    step: int
    origin: int
    reach: int


class Halo(NamedTuple):
    """Where the source lies in a stage. A plane is the halo of one segment, for one chunk of
    channels and one outer tap. Offsets and strides are in bytes."""

    slides: tuple[Slide, ...]
    planes: tuple[Divisor, ...]  # chunks, then outer taps along H and D
    chunk: int  # channels
    plane_pages: int
    bit_strides: tuple[int, ...]  # what each bit of a position's index in the box adds
    first_tap: int
    tap_strides: tuple[int, ...]  # along W and H
    channel_stride: int
    swizzle: int  # the bytes of a row, if the rows are swizzled


class Taps(NamedTuple):
    """The taps along W that are unrolled."""

    OFFSETS: Const  # in pixels, from `Halo.first_tap`
    STEP: Const  # between neighbouring positions of a channels-first row


class Operand(NamedTuple):
    """The right operand in a stage: pieces that are each one TMA load."""

    pieces: int
    piece_pages: int
    piece_channels: int
    low: int  # the words of its wgmma descriptor, without the address
    high: int


class Schedule(NamedTuple):
    """The order of fprop's and dgrad's tiles: N tiles, then boxes."""

    tiles: int
    out_tiles: Divisor
    planes: int  # in a tile
    rows: int  # of the filter, for each plane
    filter_tiles: int  # the tiles that load the filter; later ones find it in its ring


class SplitSchedule(NamedTuple):
    """The order of wgrad's tiles: N tiles, then sets of planes, then the splits of K."""

    tiles: int
    order: tuple[Divisor, ...]
    planes: int  # in a set
    split_boxes: int
    boxes: int
    steps: int  # pairs of wgmma steps in a box


class Units(NamedTuple):
    """Wgrad's M dimension. A unit is a warp's 16 rows: 16 channels under the unrolled taps."""

    order: tuple[Divisor, ...]  # in a plane: taps along W and H, then runs of 16 channels
    taps: tuple[int, ...]  # of the filter along W, H and D
    channels: int
