"""Loads and stores the tiles of operands.

A place is (i_kept, i_summed, o_kept, o_summed): a tile's numbers, and its positions as a row and a
column. Axis 0 is the one that is closer in memory, since Triton lays threads along that axis when
no vector tells it better.

A skewed operand has contiguous rows that start anywhere. Its tiles count from the start of the
aligned vector in which the row starts, so that all but the row's two ends move in whole vectors.
"""

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import Tensors, walk, within
from stridewise.ops.reduce.engine.arguments import Operand

Operands = tuple[Operand, ...]


@triton.jit
def _skewed(operand: "Operand", place: "Tensors") -> "Tensors":
    """The offsets; then the masks of the row's elements, of the vectors that hold any of them,
    and of those that hold nothing else."""
    i_kept, i_summed, o_kept, o_summed = place
    o_row, m_row = walk(operand.kept, i_kept, o_kept)
    o_base = o_row // operand.SKEW * operand.SKEW
    o_start = (o_row - o_base).to(tl.int32)
    o_stop, o_at = o_start + operand.summed.runs, i_summed * o_summed.numel + o_summed
    o_vector = o_at // operand.SKEW * operand.SKEW
    m_elements = within(o_at - o_start, tl.where(m_row, operand.summed.runs, 0))
    m_whole = m_row & (o_vector >= o_start) & (o_vector + operand.SKEW <= o_stop)
    return o_base + o_at, m_elements, m_row & (o_vector < o_stop), m_whole


@triton.jit
def locate(operand: "Operand", place: "Tensors") -> "Tensors":
    """A tile's offsets and mask, with a side of 1 along which the operand does not vary."""
    i_kept, i_summed, o_kept, o_summed = place
    if operand.SKEW > 0:
        o_tile, m_tile, _, _ = _skewed(operand, place)
    elif not operand.KEPT:
        o_tile, m_tile = walk(operand.summed, i_summed, o_summed)
    else:
        o_tile, m_tile = walk(operand.kept, i_kept, o_kept)
        if operand.SUMMED:
            o_other, m_other = walk(operand.summed, i_summed, o_summed)
            o_tile, m_tile = o_tile + o_other, m_tile & m_other
    return o_tile, m_tile


@triton.jit
def load(operand: "Operand", place: "Tensors", EVICTION: tl.constexpr) -> tl.tensor:
    if operand.SKEW > 0:
        o_tile, m_tile, m_touched, _ = _skewed(operand, place)
        b_tile = tl.load(operand.pointer + o_tile, m_touched, eviction_policy=EVICTION)
        b_tile = tl.where(m_tile, b_tile.to(tl.float32), operand.FILL)
    else:
        o_tile, m_tile = locate(operand, place)
        b_tile = tl.load(operand.pointer + o_tile, m_tile, operand.FILL, eviction_policy=EVICTION)
    if b_tile.dtype.is_floating():
        b_tile = b_tile.to(tl.float32)
    return b_tile


@triton.jit
def hold(operands: "Operands", place: "Tensors", KEPT: tl.constexpr) -> "Tensors":
    """Loads the operands that vary along the kept positions alone, or without KEPT along the
    summed ones alone. The others get their fill."""
    tiles = ()  # type: Tensors
    for i in tl.static_range(len(operands)):
        if operands[i].KEPT == KEPT and operands[i].SUMMED != KEPT:
            tiles = tiles + (load(operands[i], place, ""),)
        else:
            tiles = tiles + (tl.full((1, 1), operands[i].FILL, tl.float32),)
    return tiles


@triton.jit
def fetch(
    operands: "Operands",
    place: "Tensors",
    held: "Tensors",
    KEPT: tl.constexpr,
    EVICTION: tl.constexpr,
) -> "Tensors":
    """Loads what `hold` did not."""
    tiles = ()  # type: Tensors
    for i in tl.static_range(len(operands)):
        if operands[i].KEPT and operands[i].SUMMED:
            tiles = tiles + (load(operands[i], place, EVICTION),)
        elif operands[i].SUMMED if KEPT else operands[i].KEPT:
            tiles = tiles + (load(operands[i], place, ""),)
        else:
            tiles = tiles + (held[i],)
    return tiles


@triton.jit
def store(operands: "Operands", place: "Tensors", tiles: "Tensors", o_part: tl.tensor) -> None:
    for i in tl.static_range(len(operands)):
        if operands[i].SKEW > 0:
            _store_skewed(operands[i], place, tiles[i])
        elif operands[i].KEPT or operands[i].SUMMED:
            o_tile, m_tile = locate(operands[i], place)
            b_tile = tiles[i].to(operands[i].pointer.dtype.element_ty)
            tl.store(operands[i].pointer + o_part + o_tile, b_tile, m_tile)


@triton.jit
def _store_skewed(operand: "Operand", place: "Tensors", b_tile: tl.tensor) -> None:
    o_tile, m_elements, _, m_whole = _skewed(operand, place)
    b_tile = b_tile.to(operand.pointer.dtype.element_ty)
    tl.store(operand.pointer + o_tile, b_tile, m_whole)
    i_summed = place[1]
    if (i_summed == 0) | ((i_summed + 1) * place[3].numel > operand.summed.runs):
        tl.store(operand.pointer + o_tile, b_tile, m_elements & ~m_whole)
