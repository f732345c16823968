"""One launch of the gather kernel: its tile, its predicted time and its arguments.

One axis of a tile is the result's positions. The other is the carried dimension, along which the
windows and weights are the same, so that a thread works them out once for all its elements. It is
a run of vectors in the source where there is one, and otherwise the image planes.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from stridewise.core.recipe import Const, Recipe
from stridewise.core.view import cdiv, next_power_of_2
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import stream_us
from stridewise.ops.common.walks import Addressing, Divisor, Stride, divisor, vector_width_of
from stridewise.ops.gather.problem import ADAPTIVE, SAME, WINDOW, Problem, first_reader

_MAX_TERMS = 27  # that are unrolled
_MAX_CHUNK = 6  # taps in a trip along an axis that is too long to unroll
_MAX_LOADS = 128  # in one trip of a thread; the time to compile grows with their square
_MAX_ACCUMULATORS = 8  # of a thread; twice as many where its taps take long to place
_LINE_BYTES = 128
_MIN_TRANSPOSED = 8  # elements of a dimension that is innermost in only one operand
_THREADS_PER_SM = 1024
_THREADS = 128
_MAX_INDICES = 4  # that a thread reads side by side; more would leave gaps in a warp's loads

# Fitted to 380 timings of tiles on an H100. A pair is for the forward and the backward pass.
_POSITION, _TAP, _LOAD, _TERM = 23.0, (1.1, 11.0), 4.8, 1.9  # in instructions
_L1_BYTE, _L1_SPREAD, _SCATTERED = 0.46, 0.07, 35.0  # also; the last is a transposing store's
_L2_BYTE, _TRIP_LATENCIES = (0.37, 1.27), 2.2


class Axis(NamedTuple):
    inputs: Divisor
    outputs: Divisor
    source_stride: Stride
    indices_stride: Stride
    stride: Divisor  # this and the next seven are a window's
    dilation: Divisor
    step: Const | int  # the dilation again, so that neighbouring taps can share an address
    padding: int
    extent: int
    counted_padding: int
    divides: int
    pitch: int
    scale: float  # this and the next three are an interpolation's
    centre: float
    inverse: float  # see `first_reader`
    offset: float
    KIND: Const
    UNROLL: Const
    LOOPED: Const


class Tile(NamedTuple):
    carried_dim: int
    carried_inner: bool  # whether neighbouring threads go along the carried dimension
    carried: int
    repeats: int  # of the tile along the carried dimension
    elements: int  # that a thread holds of each
    num_warps: int
    unrolled: tuple[int, ...]  # the taps in one trip of the loop, for each dimension
    looped: tuple[bool, ...]  # whether a dimension may need several trips


def _carried(problem: Problem) -> tuple[int, bool]:
    source, result = problem.source, problem.result
    plain = [dim for dim, along in enumerate(problem.maps) if along.kind == SAME]
    for dim in plain:
        size, inner = source.shape[dim], (source.strides[dim] == 1, result.strides[dim] == 1)
        has_vectors = 2 * vector_width_of(source, source.strides[dim], size) >= source.vector_width
        if has_vectors or (inner[0] != inner[1] and size >= _MIN_TRANSPOSED):
            return dim, inner[0]
    planes = [dim for dim in plain if result.strides[dim] != 1]
    return max(planes, key=lambda dim: result.shape[dim]), False


def _unrolled(problem: Problem) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    """Inner dimensions unroll first, which keeps the taps in the order that decides ties."""
    unrolled, looped, room = [], [], _MAX_TERMS
    for dim in reversed(range(len(problem.maps))):
        taps = problem.taps_along(dim)
        is_looped = taps > min(room, 3 * _MAX_CHUNK)
        chunk = cdiv(taps, cdiv(taps, _MAX_CHUNK)) if room == _MAX_TERMS else 1
        unrolled.append(chunk if is_looped else taps)
        looped.append(is_looped)
        room = 1 if is_looped else room // taps
    return tuple(unrolled[::-1]), tuple(looped[::-1])


def default_tile(problem: Problem, arch: Arch) -> Tile:
    (dim, inner), (unrolled, looped) = _carried(problem), _unrolled(problem)
    source, result = problem.source, problem.result
    count, is_transposed = result.shape[dim], inner != (result.strides[dim] == 1)
    most, num_warps = next_power_of_2(count), _THREADS // arch.warp_size
    loads = prod(unrolled) * (2 if problem.backward and problem.maximum else 1)
    if arch.platform == "interpreter":
        return Tile(dim, inner, min(most, 8), 1 + (count > 8), 32, 4, unrolled, looped)
    if is_transposed:
        return Tile(
            dim, inner, min(most, 32 if inner else 8), 1, 8, 2 * num_warps, unrolled, looped
        )
    elements = vector_width_of(source, 1, count) if inner else 1
    line = _LINE_BYTES // source.item_bytes
    if problem.backward and problem.maximum:
        elements = min(elements, _MAX_INDICES)
        line = max(elements, min(8 * _MAX_INDICES, most // 2))  # two tiles share a thread's work
    carried = min(most, line) if inner else 1
    carried //= 2 if cdiv(count, carried) * carried > 1.2 * count and carried > elements else 1
    filling = prod(result.shape) // (elements * arch.num_sms * _THREADS_PER_SM)
    held = _MAX_ACCUMULATORS * (2 if problem.backward and not problem.maximum else 1)
    limit = max(1, min(held // elements, _MAX_LOADS // (loads * min(elements, 4)), filling))
    tiles = cdiv(count, carried)
    repeats = next(n for n in (16, 8, 4, 3, 2, 1) if n <= limit and -tiles % n <= tiles / 8)
    threads = next_power_of_2(prod(result.shape) // count) * carried // elements
    num_warps = max(1, min(num_warps, threads // arch.warp_size))
    return Tile(dim, inner, carried, repeats, elements, num_warps, unrolled, looped)


def _block_positions(tile: Tile, arch: Arch) -> int:
    return max(1, tile.elements * tile.num_warps * arch.warp_size // tile.carried)


def _trip_counts(problem: Problem, tile: Tile) -> list[int]:
    return [cdiv(problem.taps_along(dim), n) for dim, n in enumerate(tile.unrolled)]


def _rereads(problem: Problem, tile: Tile, block: int) -> float:
    """How many blocks read an element of the source, each from L2."""
    times, room = 1.0, float(block)
    for dim in reversed([d for d in range(len(problem.maps)) if d != tile.carried_dim]):
        read, written = problem.source.shape[dim], problem.result.shape[dim]
        own, room = max(1.0, min(room, written)), room / written
        times *= max(1.0, (problem.taps_along(dim) * written / read + own - 1) / own)
    return times


def predict(problem: Problem, arch: Arch, tile: Tile) -> float:
    """A smooth maximum of the times for instructions, L1, L2, the loop's latency and memory. It
    only has to rank a problem's groupings, so it leaves out the work on indices."""
    source, result, dim, profile = problem.source, problem.result, tile.carried_dim, arch.profile
    block, trips = _block_positions(tile, arch), prod(_trip_counts(problem, tile))
    count, width = result.shape[dim], tile.carried * tile.repeats
    elements = cdiv(prod(result.shape) // count, block) * block * cdiv(count, width) * width
    terms, vector = trips * prod(tile.unrolled), 1
    if tile.carried_inner:
        vector = min(tile.elements, vector_width_of(source, source.strides[dim], count))
        in_l1 = _L1_BYTE * terms * source.item_bytes + _SCATTERED * (result.strides[dim] != 1)
    else:  # a warp's loads spread over more cache lines if the results are far apart in the source
        step = max(1, source.strides[-1] * source.shape[-1] / result.shape[-1])
        in_l1 = _L1_SPREAD * terms * min(step * source.item_bytes, _LINE_BYTES)
    taps = trips * sum(
        [n for n, m in zip(tile.unrolled, problem.maps, strict=True) if m.kind != SAME]
    )
    placing = (_POSITION + _TAP[problem.backward] * taps) / (vector * tile.repeats)
    per_instruction = elements / (arch.num_sms * profile.gemm_flops_per_sm_us["fp32"] / 2)
    from_l2 = _L2_BYTE[problem.backward] * source.nbytes * _rereads(problem, tile, block)
    waves = cdiv(elements // (tile.elements * tile.repeats), arch.num_sms * _THREADS_PER_SM)
    times = (
        per_instruction * (placing + terms * (_LOAD / vector + _TERM)),
        per_instruction * in_l1,
        from_l2 / (arch.num_sms * profile.stream_cache_bytes_per_sm_us),
        _TRIP_LATENCIES * waves * trips * profile.cache_latency_us,
        stream_us(sum([view.nbytes for view in (source, result, problem.indices) if view]), arch),
    )
    return float(profile.stream_launch_us + sum([time**3 for time in times]) ** (1 / 3))


def _axis(problem: Problem, tile: Tile, dim: int) -> Axis:
    along, (inputs, outputs) = problem.maps[dim], problem.sizes(dim)
    indices = problem.indices if problem.indices and problem.backward else problem.source
    return Axis(
        divisor(inputs),
        divisor(outputs),
        Addressing(problem.source).stride(problem.source.strides[dim]),
        Addressing(indices).stride(indices.strides[dim]),
        divisor(along.stride),
        divisor(along.dilation),
        Const(1) if along.dilation == 1 else along.dilation,
        along.padding,
        along.extent,
        along.padding * along.counts_padding,
        int(along.divides),
        along.pitch,
        along.scale,
        along.centre,
        *first_reader(along, outputs),
        Const(along.kind),
        Const(tile.unrolled[dim]),
        Const(tile.looped[dim]),
    )


def add_launch(recipe: Recipe, problem: Problem, arch: Arch, tile: Tile) -> None:
    source, result, carried_dim = problem.source, problem.result, tile.carried_dim
    # The first dimension has size 1, and is only there to be carried.
    dims = [dim for dim in range(1, len(problem.maps)) if dim != carried_dim] or [0]
    sizes, strides = ([values[d] for d in dims] for values in (result.shape, result.strides))
    block, count = _block_positions(tile, arch), result.shape[carried_dim]
    position_tiles, carried_tiles = (
        cdiv(prod(sizes), block),
        cdiv(count, tile.carried * tile.repeats),
    )
    trips = _trip_counts(problem, tile)
    indices = problem.indices
    if not tile.carried_inner:  # scalar loads gain nothing from the hints
        source, indices = (
            source._replace(aligned=False),
            indices and indices._replace(aligned=False),
        )
        result = result._replace(aligned=result.aligned and result.strides[carried_dim] == 1)
    source_carried, indices_carried, result_carried = [
        Addressing(view).walk([count], [view.strides[carried_dim]], tile.carried)
        for view in (source, indices if indices and problem.backward else source, result)
    ]
    recipe.launch(
        "stridewise.ops.gather.gather_kernel:stridewise_pool_or_interpolate",
        position_tiles * carried_tiles,
        {"num_warps": tile.num_warps, "num_stages": 1},
        p_source=source,
        p_result=result,
        p_indices=indices,
        inner_tiles=divisor(carried_tiles if tile.carried_inner else position_tiles),
        axes=tuple([_axis(problem, tile, dim) for dim in dims[::-1]]),
        sizes=tuple(map(divisor, sizes[:0:-1])),
        positions=Addressing(result).walk(sizes, strides, block),
        last_position=prod(sizes) - 1,
        trip_counts=tuple([divisor(trips[dim]) for dim in dims[:0:-1]]),
        trips=prod(trips) if any(tile.looped) else Const(1),
        source_carried=source_carried,
        indices_carried=indices_carried,
        result_carried=result_carried,
        divisor=problem.divisor,
        BLOCK_POSITIONS=Const(block),
        BLOCK_CARRIED=Const(tile.carried),
        REPEATS=Const(tile.repeats),
        CARRIED_INNER=tile.carried_inner,
        TERMS=Const(prod(tile.unrolled)),
        MAXIMUM=problem.maximum,
        AVERAGE=not problem.maximum
        and all(m.kind in (SAME, WINDOW, ADAPTIVE) for m in problem.maps),
        BACKWARD=problem.backward,
    )
