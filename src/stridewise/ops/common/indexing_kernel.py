"""Flat indices to coordinates and offsets. `walks.py` describes the arguments."""

import triton
import triton.language as tl

from stridewise.ops.common.walks import Divisor, Walk

Tensors = tuple[tl.tensor, ...]


@triton.jit
def divide(i: tl.tensor, by: "Divisor") -> "tuple[tl.tensor, tl.tensor]":
    if by.value.dtype == tl.int64:
        quotient = i // by.value
    else:
        product = i.to(tl.uint32).to(tl.uint64) * by.magic.to(tl.uint64)
        quotient = (product >> by.shift.to(tl.uint64)).to(tl.int32)
    return quotient, i - quotient * by.value


@triton.jit
def digits(i: tl.tensor, sizes: "tuple[Divisor, ...]") -> "Tensors":
    """The digits of `i` in the mixed radix `sizes`, lowest first, and then the quotient."""
    lower = ()  # type: Tensors
    for place in tl.static_range(len(sizes)):
        i, digit = divide(i, sizes[place])
        lower = lower + (digit,)
    return lower + (i,)


@triton.jit
def block_index(NUM_XCDS: tl.constexpr) -> tl.tensor:
    """The program id, remapped for XCDs. The card assigns blocks to XCDs round-robin. This gives
    each XCD consecutive indices, so that blocks which share operands share an L2 cache."""
    i_block = tl.program_id(0)
    if NUM_XCDS > 1:
        i_xcd, blocks = i_block % NUM_XCDS, tl.num_programs(0)
        i_first = i_xcd * (blocks // NUM_XCDS) + tl.minimum(i_xcd, blocks % NUM_XCDS)
        i_block = i_first + i_block // NUM_XCDS
    return i_block


@triton.jit
def walk(path: "Walk", i_block: tl.tensor, o_block: tl.tensor) -> "tuple[tl.tensor, tl.tensor]":
    """The offsets and mask of one block of a walk. `o_block` is an arange, as a row or column."""
    o_run = i_block.to(path.runs.dtype) * (o_block.numel // path.VEC) + o_block // path.VEC
    o_at = digits(o_run, path.sizes)
    offsets = (o_at[0] * path.VEC + o_block % path.VEC) * path.strides[0]
    for place in tl.static_range(1, len(path.strides)):
        offsets = offsets + o_at[place] * path.strides[place]
    return offsets, o_run < path.runs


@triton.jit
def within(o_at: tl.tensor, size: tl.tensor) -> tl.tensor:
    """0 <= o_at < size, in 32 bits: as unsigned, one comparison checks both ends."""
    return o_at.to(tl.uint32) < tl.cast(size, tl.uint32)


@triton.jit
def line(SIZE: tl.constexpr, AS_ROW: tl.constexpr) -> tl.tensor:
    """0 to SIZE - 1, shaped [1, SIZE] or [SIZE, 1]."""
    return tl.expand_dims(tl.arange(0, SIZE), 0 if AS_ROW else 1)


@triton.jit
def along_rows(tile: tl.tensor, SCALAR: tl.constexpr) -> tl.tensor:
    """Flattens a tile of scalar accesses, so that neighbouring threads take neighbouring columns
    and coalesce. Triton would spread them over the rows, which is ten times slower for a store."""
    return tl.reshape(tile, (tile.numel,)) if SCALAR else tile
