"""Loads and stores the tiles of operands.

`coords` is (i_kept, i_reduced, o_kept, o_reduced): a tile's two indices, and the offsets within it
as a row and a column. Axis 0 is the one that is closer in memory, since Triton lays threads along
that axis when no vector tells it better.

An operand with ALIGN_DOWN has contiguous rows that start at unaligned addresses. Its tiles count
from the row's start rounded down to a vector, so that all but the row's ends move in whole vectors.
"""

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import Tensors, walk, within
from stridewise.ops.reduce.engine.arguments import Operand

Operands = tuple[Operand, ...]


@triton.jit
def _locate_unaligned(operand: "Operand", coords: "Tensors") -> "Tensors":
    """Returns the offsets and three masks: the row's elements, the vectors that overlap the row,
    and the vectors that lie wholly inside it."""
    i_kept, i_reduced, o_kept, o_reduced = coords
    o_row, m_row = walk(operand.kept, i_kept, o_kept)
    o_base = o_row // operand.ALIGN_DOWN * operand.ALIGN_DOWN
    o_start = (o_row - o_base).to(tl.int32)
    o_stop, o_at = o_start + operand.reduced.runs, i_reduced * o_reduced.numel + o_reduced
    o_vector = o_at // operand.ALIGN_DOWN * operand.ALIGN_DOWN
    m_elements = within(o_at - o_start, tl.where(m_row, operand.reduced.runs, 0))
    m_whole = m_row & (o_vector >= o_start) & (o_vector + operand.ALIGN_DOWN <= o_stop)
    return o_base + o_at, m_elements, m_row & (o_vector < o_stop), m_whole


@triton.jit
def locate(operand: "Operand", coords: "Tensors") -> "Tensors":
    """A tile's offsets and mask, with a side of 1 along which the operand does not vary."""
    i_kept, i_reduced, o_kept, o_reduced = coords
    if operand.ALIGN_DOWN > 0:
        o_tile, m_tile, _, _ = _locate_unaligned(operand, coords)
    elif not operand.KEPT:
        o_tile, m_tile = walk(operand.reduced, i_reduced, o_reduced)
    else:
        o_tile, m_tile = walk(operand.kept, i_kept, o_kept)
        if operand.REDUCED:
            o_other, m_other = walk(operand.reduced, i_reduced, o_reduced)
            o_tile, m_tile = o_tile + o_other, m_tile & m_other
    return o_tile, m_tile


@triton.jit
def load(operand: "Operand", coords: "Tensors", EVICTION: tl.constexpr) -> tl.tensor:
    if operand.ALIGN_DOWN > 0:
        o_tile, m_tile, m_touched, _ = _locate_unaligned(operand, coords)
        b_tile = tl.load(operand.pointer + o_tile, m_touched, eviction_policy=EVICTION)
        b_tile = tl.where(m_tile, b_tile.to(tl.float32), operand.FILL)
    else:
        o_tile, m_tile = locate(operand, coords)
        b_tile = tl.load(operand.pointer + o_tile, m_tile, operand.FILL, eviction_policy=EVICTION)
    if b_tile.dtype.is_floating():
        b_tile = b_tile.to(tl.float32)
    return b_tile


@triton.jit
def load_invariant(operands: "Operands", coords: "Tensors", KEPT: tl.constexpr) -> "Tensors":
    """Loads the loop-invariant operands: with KEPT, those that vary only along the kept axis, and
    otherwise those that vary only along the reduced axis. The others get their fill value."""
    tiles = ()  # type: Tensors
    for i in tl.static_range(len(operands)):
        if operands[i].KEPT == KEPT and operands[i].REDUCED != KEPT:
            tiles = tiles + (load(operands[i], coords, ""),)
        else:
            tiles = tiles + (tl.full((1, 1), operands[i].FILL, tl.float32),)
    return tiles


@triton.jit
def load_varying(
    operands: "Operands",
    coords: "Tensors",
    invariant: "Tensors",
    KEPT: tl.constexpr,
    EVICTION: tl.constexpr,
) -> "Tensors":
    """Loads the operands that `load_invariant` left out."""
    tiles = ()  # type: Tensors
    for i in tl.static_range(len(operands)):
        if operands[i].KEPT and operands[i].REDUCED:
            tiles = tiles + (load(operands[i], coords, EVICTION),)
        elif operands[i].REDUCED if KEPT else operands[i].KEPT:
            tiles = tiles + (load(operands[i], coords, ""),)
        else:
            tiles = tiles + (invariant[i],)
    return tiles


@triton.jit
def store(operands: "Operands", coords: "Tensors", tiles: "Tensors", o_split: tl.tensor) -> None:
    for i in tl.static_range(len(operands)):
        if operands[i].ALIGN_DOWN > 0:
            _store_unaligned(operands[i], coords, tiles[i])
        elif operands[i].KEPT or operands[i].REDUCED:
            o_tile, m_tile = locate(operands[i], coords)
            b_tile = tiles[i].to(operands[i].pointer.dtype.element_ty)
            tl.store(operands[i].pointer + o_split + o_tile, b_tile, m_tile)


@triton.jit
def _store_unaligned(operand: "Operand", coords: "Tensors", b_tile: tl.tensor) -> None:
    o_tile, m_elements, _, m_whole = _locate_unaligned(operand, coords)
    b_tile = b_tile.to(operand.pointer.dtype.element_ty)
    tl.store(operand.pointer + o_tile, b_tile, m_whole)
    i_reduced = coords[1]
    if (i_reduced == 0) | ((i_reduced + 1) * coords[3].numel > operand.reduced.runs):
        tl.store(operand.pointer + o_tile, b_tile, m_elements & ~m_whole)
