"""Reduces along one axis, and may then make an elementwise output from the result.

    state[kept]            = reduction of KIND, over reduced, of TERMS(inputs[kept, reduced])
    stats[kept]            = FINISH(state[kept], inputs[kept])
    outputs[kept, reduced] = OUTPUT(inputs[kept, reduced], stats[kept])

The three functions also get the formula's `scalars`. INNER says that the reduced axis is the closer
one in memory. A tile is then [BLOCK_REDUCED, BLOCK_KEPT], and otherwise the transpose.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import Tensors, divide, line
from stridewise.ops.reduce.engine.access_kernel import (
    Operands,
    load,
    load_invariant,
    load_varying,
    locate,
    store,
)
from stridewise.ops.reduce.engine.arguments import Schedule
from stridewise.ops.reduce.engine.states_kernel import (
    close_step,
    combine,
    init_state,
    open_step,
    reduce_axis,
    reduce_terms,
    to_state,
)


@triton.jit
def stridewise_reduce_persistent(
    inputs: "Operands",
    stats: "Operands",
    outputs: "Operands",
    column_sums: "Operands",  # [block, reduced]: OUTPUT's last results, summed over the kept axis
    scalars: "NamedTuple",
    count: float,
    kept_tiles: int,
    split_stride: int,
    BLOCK_KEPT: tl.constexpr,
    BLOCK_REDUCED: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    INNER: tl.constexpr,
    KIND: tl.constexpr,
    TERMS: tl.constexpr,
    FINISH: tl.constexpr,
    OUTPUT: tl.constexpr,
) -> None:
    """One tile spans the whole reduced axis, so each element is read once."""
    i_block, i_zero = tl.program_id(0), tl.zeros((), tl.int32)
    o_kept, o_reduced = line(BLOCK_KEPT, INNER), line(BLOCK_REDUCED, not INNER)
    coords = (i_block, i_zero, o_kept, o_reduced)
    invariant = load_invariant(inputs, coords, False)
    if len(column_sums) == 0:
        _whole_tile(
            inputs, stats, outputs, scalars, count, coords, invariant,
            INNER, KIND, TERMS, FINISH, OUTPUT,
        )  # fmt: skip
    else:
        sums = ()  # type: Tensors
        for _ in tl.static_range(len(column_sums)):
            sums = sums + (tl.zeros((o_kept + o_reduced).shape, tl.float32),)
        for i_kept in tl.range(i_block, kept_tiles, tl.num_programs(0), num_stages=NUM_STAGES):
            rows = (tl.cast(i_kept, tl.int32), i_zero, o_kept, o_reduced)
            results = _whole_tile(
                inputs, stats, outputs, scalars, count, rows, invariant,
                INNER, KIND, TERMS, FINISH, OUTPUT,
            )  # fmt: skip
            sums = combine(sums, _last(results, len(column_sums)), "sum", False)
        store(
            column_sums, coords, reduce_axis(sums, "sum", 1 if INNER else 0), i_block * split_stride
        )


@triton.jit
def _whole_tile(
    inputs: "Operands",
    stats: "Operands",
    outputs: "Operands",
    scalars: "NamedTuple",
    count: tl.tensor,
    coords: "Tensors",
    invariant: "Tensors",
    INNER: tl.constexpr,
    KIND: tl.constexpr,
    TERMS: tl.constexpr,
    FINISH: tl.constexpr,
    OUTPUT: tl.constexpr,
) -> "Tensors":
    tiles, m_tile = load_varying(inputs, coords, invariant, False, ""), locate(inputs[0], coords)[1]
    terms = TERMS(tiles, m_tile, scalars)
    b_any = load(inputs[0], (coords[0], coords[1], coords[2], tl.zeros((1, 1), tl.int32)), "")
    results = reduce_terms(terms, m_tile, coords[3], count, b_any, KIND, 0 if INNER else 1)
    if FINISH is not None:
        results = FINISH(results, tiles, scalars)
    store(stats, coords, results, 0)
    if OUTPUT is not None:
        results = OUTPUT(tiles, results, scalars)
        store(outputs, coords, results, 0)
    return results


@triton.jit
def stridewise_reduce_looped(
    inputs: "Operands",
    stats: "Operands",
    outputs: "Operands",
    scalars: "NamedTuple",
    steps: "Schedule",
    BLOCK_KEPT: tl.constexpr,
    BLOCK_REDUCED: tl.constexpr,
    UNROLL: tl.constexpr,  # tiles in a step, all loaded before any is used
    NUM_STAGES: tl.constexpr,
    INNER: tl.constexpr,
    STATE_INPUTS: tl.constexpr,  # trailing inputs with partial states; with no KIND, with stats
    KIND: tl.constexpr,  # None runs only the output pass
    TERMS: tl.constexpr,
    FINISH: tl.constexpr,  # None leaves the state as it is
    OUTPUT: tl.constexpr,
) -> None:
    """Each block loops over one split of the reduced axis.

    The output pass goes backwards, so that it starts on what the reduction has left in the cache.
    With no OUTPUT, any `outputs` receive the last results of TERMS.
    """
    i_block = tl.program_id(0)
    if KIND is None:
        i_block = tl.num_programs(0) - 1 - i_block
    i_split, i_kept = divide(i_block, steps.kept_tiles)
    i_first = i_split * steps.splits_apart
    count = tl.minimum(steps.max_steps, tl.cdiv(steps.total - i_first, steps.steps_apart))
    o_kept, o_reduced = line(BLOCK_KEPT, INNER), line(BLOCK_REDUCED, not INNER)
    coords = (i_kept, i_first * UNROLL, o_kept, o_reduced)
    invariant = load_invariant(inputs, coords, True)

    if KIND is None:
        state = _last(invariant, STATE_INPUTS)
    else:
        first = load_varying(inputs, coords, invariant, True, "")
        # Welford statistics count by the mask, so the last, partial step is peeled off the loop.
        PEELED: tl.constexpr = KIND == "moments" and STATE_INPUTS == 0
        state = init_state(
            _tile_state(inputs, first, coords, scalars, PEELED, STATE_INPUTS, KIND, TERMS), KIND
        )
        inside = count
        if PEELED:
            inside = tl.cdiv(tl.maximum(steps.whole - i_first, 0), steps.steps_apart)
        for i_step in tl.range(inside, num_stages=NUM_STAGES):
            step_coords = _step_coords(coords, i_first + i_step * steps.steps_apart, UNROLL)
            state = _step(
                state, inputs, outputs, step_coords, invariant, scalars,
                PEELED, STATE_INPUTS, KIND, TERMS, OUTPUT,
            )  # fmt: skip
        if PEELED:
            state = (tl.broadcast_to(state[0], state[1].shape), state[1], state[2], state[3])
            for i_tile in range((i_first + inside * steps.steps_apart) * UNROLL, steps.tiles):
                last = _step_coords(coords, tl.cast(i_tile, tl.int32), 1)
                state = _step(
                    state, inputs, outputs, last, invariant, scalars,
                    False, STATE_INPUTS, KIND, TERMS, OUTPUT,
                )  # fmt: skip
        state = reduce_axis(state, KIND, 0 if INNER else 1)
    if FINISH is not None:
        state = FINISH(state, invariant, scalars)
    if KIND is not None:
        store(stats, coords, state, i_split * steps.split_stride)
    elif i_split == 0:
        store(stats, coords, state, 0)

    if OUTPUT is not None:
        for i_back in tl.range(count, num_stages=NUM_STAGES):
            targets = _step_coords(
                coords, i_first + (count - 1 - i_back) * steps.steps_apart, UNROLL
            )
            again = _load_step(inputs, targets, invariant, "evict_first")
            for i in tl.static_range(UNROLL):
                store(outputs, targets[i], OUTPUT(again[i], state, scalars), 0)


@triton.jit
def _step_coords(
    coords: "Tensors", i_step: tl.tensor, UNROLL: tl.constexpr
) -> "tuple[Tensors, ...]":
    step_coords = ()  # type: tuple[Tensors, ...]
    for i in tl.static_range(UNROLL):
        step_coords = step_coords + ((coords[0], i_step * UNROLL + i, coords[2], coords[3]),)
    return step_coords


@triton.jit
def _load_step(
    inputs: "Operands",
    step_coords: "tuple[Tensors, ...]",
    invariant: "Tensors",
    EVICTION: tl.constexpr,
) -> "tuple[Tensors, ...]":
    tiles = ()  # type: tuple[Tensors, ...]
    for i in tl.static_range(len(step_coords)):
        tiles = tiles + (load_varying(inputs, step_coords[i], invariant, True, EVICTION),)
    return tiles


@triton.jit
def _step(
    state: "Tensors",
    inputs: "Operands",
    outputs: "Operands",
    step_coords: "tuple[Tensors, ...]",
    invariant: "Tensors",
    scalars: "NamedTuple",
    INSIDE: tl.constexpr,
    STATE_INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    TERMS: tl.constexpr,
    OUTPUT: tl.constexpr,
) -> "Tensors":
    tiles, step = _load_step(inputs, step_coords, invariant, ""), open_step(state, KIND)
    for i in tl.static_range(len(step_coords)):
        tile_state = _tile_state(
            inputs, tiles[i], step_coords[i], scalars, INSIDE, STATE_INPUTS, KIND, TERMS
        )
        if OUTPUT is None:
            store(outputs, step_coords[i], _last(tile_state, len(outputs)), 0)
        step = combine(step, tile_state, KIND, STATE_INPUTS == 0)
    return close_step(state, step, KIND)


@triton.jit
def _tile_state(
    inputs: "Operands",
    tiles: "Tensors",
    coords: "Tensors",
    scalars: "NamedTuple",
    INSIDE: tl.constexpr,  # the tile is in bounds along the reduced axis
    STATE_INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    TERMS: tl.constexpr,
) -> "Tensors":
    if STATE_INPUTS > 0:
        state = _last(tiles, STATE_INPUTS)
    else:
        m_tile, o_index = locate(inputs[0], coords)[1], coords[1] * coords[3].numel + coords[3]
        if INSIDE:
            # With a scalar mask, one Welford count serves the whole tile.
            m_tile = tl.full((1, 1), 1, tl.int1)
        state = to_state(TERMS(tiles, m_tile, scalars), m_tile, o_index, KIND)
    return state


@triton.jit
def _last(tiles: "Tensors", COUNT: tl.constexpr) -> "Tensors":
    results = ()  # type: Tensors
    for i in tl.static_range(COUNT):
        results = results + (tiles[len(tiles) - COUNT + i],)
    return results
