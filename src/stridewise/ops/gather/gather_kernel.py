"""result[position, carried] = sum over taps of weight * source[tap's position, carried].

A maximum may take the place of the sum. The backward pass is the same gather over the outputs that
read each input, so it needs no atomics, and adds in a fixed order in fp32.

Kinds are those of `problem.py`: 0 same, 1 window, 2 adaptive, 3 linear and 4 cubic.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import digits, divide, line, walk, within

if TYPE_CHECKING:
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.walks import Divisor, Walk
    from stridewise.ops.gather.launch import Axis


@triton.jit
def _far(b_distance: tl.tensor) -> tl.tensor:
    return ((-0.75 * b_distance + 3.75) * b_distance - 6) * b_distance + 3


@triton.jit
def cubic(b_distance: tl.tensor) -> tl.tensor:
    """Keys's cubic convolution kernel with a = -0.75, for distances from 0 to 2."""
    b_near = (1.25 * b_distance - 2.25) * b_distance * b_distance + 1
    return tl.where(b_distance <= 1, b_near, _far(b_distance))


@triton.jit
def _window(axis: "Axis", o_out: tl.tensor) -> "Tensors":
    """Where an output's window starts and ends, and what its sum is divided by."""
    if axis.KIND == 1:
        o_start = o_out * axis.stride.value - axis.padding
        o_end = o_start + axis.extent
        count = tl.minimum(o_end, axis.inputs.value + axis.counted_padding)
        count -= tl.maximum(o_start, -axis.counted_padding)
        o_end = tl.minimum(o_end, axis.inputs.value)
    else:
        o_start = divide(o_out * axis.inputs.value, axis.outputs)[0]
        o_end = divide((o_out + 1) * axis.inputs.value - 1, axis.outputs)[0] + 1
        count = o_end - o_start
    return o_start, o_end, tl.where(axis.divides != 0, count, 1).to(tl.float32)


@triton.jit
def _place(axis: "Axis", o_out: tl.tensor) -> tl.tensor:
    """Where an output lies among the inputs."""
    b_place = (o_out.to(tl.float32) + axis.centre) * axis.scale - axis.centre
    return tl.maximum(b_place, 0.0) if axis.KIND == 3 else b_place


@triton.jit
def _interpolated(axis: "Axis", o_out: tl.tensor, tap: tl.tensor) -> "Tensors":
    """The input that one tap of an output reads, and its weight."""
    b_place = _place(axis, o_out)
    b_floor = tl.floor(b_place)
    b_fraction, o_in = b_place - b_floor, b_floor.to(tl.int32) + tap
    if axis.KIND == 3:
        b_weight = tl.where(tap == 0, 1 - b_fraction, b_fraction)
    else:
        o_in, b_weight = tl.maximum(o_in - 1, 0), cubic(tl.abs(b_fraction - (tap - 1)))
    return tl.minimum(o_in, axis.inputs.value - 1), b_weight


@triton.jit
def _share(axis: "Axis", o_out: tl.tensor, o_in: tl.tensor) -> "Tensors":
    """Whether an output interpolates from an input, and with what weight. An input at a border
    also stands for those beyond it."""
    b_place, last = _place(axis, o_out), axis.inputs.value - 1
    if axis.KIND == 3:
        b_offset = tl.minimum(b_place, last.to(tl.float32)) - o_in.to(tl.float32)
        m_read, b_weight = (b_offset >= -1) & (b_offset < 1), 1 - tl.abs(b_offset)
    else:
        b_offset = b_place - o_in.to(tl.float32)
        m_read, b_inward = (
            (b_offset >= -2) & (b_offset < 2),
            tl.where(o_in > 0, -b_offset, b_offset),
        )
        # The weights add up to 1, and an output beyond the border reads just one other input.
        b_other = _far(1 + tl.abs(b_offset))
        b_weight = cubic(tl.abs(b_offset))
        b_border = tl.where(b_inward < 0, 1 - b_other, b_weight + b_other)
        b_weight = tl.where(((o_in == 0) | (o_in == last)) & (b_inward < 1), b_border, b_weight)
        b_weight = tl.where(last > 0, b_weight, 1.0)
    return m_read, b_weight


@triton.jit
def _forward_tap(axis: "Axis", o_out: tl.tensor, tap: tl.tensor) -> "Tensors":
    """The tap's position in the source, whether it is read, and its weight."""
    o_in, m_in, b_weight = o_out, tl.full((1, 1), 1, tl.int1), tl.full((1, 1), 1, tl.float32)
    if axis.KIND >= 3:
        o_in, b_weight = _interpolated(axis, o_out, tap)
    elif axis.KIND > 0:
        o_start, o_end, _ = _window(axis, o_out)
        o_in = o_start + tap * axis.step
        m_in = within(o_in, o_end)
    return o_in, m_in, b_weight


@triton.jit
def _backward_tap(axis: "Axis", o_in: tl.tensor, tap: tl.tensor) -> "Tensors":
    """As `_forward_tap`, over the outputs that read an input."""
    o_out, m_out, b_weight = o_in, tl.full((1, 1), 1, tl.int1), tl.full((1, 1), 1, tl.float32)
    if axis.KIND >= 3:
        b_first = tl.maximum(tl.ceil(o_in.to(tl.float32) * axis.inverse + axis.offset), 0.0)
        o_out = tl.minimum(b_first, axis.outputs.value.to(tl.float32)).to(tl.int32) + tap
        m_out, b_weight = _share(axis, o_out, o_in)
        m_out = m_out & (o_out < axis.outputs.value)
    elif axis.KIND > 0:
        if axis.KIND == 1:
            o_past = tl.maximum(o_in + axis.padding - axis.extent + axis.stride.value, 0)
            o_out = divide(o_past, axis.stride)[0] + tap
        else:
            o_out = divide(o_in * axis.outputs.value, axis.inputs)[0] + tap
        o_start, _, b_count = _window(axis, tl.minimum(o_out, axis.outputs.value - 1))
        m_out, b_weight = (o_out < axis.outputs.value) & (o_start <= o_in), 1 / b_count
    return o_out, m_out, b_weight


@triton.jit
def _first_index(axes: "tuple[Axis, ...]", at: "Tensors") -> tl.tensor:
    """The index of the window's first input, which wins if all are minus infinity."""
    o_index = tl.zeros((1, 1), tl.int32)
    for i in tl.static_range(len(axes)):
        if axes[i].KIND > 0:
            o_start, dilation = _window(axes[i], at[i])[0], axes[i].dilation
            skipped = divide(tl.maximum(-o_start, 0) + dilation.value - 1, dilation)[0]
            o_index = o_index + (o_start + skipped * dilation.value) * axes[i].pitch
    return o_index


@triton.jit
def _locate(
    axes: "tuple[Axis, ...]",
    at: "Tensors",
    trips: "Tensors",
    TERM: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> "Tensors":
    """A term's offsets in the source and the indices, its mask, weight and input's index."""
    o_source, o_indices = tl.zeros((1, 1), tl.int32), tl.zeros((1, 1), tl.int32)
    m_term, b_weight = tl.full((1, 1), 1, tl.int1), tl.full((1, 1), 1, tl.float32)
    o_index, i_rest = tl.zeros((1, 1), tl.int32), tl.full((), TERM, tl.int32)
    for i in tl.static_range(len(axes)):
        tap, i_rest = i_rest % axes[i].UNROLL, i_rest // axes[i].UNROLL
        if axes[i].LOOPED:
            tap += trips[i] * axes[i].UNROLL
        if BACKWARD:
            o_tap, m_tap, b_share = _backward_tap(axes[i], at[i], tap)
        else:
            o_tap, m_tap, b_share = _forward_tap(axes[i], at[i], tap)
        o_source = o_source + o_tap * axes[i].source_stride
        o_indices = o_indices + o_tap * axes[i].indices_stride
        o_index = o_index + (at[i] if BACKWARD else o_tap) * axes[i].pitch
        m_term, b_weight = m_term & m_tap, b_weight * b_share
    return o_source, o_indices, m_term, b_weight, o_index


@triton.jit
def _carried(
    path: "Walk", i_tile: tl.tensor, o_tile: tl.tensor, CARRIED_INNER: tl.constexpr
) -> tl.tensor:
    """Offsets along the carried dimension. Those past its end repeat the last, and need no mask."""
    if CARRIED_INNER:
        o_run = i_tile * (o_tile.numel // path.VEC) + o_tile // path.VEC
        o_at = tl.minimum(o_run, path.runs - 1) * path.VEC + o_tile % path.VEC
    else:
        o_at = tl.minimum(i_tile * o_tile.numel + o_tile, path.runs * path.VEC - 1)
    return o_at * path.strides[0]


@triton.jit
def stridewise_pool_or_interpolate(
    p_source,
    p_result,
    p_indices,  # in the forward pass they are laid out as the result
    inner_tiles: "Divisor",  # programs go first along whichever is the closer in memory
    axes: "tuple[Axis, ...]",  # innermost first
    sizes: "tuple[Divisor, ...]",  # of the result, along all axes but the last
    positions: "Walk",
    last_position: int,
    trip_counts: "tuple[Divisor, ...]",  # of the loop over taps, along each axis
    trips: int,
    source_carried: "Walk",
    indices_carried: "Walk",
    result_carried: "Walk",
    divisor: float,
    BLOCK_POSITIONS: tl.constexpr,
    BLOCK_CARRIED: tl.constexpr,
    REPEATS: tl.constexpr,  # tiles along the carried dimension, which share their index arithmetic
    CARRIED_INNER: tl.constexpr,  # in the source
    TERMS: tl.constexpr,  # in each trip
    MAXIMUM: tl.constexpr,
    AVERAGE: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    i_outer, i_inner = divide(tl.program_id(0), inner_tiles)
    i_positions, i_carried = (i_outer, i_inner) if CARRIED_INNER else (i_inner, i_outer)
    # Where Triton can prove no contiguity, neighbouring threads take neighbouring rows.
    o_positions = line(BLOCK_POSITIONS, CARRIED_INNER)
    o_carried = line(BLOCK_CARRIED, not CARRIED_INNER)
    at = digits(tl.minimum(i_positions * BLOCK_POSITIONS + o_positions, last_position), sizes)

    PICKS: tl.constexpr = MAXIMUM and not BACKWARD
    NEUTRAL: tl.constexpr = float("-inf") if PICKS else 0.0
    b_neutral = tl.full((o_positions + o_carried).shape, NEUTRAL, tl.float32)
    b_first = tl.zeros(b_neutral.shape, tl.int32)
    if PICKS and p_indices is not None:
        b_first += _first_index(axes, at)
    totals, winners = (), ()
    for _ in tl.static_range(REPEATS):
        totals, winners = totals + (b_neutral,), winners + (b_first,)
    for i_trip in range(trips):
        trip = digits(tl.cast(i_trip, tl.int32), trip_counts)
        for term in tl.static_range(TERMS):
            o_source, o_indices, m_term, b_weight, o_index = _locate(axes, at, trip, term, BACKWARD)
            earlier, earlier_winners, totals, winners = totals, winners, (), ()
            for r in tl.static_range(REPEATS):
                i_tile, b_acc, b_index = i_carried * REPEATS + r, earlier[r], earlier_winners[r]
                p_base = p_source + _carried(source_carried, i_tile, o_carried, CARRIED_INNER)
                b_term = tl.load(p_base + o_source, m_term, NEUTRAL).to(tl.float32)
                if not MAXIMUM:
                    b_acc += b_term * b_weight
                elif BACKWARD:
                    p_own = p_indices + _carried(indices_carried, i_tile, o_carried, CARRIED_INNER)
                    m_won = tl.load(p_own + o_indices, m_term, 0).to(tl.int32) == o_index
                    b_acc += tl.where(m_won, b_term, 0.0)
                elif p_indices is None:
                    b_acc = tl.maximum(b_acc, b_term, tl.PropagateNan.ALL)
                else:  # as in stock, the first of equal values wins, and the last NaN
                    m_won = (b_term > b_acc) | (b_term != b_term)
                    b_acc, b_index = (
                        tl.where(m_won, b_term, b_acc),
                        tl.where(m_won, o_index, b_index),
                    )
                totals, winners = totals + (b_acc,), winners + (b_index,)

    b_divisor = tl.full((1, 1), 1, tl.float32) * divisor
    for i in tl.static_range(len(axes)):
        if AVERAGE and axes[i].KIND > 0 and not BACKWARD:
            b_divisor = b_divisor * _window(axes[i], at[i])[2]
    o_position, m_position = walk(positions, i_positions, o_positions)
    for r in tl.static_range(REPEATS):
        b_total = totals[r]
        if AVERAGE and p_result.dtype.element_ty == tl.float32 and not BACKWARD:
            b_total = tl.div_rn(b_total, tl.broadcast_to(b_divisor, b_total.shape))  # ones give 1
        elif AVERAGE:
            b_total *= 1 / b_divisor
        o_own, m_own = walk(result_carried, i_carried * REPEATS + r, o_carried)
        m_result = m_position & m_own
        tl.store(p_result + o_own + o_position, b_total.to(p_result.dtype.element_ty), m_result)
        if PICKS and p_indices is not None:
            tl.store(p_indices + o_own + o_position, winners[r].to(tl.int64), m_result)
