"""Gathers wgmma's left operand from a halo, once for each unrolled tap.

A warp's fragment is 16 rows by 32 bytes of K. Lane 4g + q holds word q of rows g and g + 8, and
then word q + 4 of the same rows.

In fprop and dgrad the rows are positions. From a 16-bit channels-first halo, rows g and g + 8 are
positions 2g and 2g + 1, so that one word of the halo serves both. In wgrad the rows are channels.
"""

from typing import TYPE_CHECKING

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from stridewise.ops.conv.solvers.halo.ptx_kernel import (
    join_halves,
    load_matrices,
    load_word,
    swizzled,
)

if TYPE_CHECKING:
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.conv.solvers.halo.arguments import Halo, Taps


@gluon.constexpr_function
def _words(offsets: tuple[int, ...], step: int) -> tuple[int, ...]:
    """The words of a 16-bit row that two neighbouring positions read."""
    return tuple(sorted({(offset + second) // 2 for offset in offsets for second in (0, step)}))


@gluon.constexpr_function
def _place(words: tuple[int, ...], element: int) -> int:
    return list(words).index(element // 2)


@gluon.jit
def _load_rows(places: "Tensors", WORDS: gl.constexpr) -> "tuple[Tensors, ...]":
    rows = ()
    for i in gl.static_range(len(places)):
        row = ()
        for j in gl.static_range(len(WORDS)):
            row = row + (load_word(places[i] + 4 * WORDS[j]),)
        rows = rows + (row,)
    return rows


@gluon.jit
def _pair(
    low: "Tensors", LOW: gl.constexpr, high: "Tensors", HIGH: gl.constexpr, WORDS: gl.constexpr
) -> gl.tensor:
    """A word of element LOW of one row, and element HIGH of another."""
    return join_halves(low[_place(WORDS, LOW)], LOW % 2, high[_place(WORDS, HIGH)], HIGH % 2)


@gluon.jit
def _whole_words(places: "Tensors", OFFSETS: gl.constexpr) -> "tuple[Tensors, ...]":
    rows, fragments = _load_rows(places, OFFSETS), ()
    for j in gl.static_range(len(OFFSETS)):
        fragments = fragments + ((rows[0][j], rows[1][j], rows[2][j], rows[3][j]),)
    return fragments


@gluon.jit
def by_positions(
    o_at: gl.tensor,
    halo: "Halo",
    taps: "Taps",
    K_STEP: gl.constexpr,
    SPAN: gl.constexpr,  # `halo.swizzle`
    ITEM: gl.constexpr,
    PIXELS_INNER: gl.constexpr,
) -> "tuple[Tensors, ...]":
    OFFSETS: gl.constexpr = taps.OFFSETS
    fragments, down = (), halo.channel_stride
    if not PIXELS_INNER:
        for j in gl.static_range(len(OFFSETS)):
            o_row = swizzled(o_at + OFFSETS[j] * SPAN, SPAN) ^ (32 * K_STEP)
            fragments = fragments + (load_matrices(o_row, False),)
    elif ITEM == 4:
        o_at += 8 * K_STEP * down
        ACROSS: gl.constexpr = 32 * taps.STEP
        o_next = o_at + 4 * down
        fragments = _whole_words((o_at, o_at + ACROSS, o_next, o_next + ACROSS), OFFSETS)
    else:
        o_at += 16 * K_STEP * down
        WORDS: gl.constexpr = _words(OFFSETS, taps.STEP)
        rows = _load_rows((o_at, o_at + down, o_at + 8 * down, o_at + 9 * down), WORDS)
        for j in gl.static_range(len(OFFSETS)):
            fragment = ()
            for i in gl.static_range(4):
                low, high = rows[i // 2 * 2], rows[i // 2 * 2 + 1]
                fragment = fragment + (
                    _pair(
                        low,
                        OFFSETS[j] + i % 2 * taps.STEP,
                        high,
                        OFFSETS[j] + i % 2 * taps.STEP,
                        WORDS,
                    ),
                )
            fragments = fragments + (fragment,)
    return fragments


@gluon.jit
def by_channels(
    o_at: gl.tensor,
    halo: "Halo",
    taps: "Taps",
    ITEM: gl.constexpr,
    PIXELS_INNER: gl.constexpr,
    SWIZZLED: gl.constexpr,
) -> "tuple[Tensors, ...]":
    OFFSETS: gl.constexpr = taps.OFFSETS
    ACROSS: gl.constexpr = 16 * taps.STEP
    o_next = o_at + 8 * halo.channel_stride
    places = (o_at, o_next, o_at + ACROSS, o_next + ACROSS)
    if SWIZZLED:
        fragments = (load_matrices(swizzled(o_at, halo.swizzle), not PIXELS_INNER),)
    elif ITEM == 4:
        fragments = _whole_words(places, OFFSETS)
    else:
        WORDS: gl.constexpr = _words(OFFSETS, taps.STEP)
        rows, fragments = _load_rows(places, WORDS), ()
        for j in gl.static_range(len(OFFSETS)):
            fragment = ()
            for i in gl.static_range(4):
                fragment = fragment + (
                    _pair(rows[i], OFFSETS[j], rows[i], OFFSETS[j] + taps.STEP, WORDS),
                )
            fragments = fragments + (fragment,)
    return fragments
