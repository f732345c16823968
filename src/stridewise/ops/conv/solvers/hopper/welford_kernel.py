"""Welford statistics of the slices of a result tile, taken while the slices are stored.

A block accumulates them until it has no further tile of that sample and those channels.
"""

from typing import TYPE_CHECKING

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from stridewise.ops.common.indexing_kernel import divide
from stridewise.ops.conv.common.moments_kernel import merge, store_welford, sum_scale

if TYPE_CHECKING:
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.conv.common.geometry import Phasing
    from stridewise.ops.conv.common.moments import WelfordPartials
    from stridewise.ops.conv.solvers.hopper.arguments import Boxes, Schedule


@gluon.jit
def room_in_box(
    corner: "Tensors",
    sizes: "tuple[int, ...]",
    phasings: "tuple[Phasing, ...]",
    phases: "Tensors",
) -> "Tensors":
    """Along each axis, the positions from a box's corner to the end of the result."""
    room = ()
    for i in gl.static_range(3):
        size = sizes[i]
        if phasings is not None:
            size, _ = divide(size - phases[i] + phasings[i].phases.value - 1, phasings[i].phases)
        room = room + (size - corner[i],)
    return room + (sizes[3] - corner[3],)


@gluon.jit
def add_slice(
    welford: "Tensors",
    b_slice: gl.tensor,
    room: "Tensors",
    boxes: "Boxes",
    FIRST: gl.constexpr,  # the slice's first pixel, within the box
    AXIS: gl.constexpr,  # the slice's axis of pixels
) -> "Tensors":
    PIXELS: gl.constexpr = b_slice.shape[AXIS]
    whole = gl.to_tensor(True)
    for i in gl.static_range(4):
        whole &= room[i] >= 1 << boxes.shifts[i]
    if whole:
        b_mean = gl.sum(b_slice * (1 / PIXELS), AXIS)
        b_deviations = b_slice - gl.expand_dims(b_mean, AXIS)
        b_squares = gl.sum(b_deviations * b_deviations, AXIS)
        b_count = gl.zeros_like(b_mean) + PIXELS
    else:
        o_pixels = FIRST + gl.arange(0, PIXELS, gl.SliceLayout(1 - AXIS, b_slice.type.layout))
        m_pixels, shift = o_pixels >= 0, 0
        for i in gl.static_range(4):
            # `bits` depends on the tile on purpose. If it were loop-invariant, the compiler would
            # hoist `o_pixels & bits` out of the loop over tiles, and registers would spill.
            side = 1 << boxes.shifts[i]
            bits = gl.where(room[i] < side, side - 1, 0) << shift
            m_pixels &= (o_pixels & bits) < gl.minimum(room[i], side) << shift
            shift += boxes.shifts[i]
        m_slice, b_values = gl.broadcast(gl.expand_dims(m_pixels, 1 - AXIS), b_slice)
        b_count = gl.sum(m_slice.to(gl.float32), AXIS)
        scale = sum_scale(PIXELS)
        b_scaled = gl.where(m_slice, b_values, 0.0) * scale
        b_mean = gl.sum(b_scaled, AXIS) / (gl.maximum(b_count, 1.0) * scale)
        b_deviations = gl.where(m_slice, b_values - gl.expand_dims(b_mean, AXIS), 0.0)
        b_squares = gl.sum(b_deviations * b_deviations, AXIS)
    return merge(welford, (b_count, b_mean, b_squares))


@gluon.jit
def end_tile(
    welford: "Tensors",
    partials: "WelfordPartials",
    i_tile: gl.tensor,
    schedule: "Schedule",
    outs: gl.tensor,
) -> "Tensors":
    i_rest, i_outs = divide(i_tile, schedule.order[0])
    i_sample, i_own = divide(i_rest, partials.tiles)
    if i_own + partials.num_splits.value >= partials.tiles.value:
        BLOCK_N: gl.constexpr = welford[0].shape[0]
        o_outs = i_outs * BLOCK_N + gl.arange(0, BLOCK_N, welford[0].type.layout)
        store_welford(
            partials, welford, i_sample, divide(i_own, partials.num_splits)[1], o_outs, outs
        )
        b_zero = gl.zeros_like(welford[0])
        welford = (b_zero, b_zero, b_zero)
    return welford
