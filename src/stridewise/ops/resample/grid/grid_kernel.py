"""y[position, channel] = sum over taps of weight * x[tap, channel], where the grid places the taps.

The grid's gradient is the sum over channels of dy * x[tap, channel], times each weight's slope.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import divide, line, walk, within
from stridewise.ops.gather.gather_kernel import cubic

if TYPE_CHECKING:
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.walks import Divisor, Walk
    from stridewise.ops.resample.grid.solver import Axis


@triton.jit
def _padded(b_at: tl.tensor, axis: "Axis", PADDING: tl.constexpr) -> "Tensors":
    """Moves a coordinate that is outside the image, and gives that move's slope. One that is not
    finite ends up outside, or at 0."""
    b_slope, last = tl.full(b_at.shape, 1, tl.float32), (axis.size - 1).to(tl.float32)
    if PADDING == "reflection":
        b_slope, b_at = tl.where(b_at < axis.mirror, -b_slope, b_slope), tl.abs(b_at - axis.mirror)
        span = last - 2 * axis.mirror
        b_flips = tl.floor(b_at / span)
        b_at, m_odd = b_at - b_flips * span, b_flips != 2 * tl.floor(b_flips * 0.5)
        b_at = tl.where(m_odd, span - b_at, b_at) + axis.mirror
        b_slope = tl.where(m_odd, -b_slope, b_slope)
    if PADDING == "zeros":
        b_at = tl.where(tl.abs(b_at) < 1073741824.0, b_at, -100.0)
    else:
        b_slope = tl.where((b_at > 0) & (b_at < last), b_slope, 0.0)
        b_at = tl.minimum(tl.where(b_at > 0, b_at, 0.0), last)
    return b_at, b_slope


@triton.jit
def _cubic_slope(b_offset: tl.tensor) -> tl.tensor:
    b_distance = tl.abs(b_offset)
    b_near, b_far = (
        (3.75 * b_distance - 4.5) * b_distance,
        (7.5 - 2.25 * b_distance) * b_distance - 6,
    )
    b_slope = tl.where(b_distance <= 1, b_near, b_far)
    return tl.where(b_offset < 0, -b_slope, b_slope)


@triton.jit
def _tap(
    b_grid: tl.tensor,
    axis: "Axis",
    TAP: tl.constexpr,
    TAPS: tl.constexpr,
    PADDING: tl.constexpr,
    ALIGN_CORNERS: tl.constexpr,
) -> "Tensors":
    """Along one axis: a tap's position and weight, and the weight's slope in the grid's units."""
    if ALIGN_CORNERS:
        size = (axis.size - 1).to(tl.float32)
        b_at = (b_grid + 1) * 0.5 * size
    else:
        size = axis.size.to(tl.float32)
        b_at = ((b_grid + 1) * size - 1) * 0.5
    if TAPS == 4:
        b_floor = tl.floor(b_at)
        b_offset = b_at - b_floor - (TAP - 1)
        b_tap = _padded(b_floor + (TAP - 1), axis, PADDING)[0] + 0.25  # whole, but for rounding
        b_tap, b_weight, b_slope = tl.floor(b_tap), cubic(tl.abs(b_offset)), _cubic_slope(b_offset)
    else:
        b_at, b_slope = _padded(b_at, axis, PADDING)
        b_floor = tl.floor(b_at)
        if TAPS == 1:  # halves round to even
            m_odd, b_fraction = (b_floor.to(tl.int32) & 1) == 1, b_at - b_floor
            b_tap = tl.where(
                (b_fraction > 0.5) | ((b_fraction == 0.5) & m_odd), b_floor + 1, b_floor
            )
            b_weight, b_slope = tl.full(b_at.shape, 1, tl.float32), tl.zeros(b_at.shape, tl.float32)
        elif TAP == 0:
            b_tap, b_weight, b_slope = b_floor, b_floor + 1 - b_at, -b_slope
        else:
            b_tap, b_weight = b_floor + 1, b_at - b_floor
    return b_tap.to(tl.int32), b_weight, b_slope * (0.5 * size)


@triton.jit
def stridewise_grid_sample(
    p_x,
    p_grid,
    p_y,
    p_grid_grad,  # contiguous; None in the forward pass
    axes: "tuple[Axis, ...]",  # in the grid's order, which is innermost first
    shares: "Divisor",  # programs that divide the channels among them
    share_tiles: int,
    image: "Divisor",  # positions in each image of the batch
    batch_stride: int,
    coordinate_stride: int,
    grid_positions: "Walk",
    y_positions: "Walk",
    x_channels: "Walk",
    y_channels: "Walk",
    BLOCK_POSITIONS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    REPEATS: tl.constexpr,  # tiles of channels that are loaded before any is stored
    CHANNELS_INNER: tl.constexpr,  # in x
    TAPS: tl.constexpr,  # along each axis
    PADDING: tl.constexpr,
    ALIGN_CORNERS: tl.constexpr,
) -> None:
    i_positions, i_share = divide(tl.program_id(0), shares)
    o_positions = line(BLOCK_POSITIONS, CHANNELS_INNER)
    o_channels = line(BLOCK_CHANNELS, not CHANNELS_INNER)
    o_grid, m_position = walk(grid_positions, i_positions, o_positions)
    o_y, m_y = walk(y_positions, i_positions, o_positions)
    o_flat = i_positions * BLOCK_POSITIONS + o_positions
    RANK: tl.constexpr = len(axes)
    along = ()
    for i in tl.static_range(RANK):
        b_grid = tl.load(p_grid + o_grid + i * coordinate_stride, m_position, 0.0).to(tl.float32)
        for tap in tl.static_range(TAPS):
            along = along + (_tap(b_grid, axes[i], tap, TAPS, PADDING, ALIGN_CORNERS),)
    terms, totals = (), ()
    for term in tl.static_range(TAPS**RANK):
        o_term, m_term, b_weight = divide(o_flat, image)[0] * batch_stride, m_position, 1.0
        for i in tl.static_range(RANK):
            o_at, b_share, _ = along[i * TAPS + term // TAPS**i % TAPS]
            o_term, m_term = o_term + o_at * axes[i].stride, m_term & within(o_at, axes[i].size)
            b_weight = b_weight * b_share
        terms = terms + ((o_term, m_term, b_weight),)
        totals = totals + (tl.zeros((o_positions + o_channels).shape, tl.float32),)

    for i_first in range(i_share * share_tiles, (i_share + 1) * share_tiles, REPEATS):
        results = ()
        for r in tl.static_range(REPEATS):
            o_x, m_channel = walk(x_channels, tl.cast(i_first + r, tl.int32), o_channels)
            o_own, m_own = walk(y_channels, tl.cast(i_first + r, tl.int32), o_channels)
            b_y = tl.zeros(totals[0].shape, tl.float32)
            if p_grid_grad is not None:
                b_y = tl.load(p_y + o_own + o_y, m_y & m_own, 0.0).to(tl.float32)
                earlier, totals = totals, ()
            for term in tl.static_range(len(terms)):
                m_x = terms[term][1] & m_channel
                b_x = tl.load(p_x + o_x + terms[term][0], m_x, 0.0).to(tl.float32)
                if p_grid_grad is None:
                    b_y += b_x * terms[term][2]
                else:
                    totals = totals + (earlier[term] + tl.where(m_x, b_x * b_y, 0.0),)
            results = results + ((p_y + o_own + o_y, b_y, m_y & m_own),)
        if p_grid_grad is None:
            for r in tl.static_range(REPEATS):
                tl.store(results[r][0], results[r][1].to(p_y.dtype.element_ty), results[r][2])

    if p_grid_grad is not None:
        for wanted in tl.static_range(RANK):
            b_grad = tl.zeros(totals[0].shape, tl.float32)
            for term in tl.static_range(TAPS**RANK if TAPS > 1 else 0):
                b_term = totals[term]
                for i in tl.static_range(RANK):
                    b_term *= along[i * TAPS + term // TAPS**i % TAPS][2 if i == wanted else 1]
                b_grad += b_term
            b_grad = tl.sum(b_grad, 0 if CHANNELS_INNER else 1, keep_dims=True)
            p_own = p_grid_grad + o_flat.to(tl.int64) * RANK + wanted
            tl.store(p_own, b_grad.to(p_grid_grad.dtype.element_ty), m_position)
