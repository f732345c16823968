"""result[position, carried] = source[map(position), carried], or its transpose, which is a sum.

Kinds are those of `problem.py`: 0 same, 1 constant, 2 reflect, 3 replicate and 4 nearest.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import divide, line, walk, within

if TYPE_CHECKING:
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.walks import Divisor, Walk
    from stridewise.ops.layout.remap import Axis


@triton.jit
def _nearest(axis: "Axis", o_out: tl.tensor) -> tl.tensor:
    return ((o_out.to(tl.float32) + axis.centre) * axis.scale).to(tl.int32)


@triton.jit
def _copied(axis: "Axis", o_out: tl.tensor) -> tl.tensor:
    """The input position that an output copies. Only constant padding can put it out of bounds."""
    last = axis.source_size - 1
    if axis.KIND == 0:
        o_in = o_out
    elif axis.KIND == 1:
        o_in = o_out - axis.before
    elif axis.KIND == 2:
        o_in = last - tl.abs(last - tl.abs(o_out - axis.before))
    elif axis.KIND == 3:
        o_in = tl.minimum(tl.maximum(o_out - axis.before, 0), last)
    else:
        o_in = tl.minimum(_nearest(axis, o_out), last)
    return o_in


@triton.jit
def _first_nearest(axis: "Axis", o_in: tl.tensor) -> tl.tensor:
    """The first output that copies this input or a later one, just as `_nearest` rounds."""
    o_out = tl.ceil(o_in.to(tl.float32) * axis.inverse - axis.centre).to(tl.int32)
    o_out -= ((o_out > 0) & (_nearest(axis, o_out - 1) >= o_in)).to(tl.int32)
    o_out += (_nearest(axis, o_out) < o_in).to(tl.int32)
    return tl.where(o_in < axis.size.value, tl.minimum(o_out, axis.source_size), axis.source_size)


@triton.jit
def _copies(axis: "Axis", o_in: tl.tensor) -> "Tensors":
    """The outputs that copy an input: the first, their count, and for a reflection the others."""
    last = axis.size.value - 1
    o_first, o_count, o_second, o_third = o_in, tl.full((1, 1), 1, tl.int32), o_in, o_in
    if axis.KIND == 2:
        o_first, o_third = o_in + axis.before, 2 * last - o_in + axis.before
        m_before = (o_in > 0) & (o_in <= axis.before)
        m_after = (o_in < last) & (o_third < axis.source_size)
        o_count = 1 + m_before.to(tl.int32) + m_after.to(tl.int32)
        o_second = tl.where(m_before, axis.before - o_in, o_third)
    elif axis.KIND == 3:
        o_first = tl.where(o_in > 0, o_in + axis.before, 0)
        o_count = tl.where(o_in < last, o_in + axis.before + 1, axis.source_size) - o_first
    elif axis.KIND == 4:
        o_first = _first_nearest(axis, o_in)
        o_count = _first_nearest(axis, o_in + 1) - o_first
    return o_first, o_count, o_second, o_third


@triton.jit
def _term(
    p_carried,
    mask: tl.tensor,
    axes: "tuple[Axis, ...]",
    copies: "tuple[Tensors, ...]",
    copy_counts: "Tensors",
    i_term: tl.tensor,
) -> tl.tensor:
    o_source, m_source = tl.zeros((1, 1), tl.int32), tl.full((1, 1), 1, tl.int1)
    for i in tl.static_range(len(axes)):
        o_out = copies[i][0]
        if axes[i].KIND > 0:
            j = i_term % copy_counts[i]
            i_term = i_term // copy_counts[i]
            m_source = m_source & (copies[i][1] > j)
            if axes[i].KIND == 2:
                o_out = tl.where(j == 0, o_out, tl.where(j == 1, copies[i][2], copies[i][3]))
            else:
                o_out = o_out + j
        o_source = o_source + o_out * axes[i].stride
    return tl.load(p_carried + o_source, mask & m_source, 0.0).to(tl.float32)


@triton.jit
def stridewise_pad_or_upsample(
    p_source,
    p_result,
    inner_tiles: "Divisor",  # programs go first along whichever is the closer in memory
    axes: "tuple[Axis, ...]",  # innermost first
    positions: "Walk",
    source_stride: int,  # of the carried dimension
    carried: int,
    result_carried: "Walk",
    fill: float,
    BLOCK_POSITIONS: tl.constexpr,
    BLOCK_CARRIED: tl.constexpr,
    CARRIED_INNER: tl.constexpr,
    BACKWARD: tl.constexpr,
    TERMS: tl.constexpr,  # in each gradient's sum; 0 if that is found at run time
) -> None:
    i_outer, i_inner = divide(tl.program_id(0), inner_tiles)
    i_positions, i_carried = (i_outer, i_inner) if CARRIED_INNER else (i_inner, i_outer)
    o_positions, o_carried = (
        line(BLOCK_POSITIONS, CARRIED_INNER),
        line(BLOCK_CARRIED, not CARRIED_INNER),
    )
    o_result, m_position = walk(positions, i_positions, o_positions)
    o_own, m_own = walk(result_carried, i_carried, o_carried)
    o_carry, m_carry = i_carried * BLOCK_CARRIED + o_carried, m_own
    if not CARRIED_INNER:  # planes past the end repeat the last, so that all share one mask
        o_carry, m_carry = tl.minimum(o_carry, carried - 1), tl.full((1, 1), 1, tl.int1)
    o_carry = o_carry * source_stride
    o_rest, at = i_positions * BLOCK_POSITIONS + o_positions, ()
    for i in tl.static_range(len(axes) - 1):
        o_rest, o_at = divide(o_rest, axes[i].size)
        at = at + (o_at,)
    at = at + (o_rest,)
    m_source = o_rest < axes[len(axes) - 1].size.value

    if BACKWARD:
        copies, o_first = (), tl.zeros((1, 1), tl.int32)
        for i in tl.static_range(len(axes)):
            copies = copies + (_copies(axes[i], at[i]),)
            o_first = o_first + copies[i][0] * axes[i].stride
            m_source = m_source & (copies[i][1] > 0)
        p_carried, m_tile = p_source + o_carry, m_source & m_carry
        b_tile = tl.load(p_carried + o_first, m_tile, 0.0).to(tl.float32)
        copy_counts, terms = (), 1
        for i in tl.static_range(len(axes)):
            if axes[i].KIND == 2 or axes[i].KIND == 3:
                copy_counts = copy_counts + (
                    tl.max(tl.max(tl.where(m_source, copies[i][1], 1), 0), 0),
                )
            else:
                copy_counts = copy_counts + (axes[i].max_copies,)
            terms = terms * copy_counts[i]
        if TERMS > 0:
            for k in tl.static_range(1, TERMS):
                b_tile += _term(
                    p_carried, m_tile, axes, copies, copy_counts, tl.full((), k, tl.int32)
                )
        else:
            for i_term in range(1, terms):
                b_tile += _term(
                    p_carried, m_tile, axes, copies, copy_counts, tl.cast(i_term, tl.int32)
                )
    else:
        o_source = tl.zeros((1, 1), tl.int32)
        for i in tl.static_range(len(axes)):
            o_in = _copied(axes[i], at[i])
            o_source = o_source + o_in * axes[i].stride
            if axes[i].KIND == 1:
                m_source = m_source & within(o_in, axes[i].source_size)
        b_fill = fill.to(p_source.dtype.element_ty)
        b_tile = tl.load(p_source + (o_source + o_carry), m_source & m_carry, b_fill)

    tl.store(
        p_result + (o_result + o_own), b_tile.to(p_result.dtype.element_ty), m_position & m_own
    )
