"""Chooses a stage's tile, and predicts its time. Both are pure functions of stage and card."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from stridewise.core.view import VECTOR_BYTES, cdiv, next_power_of_2
from stridewise.device.arch import Arch
from stridewise.ops.reduce.engine.stage import Outline, Stage, outline

PERSISTENT, LOOPED, SPLIT = "persistent", "looped", "split"

_MAX_CROSSED = 12_000_000  # bytes of the blocks' crossed sums
_MAX_THREADS = 1024

# An H100's, in microseconds and for one multiprocessor. Elsewhere only their ratios matter.
_LAUNCH, _LATENCY, _CACHE_LATENCY = 3.0, 0.8, 0.4
_MEMORY_BYTES, _CACHE_BYTES = 22.9e3, 45e3
_CACHED = 200_000  # bytes that outlast a pass in L2
_SECTOR = 32
_FOLD = {"moments": 1.1, "logsumexp": 0.3, "argmax": 0.3}  # what ending a looped block takes
_NARROW_DRAG = {2: 2.0, 4: 1.3}  # by the bytes in one access


class Tile(NamedTuple):
    kept: int
    summed: int
    warps: int
    unroll: int  # tiles in a step; 0 for the persistent kernel
    stages: int  # of the loop's pipeline
    num_splits: int  # of the summed positions; with crossed sums, of the kept ones


class _Knobs(NamedTuple):
    """What a tile is derived from."""

    threads: int
    vectors: int  # that a thread loads of each input at once
    width: int = 64  # kept positions, when those are the closer ones
    share: int = 1  # blocks on a unit when summing in parts; steps in a block when only rewriting
    stages: int = 1


def default_tile(stage: Stage, form: str, arch: Arch) -> Tile | None:
    """None if the form cannot take the stage."""
    if stage.minor:
        return _minor_tile(outline(stage), form, arch)
    return _tile(stage, form, arch, _default_knobs(stage, form, arch))


def _default_knobs(stage: Stage, form: str, arch: Arch) -> _Knobs:
    """By sweeps on an H100."""
    facts, formula = outline(stage), stage.formula
    vectors, moments = 4 if facts.loads == 1 else 2, formula.kind == "moments"
    if form == PERSISTENT:
        if stage.crossed:  # pipelining a tile of many short rows goes through a slow transposition
            return _Knobs(128, vectors, share=4, stages=3 if facts.summed > 512 else 1)
        if moments and facts.inner and facts.vector_bytes == VECTOR_BYTES:
            # Few warps, to keep its three sums within them. Rows with padding need the registers.
            tight = facts.summed == next_power_of_2(facts.summed) or facts.summed > 512
            return _Knobs(64, 2 * vectors if tight and facts.summed <= 4096 else vectors)
        return _Knobs(128, vectors)
    share = 2 if stage.stores_terms else heavy_blocks(arch)
    knobs = _Knobs(256, vectors, share=share) if formula.kind else _Knobs(256, 4, share=2)
    long_rows = facts.inner and facts.summed >= 32768
    whole = facts.loads == 1 and (facts.vector_bytes == VECTOR_BYTES or bool(facts.skew))
    if moments and facts.inner:
        knobs = knobs._replace(
            threads=256 if long_rows else 128, vectors=8 if whole and facts.summed >= 16384 else 4
        )
    elif form == LOOPED and formula.kind and formula.emit and long_rows:
        # Few rows at a time, so that they stay in the cache. A narrow load takes a whole register.
        knobs = knobs._replace(threads=1024, vectors=8 if whole else 2)
        if facts.skew and whole:  # its masks need the registers
            knobs = knobs._replace(threads=512, vectors=3)
    if arch.platform == "hip":  # its loads are pipelined through registers, in place of unrolling
        knobs = knobs._replace(vectors=min(2, max(1, knobs.vectors // 2)), stages=2)
    return knobs


def heavy_blocks(arch: Arch) -> int:
    """How many blocks of the heaviest looped kernels share a unit with no spills."""
    return 3 if arch.generation in ("hopper", "interpreter") else 2


def waves_per_eu(tile: Tile) -> int:
    """Hiding latency takes several waves on each SIMD; a persistent tile needs the registers."""
    return 2 if tile.unroll else 1


def is_shallow(facts: Outline) -> bool:
    """Many short columns, which are best left whole to single threads."""
    return not facts.inner and not facts.transposes and facts.summed <= 64 and facts.run >= 1 << 16


def other_tiles(stage: Stage, form: str, arch: Arch) -> Iterator[Tile]:
    """The default's neighbours, for the tuner."""
    if stage.minor:
        return
    knobs = _default_knobs(stage, form, arch)
    threads = (64, 128, 256, 512) if form == PERSISTENT else (128, 256, 512, 1024)
    vectors = (max(knobs.vectors // 2, 1), knobs.vectors, knobs.vectors * 2)
    knob_sets = [knobs._replace(threads=t, vectors=v) for t, v in product(threads, vectors)]
    knob_sets += [knobs._replace(width=width) for width in (32, 128, 256)]
    knob_sets += [knobs._replace(share=share) for share in (1, 2, 3, 4, 6, 8, 16)]
    if stage.crossed:
        knob_sets += [knobs._replace(stages=n, share=s) for n, s in product((1, 2, 3), (2, 4, 8))]
    yield from filter(None, dict.fromkeys(_tile(stage, form, arch, knobs) for knobs in knob_sets))


def _tile(stage: Stage, form: str, arch: Arch, knobs: _Knobs) -> Tile | None:
    facts = outline(stage)
    vector_width = VECTOR_BYTES // facts.item_bytes
    if form == PERSISTENT:
        return _persistent_tile(stage, arch, knobs, vector_width)
    size, most_kept = knobs.threads * vector_width, next_power_of_2(facts.kept)
    if is_shallow(facts):
        kept = size
    else:
        least_kept = (32 if facts.transposes else 1) if facts.inner else knobs.width
        kept = max(least_kept, size * knobs.vectors // next_power_of_2(facts.summed))
    kept = min(kept, most_kept, size // (vector_width if facts.inner else 1))
    tile = Tile(kept, size // kept, knobs.threads // arch.warp_size, knobs.vectors, knobs.stages, 1)
    steps = cdiv(facts.summed + facts.skew, tile.summed * tile.unroll)
    if stage.formula.kind is None:
        return tile._replace(num_splits=cdiv(steps, knobs.share))
    if form == SPLIT:
        halves = 2 if arch.platform == "hip" and arch.warp_size == 32 else 1  # RDNA's compute units
        blocks = arch.num_sms * halves * knobs.share * 256 // knobs.threads
        return tile._replace(num_splits=max(1, min(blocks // cdiv(facts.kept, kept), steps)))
    return tile


def _persistent_tile(stage: Stage, arch: Arch, knobs: _Knobs, vector_width: int) -> Tile | None:
    facts, each = outline(stage), knobs.vectors * vector_width
    summed = next_power_of_2(facts.summed)
    least_kept = 1 if facts.inner and not facts.transposes else _SECTOR // facts.item_bytes
    kept = max(min(least_kept, next_power_of_2(facts.kept)), knobs.threads * each // summed)
    # The inputs may fill a quarter of a unit's registers, which leaves room for the sums.
    if kept * summed * facts.loads > arch.registers // 4 or (is_shallow(facts) and summed > 4):
        return None
    threads = max(min(kept * summed // each, _MAX_THREADS), arch.warp_size)
    num_splits = 1
    if stage.crossed:
        wanted = max(1, arch.num_sms * knobs.share * 128 // threads, arch.num_sms)
        most = _MAX_CROSSED // (4 * len(stage.crossed) * facts.summed)
        num_splits = max(1, min(wanted, most, cdiv(facts.kept, kept) // 2))
    buffered = (knobs.stages - 1) * kept * summed * facts.read_bytes
    stages = knobs.stages if 2 * buffered <= arch.shared_bytes else 1
    return Tile(kept, summed, threads // arch.warp_size, 0, stages, num_splits)


def _minor_tile(facts: Outline, form: str, arch: Arch) -> Tile | None:
    """Just three shapes, since each is a kernel to compile. A thread takes one element of each."""
    if form != LOOPED:
        return None
    kept, summed = (128, 2) if facts.summed <= 16 else (8, 32)
    if facts.summed > 256 and facts.kept <= 4 * arch.num_sms:
        kept, summed = 1, 256
    return Tile(kept, summed, 256 // arch.warp_size, 4, 1, 1)


def blocks_of(stage: Stage, tile: Tile) -> int:
    return (
        tile.num_splits if stage.crossed else tile.num_splits * cdiv(outline(stage).kept, tile.kept)
    )


def near_floor(stage: Stage, arch: Arch) -> float:
    """The time of moving each operand once, and of one and a half launches."""
    facts = outline(stage)
    moved = max(facts.read_bytes, facts.reread_bytes) + facts.written_bytes
    return 1.5 * _LAUNCH + facts.kept * facts.summed * moved / (_MEMORY_BYTES * arch.num_sms)


def predict(stage: Stage, tile: Tile, arch: Arch) -> float:
    """Microseconds: the slowest of memory, the busiest unit's cache traffic, and latency."""
    facts, blocks = outline(stage), blocks_of(stage, tile)
    positions = facts.kept * facts.summed
    blocks_per_sm = max(1, _MAX_THREADS // (tile.warps * arch.warp_size))
    reread: float = facts.reread_bytes
    if not tile.unroll:
        passes, reread, read = 1, 0, max(facts.read_bytes, facts.reread_bytes)
        steps = cdiv(facts.kept, tile.kept * blocks)
    else:
        passes, read = bool(stage.formula.kind) + bool(stage.formula.emit), facts.read_bytes
        steps = cdiv(facts.summed, tile.summed * tile.unroll * tile.num_splits)
    moved = read + reread + facts.written_bytes
    at_once = min(cdiv(blocks, arch.num_sms), blocks_per_sm) * positions / blocks * read
    from_memory = moved - 0.7 * reread * (passes == 2 and at_once <= _CACHED)
    run = min(facts.run, tile.summed if facts.inner else tile.kept) * facts.item_bytes
    slowdown = 1.0 if facts.skew and tile.unroll else _NARROW_DRAG.get(facts.vector_bytes, 1.0)
    if slowdown > 1 and facts.run < (facts.summed if facts.inner else facts.kept):
        slowdown *= 2  # each access also divides its index
    slowdown = max(slowdown, 2 * _SECTOR / run)
    if slowdown > 4 and at_once > _CACHED:  # the rest of each sector is gone before it is wanted
        from_memory *= slowdown / 2
    elif not facts.inner and run <= _SECTOR < facts.run:  # memory prefers longer runs
        from_memory *= 1.15
    each, fold = cdiv(blocks, arch.num_sms), 0.0
    if tile.unroll and not stage.minor:
        overhang = tile.summed * tile.unroll / next_power_of_2(facts.summed)  # of a step
        slowdown *= max(1, overhang / 2)
        fold = _FOLD.get(stage.formula.kind or "", 0.0)
    latency = _CACHE_LATENCY if stage.minor else _LATENCY
    return _LAUNCH + max(
        positions * from_memory / (_MEMORY_BYTES * arch.num_sms),
        each * (fold + positions / blocks * moved * slowdown / _CACHE_BYTES),
        cdiv(each, blocks_per_sm) * passes * steps * latency,
    )
