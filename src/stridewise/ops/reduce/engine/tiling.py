"""The tile heuristic and the cost model. Both are pure functions of the stage and the card."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from stridewise.core.view import VECTOR_BYTES, cdiv, next_power_of_2
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import stream_us
from stridewise.ops.reduce.engine.stage import Stage, Traits, traits_of

PERSISTENT, LOOPED, SPLIT = "persistent", "looped", "split"

_MAX_COLUMN_SUM_BYTES = 12_000_000  # of workspace, for all blocks together
_MAX_THREADS = 1024
_SECTOR = 32
# The next two were measured on an H100.
_BLOCK_REDUCE_US = {"moments": 1.1, "logsumexp": 0.3, "argmax": 0.3}  # after a block's loop
_NARROW_SLOWDOWN = {2: 2.0, 4: 1.3}  # by the bytes in one access


class Tile(NamedTuple):
    kept: int
    reduced: int
    num_warps: int
    unroll: int  # tiles in a step; 0 for the persistent kernel
    num_stages: int  # of the loop's pipeline
    num_splits: int  # of the reduced axis; with column sums, of the kept axis


class _Knobs(NamedTuple):
    """The tuning knobs from which a tile is derived."""

    threads: int
    vectors: int  # that a thread loads of each input at once
    width: int = 64  # the tile's size along the kept axis, when that is the closer one in memory
    grid_factor: int = 1  # blocks per SM in a split reduction; steps per block in an output pass
    num_stages: int = 1


def default_tile(stage: Stage, form: str, arch: Arch) -> Tile | None:
    """None if the form cannot take the stage."""
    if stage.final_pass:
        return _final_pass_tile(traits_of(stage), form, arch)
    return _tile(stage, form, arch, _default_knobs(stage, form, arch))


def _default_knobs(stage: Stage, form: str, arch: Arch) -> _Knobs:
    """These values come from sweeps on an H100."""
    traits, formula = traits_of(stage), stage.formula
    vectors, moments = 4 if traits.loads == 1 else 2, formula.kind == "moments"
    if form == PERSISTENT:
        if stage.column_sums:  # pipelining a tile of many short rows needs a slow transposition
            return _Knobs(128, vectors, grid_factor=4, num_stages=3 if traits.reduced > 512 else 1)
        if moments and traits.inner and traits.vector_bytes == VECTOR_BYTES:
            # Use few warps, so that the three sums stay within a warp. Padded rows need the
            # registers, so they load fewer vectors.
            tight = traits.reduced == next_power_of_2(traits.reduced) or traits.reduced > 512
            return _Knobs(64, 2 * vectors if tight and traits.reduced <= 4096 else vectors)
        return _Knobs(128, vectors)
    grid_factor = 2 if stage.stores_terms else heavy_blocks(arch)
    knobs = _Knobs(256, vectors, grid_factor=grid_factor)
    if not formula.kind:
        knobs = _Knobs(256, 4, grid_factor=2)
    long_rows = traits.inner and traits.reduced >= 32768
    whole = traits.loads == 1 and (traits.vector_bytes == VECTOR_BYTES or bool(traits.align_down))
    if moments and traits.inner:
        vectors = 8 if whole and traits.reduced >= 16384 else 4
        knobs = knobs._replace(threads=256 if long_rows else 128, vectors=vectors)
    elif form == LOOPED and formula.kind and formula.output and long_rows:
        # Take few rows at a time, so that they stay in cache. A narrow load takes a whole register.
        knobs = knobs._replace(threads=1024, vectors=8 if whole else 2)
        if traits.align_down and whole:  # the masks of unaligned rows need the registers
            knobs = knobs._replace(threads=512, vectors=3)
    if arch.platform == "hip":  # AMD pipelines loads through registers, in place of unrolling
        knobs = knobs._replace(vectors=min(2, max(1, knobs.vectors // 2)), num_stages=2)
    return knobs


def heavy_blocks(arch: Arch) -> int:
    """How many blocks of the heaviest looped kernels fit on an SM without spilling."""
    return 3 if arch.generation in ("hopper", "interpreter") else 2


def waves_per_eu(tile: Tile) -> int:
    """Hiding latency takes several waves on each SIMD; a persistent tile needs the registers."""
    return 2 if tile.unroll else 1


def is_shallow(traits: Traits) -> bool:
    """Whether there are many short columns, each of which is best reduced by one thread."""
    return not (traits.inner or traits.transposes) and traits.reduced <= 64 and traits.run >= 65536


def other_tiles(stage: Stage, form: str, arch: Arch) -> Iterator[Tile]:
    """The default's neighbours, for the tuner."""
    if stage.final_pass:
        return
    knobs = _default_knobs(stage, form, arch)
    threads = (64, 128, 256, 512) if form == PERSISTENT else (128, 256, 512, 1024)
    vectors = (max(knobs.vectors // 2, 1), knobs.vectors, knobs.vectors * 2)
    knob_sets = [knobs._replace(threads=t, vectors=v) for t, v in product(threads, vectors)]
    knob_sets += [knobs._replace(width=width) for width in (32, 128, 256)]
    knob_sets += [knobs._replace(grid_factor=grid_factor) for grid_factor in (1, 2, 3, 4, 6, 8, 16)]
    if stage.column_sums:
        pairs = product((1, 2, 3), (2, 4, 8))
        knob_sets += [knobs._replace(num_stages=n, grid_factor=factor) for n, factor in pairs]
    yield from filter(None, dict.fromkeys(_tile(stage, form, arch, knobs) for knobs in knob_sets))


def _tile(stage: Stage, form: str, arch: Arch, knobs: _Knobs) -> Tile | None:
    traits = traits_of(stage)
    vector_width = VECTOR_BYTES // traits.item_bytes
    if form == PERSISTENT:
        return _persistent_tile(stage, arch, knobs, vector_width)
    size, max_kept = knobs.threads * vector_width, next_power_of_2(traits.kept)
    if is_shallow(traits):
        kept = size
    else:
        min_kept = (32 if traits.transposes else 1) if traits.inner else knobs.width
        kept = max(min_kept, size * knobs.vectors // next_power_of_2(traits.reduced))
    kept = min(kept, max_kept, size // (vector_width if traits.inner else 1))
    num_warps = knobs.threads // arch.warp_size
    tile = Tile(kept, size // kept, num_warps, knobs.vectors, knobs.num_stages, 1)
    steps = cdiv(traits.reduced + traits.align_down, tile.reduced * tile.unroll)
    if stage.formula.kind is None:
        return tile._replace(num_splits=cdiv(steps, knobs.grid_factor))
    if form == SPLIT:
        halves = 2 if arch.platform == "hip" and arch.warp_size == 32 else 1  # RDNA's compute units
        blocks = arch.num_sms * halves * knobs.grid_factor * 256 // knobs.threads
        return tile._replace(num_splits=max(1, min(blocks // cdiv(traits.kept, kept), steps)))
    return tile


def _persistent_tile(stage: Stage, arch: Arch, knobs: _Knobs, vector_width: int) -> Tile | None:
    traits, each = traits_of(stage), knobs.vectors * vector_width
    reduced = next_power_of_2(traits.reduced)
    min_kept = 1 if traits.inner and not traits.transposes else _SECTOR // traits.item_bytes
    kept = max(min(min_kept, next_power_of_2(traits.kept)), knobs.threads * each // reduced)
    # The inputs may fill a quarter of an SM's registers, which leaves room for the accumulators.
    if kept * reduced * traits.loads > arch.registers // 4 or (is_shallow(traits) and reduced > 4):
        return None
    threads = max(min(kept * reduced // each, _MAX_THREADS), arch.warp_size)
    num_splits = 1
    if stage.column_sums:
        wanted = max(1, arch.num_sms * knobs.grid_factor * 128 // threads, arch.num_sms)
        max_splits = _MAX_COLUMN_SUM_BYTES // (4 * len(stage.column_sums) * traits.reduced)
        num_splits = max(1, min(wanted, max_splits, cdiv(traits.kept, kept) // 2))
    buffered = (knobs.num_stages - 1) * kept * reduced * traits.read_bytes
    num_stages = knobs.num_stages if 2 * buffered <= arch.shared_bytes else 1
    return Tile(kept, reduced, threads // arch.warp_size, 0, num_stages, num_splits)


def _final_pass_tile(traits: Traits, form: str, arch: Arch) -> Tile | None:
    """Only three shapes, since each is a kernel to compile. A thread loads one element a tile."""
    if form != LOOPED:
        return None
    kept, reduced = (128, 2) if traits.reduced <= 16 else (8, 32)
    if traits.reduced > 256 and traits.kept <= 4 * arch.num_sms:
        kept, reduced = 1, 256
    return Tile(kept, reduced, 256 // arch.warp_size, 4, 1, 1)


def blocks_of(stage: Stage, tile: Tile) -> int:
    return tile.num_splits * (1 if stage.column_sums else cdiv(traits_of(stage).kept, tile.kept))


def near_floor(stage: Stage, arch: Arch) -> float:
    """The time of moving each operand once, and of one and a half launches."""
    traits = traits_of(stage)
    moved = max(traits.read_bytes, traits.reread_bytes) + traits.written_bytes
    traffic_us = stream_us(traits.kept * traits.reduced * moved, arch)
    return 1.5 * arch.profile.stream_launch_us + traffic_us


def predict(stage: Stage, tile: Tile, arch: Arch) -> float:
    """Microseconds: the slowest of memory, the busiest SM's cache traffic, and latency."""
    traits, blocks = traits_of(stage), blocks_of(stage, tile)
    positions, card = traits.kept * traits.reduced, arch.profile
    blocks_per_sm = max(1, _MAX_THREADS // (tile.num_warps * arch.warp_size))
    reread: float = traits.reread_bytes
    if not tile.unroll:
        passes, reread, read = 1, 0, max(traits.read_bytes, traits.reread_bytes)
        steps = cdiv(traits.kept, tile.kept * blocks)
    else:
        passes, read = bool(stage.formula.kind) + bool(stage.formula.output), traits.read_bytes
        steps = cdiv(traits.reduced, tile.reduced * tile.unroll * tile.num_splits)
    moved = read + reread + traits.written_bytes
    at_once = min(cdiv(blocks, arch.num_sms), blocks_per_sm) * positions / blocks * read
    from_memory = moved - 0.7 * reread * (passes == 2 and at_once <= card.cached_bytes_per_sm)
    run = min(traits.run, tile.reduced if traits.inner else tile.kept) * traits.item_bytes
    aligns_down = traits.align_down and tile.unroll
    slowdown = 1.0 if aligns_down else _NARROW_SLOWDOWN.get(traits.vector_bytes, 1.0)
    if slowdown > 1 and traits.run < (traits.reduced if traits.inner else traits.kept):
        slowdown *= 2  # each access also divides its index
    slowdown = max(slowdown, 2 * _SECTOR / run)
    if slowdown > 4 and at_once > card.cached_bytes_per_sm:  # sectors are evicted half read
        from_memory *= slowdown / 2
    elif not traits.inner and run <= _SECTOR < traits.run:  # memory prefers longer runs
        from_memory *= 1.15
    each, block_reduce = cdiv(blocks, arch.num_sms), 0.0
    if tile.unroll and not stage.final_pass:
        overhang = tile.reduced * tile.unroll / next_power_of_2(traits.reduced)  # of a step
        slowdown *= max(1, overhang / 2)
        block_reduce = _BLOCK_REDUCE_US.get(stage.formula.kind or "", 0.0)
    latency = card.cache_latency_us if stage.final_pass else card.dram_latency_us
    cache_us = positions / blocks * moved * slowdown / card.stream_cache_bytes_per_sm_us
    return card.stream_launch_us + max(
        stream_us(positions * from_memory, arch),
        each * (block_reduce + cache_us),
        cdiv(each, blocks_per_sm) * passes * steps * latency,
    )
