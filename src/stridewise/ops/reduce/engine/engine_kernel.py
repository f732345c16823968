"""Reduces along the summed positions, and may then rewrite them.

    state[kept]          = reduction of KIND, over summed, of TERMS(inputs[kept, summed])
    stats[kept]          = FINISH(state[kept], inputs[kept])
    outputs[kept, summed] = EMIT(inputs[kept, summed], stats[kept])

The three functions also get the formula's own `numbers`. A tile is [BR, BK] if INNER, which says
that the summed positions are the closer ones in memory, and [BK, BR] otherwise.
"""

from typing import Any

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import Tensors, divide, line
from stridewise.ops.reduce.engine.access_kernel import Operands, fetch, hold, load, locate, store
from stridewise.ops.reduce.engine.arguments import Steps
from stridewise.ops.reduce.engine.states_kernel import (
    begin,
    close_step,
    fold,
    fold_terms,
    join,
    lift,
    open_step,
)


@triton.jit
def stridewise_reduce_persistent(
    inputs: "Operands",
    stats: "Operands",
    outputs: "Operands",
    crossed: "Operands",  # [block, summed]: sums over kept of what EMIT gives after the outputs
    numbers: "Any",
    count: float,
    kept_tiles: int,
    split_stride: int,
    BK: tl.constexpr,
    BR: tl.constexpr,
    STAGES: tl.constexpr,
    INNER: tl.constexpr,
    KIND: tl.constexpr,
    TERMS: tl.constexpr,
    FINISH: tl.constexpr,
    EMIT: tl.constexpr,
) -> None:
    """A tile holds every summed position, so each is read once."""
    i_block, i_zero = tl.program_id(0), tl.zeros((), tl.int32)
    o_kept, o_summed = line(BK, INNER), line(BR, not INNER)
    place = (i_block, i_zero, o_kept, o_summed)
    held = hold(inputs, place, False)
    if len(crossed) == 0:
        _whole_tile(
            inputs, stats, outputs, numbers, count, place, held, INNER, KIND, TERMS, FINISH, EMIT
        )
    else:
        sums = ()  # type: Tensors
        for _ in tl.static_range(len(crossed)):
            sums = sums + (tl.zeros((o_kept + o_summed).shape, tl.float32),)
        for i_kept in tl.range(i_block, kept_tiles, tl.num_programs(0), num_stages=STAGES):
            rows = (tl.cast(i_kept, tl.int32), i_zero, o_kept, o_summed)
            emitted = _whole_tile(
                inputs, stats, outputs, numbers, count, rows, held, INNER, KIND, TERMS, FINISH, EMIT
            )
            sums = join(sums, _last(emitted, len(crossed)), "sum", False)
        store(crossed, place, fold(sums, "sum", 1 if INNER else 0), i_block * split_stride)


@triton.jit
def _whole_tile(
    inputs: "Operands",
    stats: "Operands",
    outputs: "Operands",
    numbers: "Any",
    count: tl.tensor,
    place: "Tensors",
    held: "Tensors",
    INNER: tl.constexpr,
    KIND: tl.constexpr,
    TERMS: tl.constexpr,
    FINISH: tl.constexpr,
    EMIT: tl.constexpr,
) -> "Tensors":
    tiles, m_tile = fetch(inputs, place, held, False, ""), locate(inputs[0], place)[1]
    terms = TERMS(tiles, m_tile, numbers)
    b_any = load(inputs[0], (place[0], place[1], place[2], tl.zeros((1, 1), tl.int32)), "")
    found = fold_terms(terms, m_tile, place[3], count, b_any, KIND, 0 if INNER else 1)
    if FINISH is not None:
        found = FINISH(found, tiles, numbers)
    store(stats, place, found, 0)
    if EMIT is not None:
        found = EMIT(tiles, found, numbers)
        store(outputs, place, found, 0)
    return found


@triton.jit
def stridewise_reduce_looped(
    inputs: "Operands",
    stats: "Operands",
    outputs: "Operands",
    numbers: "Any",
    steps: "Steps",
    BK: tl.constexpr,
    BR: tl.constexpr,
    UNROLL: tl.constexpr,  # tiles in a step, all loaded before any is used
    STAGES: tl.constexpr,
    INNER: tl.constexpr,
    GIVEN: tl.constexpr,  # the last so many inputs stand in for lifted terms, or else for stats
    KIND: tl.constexpr,  # None reduces nothing
    TERMS: tl.constexpr,
    FINISH: tl.constexpr,  # None leaves the state as it is
    EMIT: tl.constexpr,
) -> None:
    """A block takes one part of the steps along the summed positions.

    Rewriting goes backwards, so that it starts on what the reduction has left in the cache. With
    no EMIT, any outputs are the last terms themselves.
    """
    i_block = tl.program_id(0)
    if KIND is None:
        i_block = tl.num_programs(0) - 1 - i_block
    i_split, i_kept = divide(i_block, steps.kept_tiles)
    i_first = i_split * steps.splits_apart
    count = tl.minimum(steps.most, tl.cdiv(steps.total - i_first, steps.steps_apart))
    o_kept, o_summed = line(BK, INNER), line(BR, not INNER)
    place = (i_kept, i_first * UNROLL, o_kept, o_summed)
    held = hold(inputs, place, True)

    if KIND is None:
        state = _last(held, GIVEN)
    else:
        first = fetch(inputs, place, held, True, "")
        # Moments read the mask, so they take a step that overhangs apart, tile by tile.
        PEELED: tl.constexpr = KIND == "moments" and GIVEN == 0
        state = begin(_lifted(inputs, first, place, numbers, PEELED, GIVEN, KIND, TERMS), KIND)
        inside = count
        if PEELED:
            inside = tl.cdiv(tl.maximum(steps.whole - i_first, 0), steps.steps_apart)
        for i_step in tl.range(inside, num_stages=STAGES):
            places = _places(place, i_first + i_step * steps.steps_apart, UNROLL)
            state = _step(
                state, inputs, outputs, places, held, numbers, PEELED, GIVEN, KIND, TERMS, EMIT
            )
        if PEELED:
            state = (tl.broadcast_to(state[0], state[1].shape), state[1], state[2], state[3])
            for i_tile in range((i_first + inside * steps.steps_apart) * UNROLL, steps.tiles):
                last = _places(place, tl.cast(i_tile, tl.int32), 1)
                state = _step(
                    state, inputs, outputs, last, held, numbers, False, GIVEN, KIND, TERMS, EMIT
                )
        state = fold(state, KIND, 0 if INNER else 1)
    if FINISH is not None:
        state = FINISH(state, held, numbers)
    if KIND is not None:
        store(stats, place, state, i_split * steps.split_stride)
    elif i_split == 0:
        store(stats, place, state, 0)

    if EMIT is not None:
        for i_back in tl.range(count, num_stages=STAGES):
            targets = _places(place, i_first + (count - 1 - i_back) * steps.steps_apart, UNROLL)
            again = _fetch_all(inputs, targets, held, "evict_first")
            for i in tl.static_range(UNROLL):
                store(outputs, targets[i], EMIT(again[i], state, numbers), 0)


@triton.jit
def _places(place: "Tensors", i_step: tl.tensor, UNROLL: tl.constexpr) -> "tuple[Tensors, ...]":
    places = ()  # type: tuple[Tensors, ...]
    for i in tl.static_range(UNROLL):
        places = places + ((place[0], i_step * UNROLL + i, place[2], place[3]),)
    return places


@triton.jit
def _fetch_all(
    inputs: "Operands", places: "tuple[Tensors, ...]", held: "Tensors", EVICTION: tl.constexpr
) -> "tuple[Tensors, ...]":
    tiles = ()  # type: tuple[Tensors, ...]
    for i in tl.static_range(len(places)):
        tiles = tiles + (fetch(inputs, places[i], held, True, EVICTION),)
    return tiles


@triton.jit
def _step(
    state: "Tensors",
    inputs: "Operands",
    outputs: "Operands",
    places: "tuple[Tensors, ...]",
    held: "Tensors",
    numbers: "Any",
    INSIDE: tl.constexpr,
    GIVEN: tl.constexpr,
    KIND: tl.constexpr,
    TERMS: tl.constexpr,
    EMIT: tl.constexpr,
) -> "Tensors":
    tiles, step = _fetch_all(inputs, places, held, ""), open_step(state, KIND)
    for i in tl.static_range(len(places)):
        lifted = _lifted(inputs, tiles[i], places[i], numbers, INSIDE, GIVEN, KIND, TERMS)
        if EMIT is None:
            store(outputs, places[i], _last(lifted, len(outputs)), 0)
        step = join(step, lifted, KIND, GIVEN == 0)
    return close_step(state, step, KIND)


@triton.jit
def _lifted(
    inputs: "Operands",
    tiles: "Tensors",
    place: "Tensors",
    numbers: "Any",
    INSIDE: tl.constexpr,  # no summed position is outside the tensor
    GIVEN: tl.constexpr,
    KIND: tl.constexpr,
    TERMS: tl.constexpr,
) -> "Tensors":
    if GIVEN > 0:
        state = _last(tiles, GIVEN)
    else:
        m_tile, o_index = locate(inputs[0], place)[1], place[1] * place[3].numel + place[3]
        if INSIDE:
            m_tile = tl.full((1, 1), 1, tl.int1)  # so one count serves the whole tile
        state = lift(TERMS(tiles, m_tile, numbers), m_tile, o_index, KIND)
    return state


@triton.jit
def _last(tiles: "Tensors", COUNT: tl.constexpr) -> "Tensors":
    found = ()  # type: Tensors
    for i in tl.static_range(COUNT):
        found = found + (tiles[len(tiles) - COUNT + i],)
    return found
