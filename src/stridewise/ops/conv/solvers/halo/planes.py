"""Which box of positions a stage holds, and how its halo lies in shared memory."""

from __future__ import annotations

import functools
from math import prod
from typing import NamedTuple

from stridewise.core.recipe import TensorMap
from stridewise.core.view import VECTOR_BYTES, View, cdiv, next_power_of_2
from stridewise.ops.common.walks import divisor
from stridewise.ops.conv.common.geometry import UNIT_AXIS, Axis, im2col_of
from stridewise.ops.conv.problem import ConvProblem
from stridewise.ops.conv.solvers.halo.arguments import Boxes, Halo, Operand, Slide
from stridewise.ops.conv.solvers.hopper.maps import MAX_EXTENT, Four, four

PAGE = 1024  # bytes; the longest period of a swizzle
PAGES = 226  # the rest of an SM's shared memory is left to Triton
MAX_STAGES = 16

# What TMA takes on an H100: the bytes that it moves in a cycle, and the cycles of a row. A row
# without a swizzle is slower, and far slower if it lies outside the tensor.
BYTES_PER_CYCLE, _LEAST_ROW_CYCLES = 48, 2
_PLAIN_BYTES_PER_CYCLE, _PLAIN_ROW_CYCLES, _PLAIN_OUTSIDE = 29, 3.5, 5.5
_RAGGED = 1.5  # the slowdown of a swizzled row that it has to finish with zeros


class Source(NamedTuple):
    """What decides a halo's shape. Axes go W, H, D."""

    positions: Four
    axes: tuple[Axis, ...]
    channels: int
    item: int
    pixels_inner: bool
    # The bytes of a row with no swizzle are an odd multiple of this, so that a gather has no bank
    # conflicts. It is 0 if the rows are swizzled.
    pitch: int

    @property
    def lead(self) -> int:
        """The pixels before a channels-first halo: TMA starts a row on a whole vector."""
        first = self.axes[0].origin + _lowest(self.axes[0])
        return first % (VECTOR_BYTES // self.item) if self.pixels_inner else 0

    @property
    def tap_offsets(self) -> tuple[int, ...]:
        """The pixels from the start of a row to each tap along W."""
        axis = self.axes[0]
        return tuple([self.lead + j * axis.reach - _lowest(axis) for j in range(axis.taps)])


def source_of(problem: ConvProblem, pixels_inner: bool) -> Source:
    im2col, view = im2col_of(problem), problem.source
    axes = (*im2col.axes, *(UNIT_AXIS,) * (3 - len(im2col.axes)))
    pitch = 32 if view.item_bytes == 4 and not problem.is_wgrad else 16
    unmoved = (axes[0].taps, axes[0].step, axes[0].origin) == (1, 1, 0)
    if not pixels_inner or (unmoved and problem.is_wgrad):  # `ldmatrix` can gather these
        pitch = 0
    positions = four(im2col.positions, view.shape[0])
    return Source(positions, axes, view.shape[1], view.item_bytes, pixels_inner, pitch)


def _lowest(axis: Axis) -> int:
    """The least that a tap adds to a coordinate."""
    return min(0, (axis.taps - 1) * axis.reach)


class Box(NamedTuple):
    boxes: int  # that cover the positions
    sides: Four  # of a segment
    segments: int

    @property
    def volume(self) -> int:
        return prod(self.sides) * self.segments


@functools.lru_cache(1024)
def boxes_of(positions: Four, volume: int, narrowest: int, widest: int) -> list[Box]:
    """For each width and height, the box that covers the positions in the fewest; those first."""
    width, height, depth, batch = positions
    options, w = [], narrowest
    while w <= min(widest, volume, max(narrowest, next_power_of_2(width))):
        h = min(volume // w, next_power_of_2(height))
        while h:
            rest = volume // (w * h)
            d = min(rest, depth & -depth if rest <= batch else next_power_of_2(depth))
            n = min(rest // d, batch & -batch if height == 1 and width > w else rest)
            if height > 1 and n > next_power_of_2(batch):
                n = next_power_of_2(batch)
            segments = rest // (d * n)
            count = cdiv(width, w * segments) * cdiv(height, h) * cdiv(depth, d) * cdiv(batch, n)
            options.append(Box(count, (w, h, d, n), segments))
            h //= 2
        w *= 2
    options.sort()
    return [box for box in options if box.boxes <= 1.5 * options[0].boxes]


class Plane(NamedTuple):
    """The halo of one segment. It covers the taps along W, and those along H if `rows` says so."""

    box: Box
    rows: int  # of the filter
    chunk: int
    extents: Four
    nbytes: int
    load_cycles: float

    @property
    def pages(self) -> int:
        return cdiv(self.nbytes, PAGE)


def plane_of(source: Source, box: Box, rows: int, chunk: int) -> Plane | None:
    (w, h, d, n), (across, down, deep), item = box.sides, source.axes, source.item
    w = (w - 1) * across.step + (across.taps - 1) * abs(across.reach) + 1
    if source.pitch:
        w = (cdiv((w + source.lead) * item, source.pitch) | 1) * source.pitch // item
    if rows > 1:
        h = (h - 1) * down.step + (rows - 1) * abs(down.reach) + 1
    if max(w, h if rows > 1 else h * down.step, d * deep.step, n) > MAX_EXTENT:
        return None
    nbytes, row = w * h * d * n * chunk * item, (w if source.pixels_inner else chunk) * item
    if source.pitch:
        inside = _inside(down, source.positions[1], box.sides[1])
        inside *= _inside(deep, source.positions[2], box.sides[2])
        cycles = _PLAIN_ROW_CYCLES + row / _PLAIN_BYTES_PER_CYCLE
        cycles *= 1 + _PLAIN_OUTSIDE * (1 - inside)
    else:
        size, side = (across.size, w) if source.pixels_inner else (source.channels, chunk)
        cycles = max(_LEAST_ROW_CYCLES, row / BYTES_PER_CYCLE)
        cycles *= 1 + _RAGGED * bool(size % side) / cdiv(size, side)
    return Plane(box, rows, chunk, (w, h, d, n), nbytes, nbytes // row * cycles)


@functools.lru_cache(1024)
def _inside(axis: Axis, positions: int, side: int) -> float:
    """Along one axis, the share of the boxes' reads that fall within the source."""
    starts = [axis.origin + j * axis.reach for j in range(axis.taps)]
    reads = [
        min(positions, cdiv(axis.size - start, axis.step)) - max(0, cdiv(-start, axis.step))
        for start in starts
    ]
    return sum([n for n in reads if n > 0]) / (axis.taps * cdiv(positions, side) * side)


def slowdown(load_cycles: float, steps: float, columns: int, pause: float = 0) -> float:
    """How much longer so many wgmma steps take for the loads beside them, and for `pause` cycles.
    A step is bound by the tensor cores, or by reading shared memory, at 128 bytes a cycle."""
    cycles = steps * max(columns / 2, 16 + columns / 4)
    smooth_max: float = ((cycles + pause) ** 4 + (0.9 * load_cycles) ** 4) ** 0.25
    return smooth_max / cycles


def bit_strides(box: Box, strides: Four, segment_stride: int) -> tuple[int, ...]:
    pairs = zip((*box.sides, box.segments), (*strides, segment_stride), strict=True)
    return tuple([stride << bit for side, stride in pairs for bit in range(side.bit_length() - 1)])


def boxes_argument(source: Source, box: Box) -> Boxes:
    sides = (box.sides[0] * box.segments, *box.sides[1:3])
    counts = tuple(
        [divisor(cdiv(n, side)) for n, side in zip(source.positions, sides, strict=False)]
    )
    return Boxes(counts, tuple([side.bit_length() - 1 for side in (*box.sides, box.segments)]))


def halo_argument(source: Source, plane: Plane, segment_pages: int) -> Halo:
    (across, down, deep), (w, h, d, _), item = source.axes, plane.extents, source.item
    covered = plane.rows > 1
    pixel, row = item if source.pixels_inner else plane.chunk * item, w * plane.chunk * item
    strides = (pixel * across.step, row * (down.step if covered else 1), row * h, row * h * d)
    slides = (
        Slide(across.step, across.origin + _lowest(across) - source.lead, 0),
        Slide(down.step, down.origin + _lowest(down) * covered, down.reach),
        Slide(deep.step, deep.origin, deep.reach),
    )
    counts = (cdiv(source.channels, plane.chunk), down.taps // plane.rows, deep.taps)
    return Halo(
        slides,
        tuple(map(divisor, counts)),
        plane.chunk,
        plane.pages,
        bit_strides(plane.box, strides, segment_pages * PAGE),
        -_lowest(down) * row * covered,
        (across.reach * pixel, down.reach * row * covered),
        w * item if source.pixels_inner else item,
        w * item if source.pixels_inner else pixel,
    )


def paged_map(
    view: View, sizes: Four, strides: Four, box: Four, swizzled: bool, tf32: bool
) -> TensorMap:
    """A descriptor that is compiled for a block of one page, whatever its box."""
    span, steps = box[0] * view.item_bytes * swizzled, (1,) * len(sizes)
    page = (8, PAGE // 8 // view.item_bytes)
    return TensorMap(view.slot, view.dtype, sizes, strides, box, steps, *page, span, tf32)


def activation_map(
    view: View, sides: Four, channels: int, pixels_inner: bool, tf32: bool, swizzled: bool = True
) -> TensorMap:
    def ordered(pixels: Four, channel: int) -> Four:
        return (pixels[0], channel, *pixels[1:]) if pixels_inner else (channel, *pixels)

    sizes = ordered(four(view.shape[:1:-1], view.shape[0]), view.shape[1])
    strides = ordered(four(view.strides[:1:-1], view.strides[0], 0), view.strides[1])
    dense = paged_map(view, sizes, strides, ordered(sides, channels), swizzled, tf32)
    # Rows lie far apart, and the next box reads what follows, so longer fetches pay.
    return dense._replace(fetch_bytes=256) if pixels_inner else dense


def halo_map(view: View, source: Source, plane: Plane, tf32: bool) -> TensorMap:
    inner = source.pixels_inner
    dense = activation_map(view, plane.extents, plane.chunk, inner, tf32, not source.pitch)
    down = 1 if plane.rows > 1 else source.axes[1].step
    return dense._replace(steps=(1, 1, down, source.axes[2].step, 1))


def widest_span(nbytes: int) -> int:
    """The widest swizzle whose rows divide so many bytes."""
    return min(128, nbytes & -nbytes)


def operand(pieces: int, piece_bytes: int, piece_channels: int, span: int) -> Operand:
    """A wgmma descriptor gives, in vectors, the distances between pieces and between sets of 8
    rows. Its top bits say which swizzle it is."""
    pages, swizzle = cdiv(piece_bytes, PAGE), {128: 1, 64: -2, 32: -1}[span]  # as signed bits
    low, high = pages * PAGE // VECTOR_BYTES << 16, (swizzle << 30) + 8 * span // VECTOR_BYTES
    return Operand(pieces, pages, piece_channels, low, high)
