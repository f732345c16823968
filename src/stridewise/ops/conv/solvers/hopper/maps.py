"""Boxes of positions, and the TMA descriptors that move them."""

from __future__ import annotations

import functools
from math import prod

from stridewise.core.recipe import TensorMap
from stridewise.core.view import View, cdiv
from stridewise.ops.common.tma import tensor_map
from stridewise.ops.common.walks import divisor, merge_dimensions
from stridewise.ops.conv.solvers.hopper.arguments import Boxes

Four = tuple[int, ...]  # a number for each of W, H, D and N

MAX_STEP = 8  # TMA's limit on the distance between the elements of a box
MAX_EXTENT = 256  # TMA's limit on the length that a box covers


def four(spatial: tuple[int, ...], batch: int, filler: int = 1) -> Four:
    """Pads `spatial`, which is innermost first, to three axes, and appends the batch."""
    return (*spatial, *(filler,) * (3 - len(spatial)), batch)


@functools.lru_cache(1024)
def flat_taps(weights: View) -> tuple[int, int] | None:
    """The count and stride of the taps, if one index can run through them."""
    merged = merge_dimensions(weights.shape[2:], weights.strides[2:])
    return merged[0] if len(merged) == 1 else None


@functools.cache
def _longest_side(step: int) -> int:
    return 1 << (MAX_EXTENT // step).bit_length() - 1


@functools.lru_cache(4096)
def best_box(positions: Four, steps: Four, rows: int, min_width: int = 1) -> tuple[int, Four]:
    """The fewest boxes of `rows` positions that cover all, and their sides; wide ones win a tie."""
    exact, left = [], rows  # most often, sides that divide the sizes make up a box
    for size, step in zip(positions, steps, strict=True):
        exact.append(min(size & -size, left, _longest_side(step)))
        left //= exact[-1]
    if left == 1 and exact[0] >= min_width:
        return prod(positions) // rows, tuple(exact)
    best: dict[int, tuple[int, Four]] = {1: (1, ())}  # by the rows that the axes so far take
    for axis, (size, step) in enumerate(zip(positions, steps, strict=True)):
        grown: dict[int, tuple[int, Four]] = {}
        for used, (count, sides) in best.items():
            side = min(rows // used, _longest_side(step))
            least = rows // used if axis == 3 else min_width if axis == 0 else 1
            if axis < 3:  # a side past the size only adds overhang, and the batch can take that
                side = min(side, max(least, 1 << (size - 1).bit_length()))
            while side >= least:
                total = count * -(-size // side)
                if used * side not in grown or total < grown[used * side][0]:
                    grown[used * side] = (total, (*sides, side))
                side //= 2
        best = grown
    return best.get(rows, (0, ()))


@functools.lru_cache(256)
def boxes_of(positions: Four, box: Four) -> Boxes:
    counts = [divisor(cdiv(size, side)) for size, side in zip(positions[:3], box, strict=False)]
    return Boxes(tuple(counts), tuple([side.bit_length() - 1 for side in box]))


def leading(box: Four, rows: int) -> Four:
    """The box made of the first `rows` positions of `box`."""
    sides = []
    for side in box:
        sides.append(min(side, rows))
        rows //= sides[-1]
    return tuple(sides)


@functools.lru_cache(256)
def channels_map(
    view: View, box: Four, steps: Four, channels: int, tf32: bool = False
) -> TensorMap:
    """A descriptor for [pixels of the box, channels] of a channels-last activation."""
    sizes = (view.shape[1], *four(view.shape[:1:-1], view.shape[0]))
    strides = (1, *four(view.strides[:1:-1], view.strides[0], 0))
    return tensor_map(view, sizes, strides, box, channels, tf32)._replace(steps=(1, *steps))


@functools.lru_cache(256)
def rows_map(view: View, pixels: int, channels: int) -> TensorMap:
    """A descriptor for [channels, pixels of one row] of a channels-first activation."""
    width, *outer_sizes = four(view.shape[:1:-1], view.shape[0])
    _, *outer_strides = four(view.strides[:1:-1], view.strides[0], 0)
    sizes, strides = (width, view.shape[1], *outer_sizes), (1, view.strides[1], *outer_strides)
    # The rows lie far apart, and the next step reads what follows, so longer fetches pay.
    return tensor_map(view, sizes, strides, (channels, 1, 1, 1), pixels)._replace(fetch_bytes=256)


@functools.lru_cache(1024)
def filter_map(weights: View, rows: int, columns: int, tf32: bool) -> TensorMap:
    """A descriptor for [rows, columns] of a tap of `weights`, whose dimension 1 is contiguous."""
    taps, tap_stride = merge_dimensions(weights.shape[2:], weights.strides[2:])[0]
    sizes, strides = (weights.shape[1], weights.shape[0], taps), (1, weights.strides[0], tap_stride)
    return tensor_map(weights, sizes, strides, (rows, 1), columns, tf32)
