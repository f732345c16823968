"""Ranks and launches the attention kernels."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from stridewise.core.family import Candidate, Unsupported
from stridewise.core.recipe import WORKSPACE_LIMIT, Const, Int, Recipe
from stridewise.core.view import View, cdiv, dense_strides, make_view
from stridewise.device.arch import Arch
from stridewise.ops.attention.arguments import inputs, layout, pieces, scoring
from stridewise.ops.attention.configs import Tile, tiles_for
from stridewise.ops.attention.problem import (
    DMASK,
    MASK,
    PARTIALS,
    ROW_SCRATCH,
    SEED,
    STATS,
    AttentionProblem,
)
from stridewise.ops.common.options import launch_options
from stridewise.ops.common.walks import Divisor, divisor
from stridewise.ops.layout.repack import add_repack, stacked

FUSED, DECODE = SOLVERS = ("fused", "decode")
MAX_DECODED = 8  # queries

_FORWARD = "stridewise.ops.attention.forward_kernel:"
_BACKWARD = "stridewise.ops.attention.backward_kernel:"
_OTHER_SLOTS = (MASK, SEED, STATS, DMASK)  # all but these hold rows of a head's width
_MAX_SPLITS, _JOINED_COLUMNS = 64, 64
_FEW_STEPS = 2  # along the keys, which one block takes in less time than `join` would add
MASK_SPLITS = 9  # or none: the kernel that adds them up is the same for any more than 8
_FLOPS = 3e6  # for each microsecond and multiprocessor; only the order of the times matters


class Config(NamedTuple):
    tiles: tuple[Tile, ...]  # one for each kernel
    num_splits: int = 1  # of the keys in decoding, or of the sum for a mask's gradient


def candidates(problem: AttentionProblem, arch: Arch, only_best: bool = False) -> list[Candidate]:
    # A tile's offsets, and the count of blocks, have 32 bits.
    views = [view for view in problem.operands if view and view.slot not in _OTHER_SLOTS]
    reach = max(256 * view.strides[2] + (view.shape[3] + 256) * view.strides[3] for view in views)
    blocks = prod(problem.q.shape[:2]) * cdiv(max(problem.queries, problem.keys), 16)
    if reach >= 1 << 31 or max(blocks, problem.queries, problem.keys) >= 1 << 27:
        raise Unsupported("a length or a stride is too large")
    found = _backward_configs(problem, arch) if problem.grad else _forward_configs(problem, arch)
    time = 5 + problem.flops / (_FLOPS * arch.num_sms)
    ranked = [Candidate(time * (1 + i / 100), *entry) for i, entry in enumerate(found)]
    return ranked[:1] if only_best else ranked


def _forward_configs(problem: AttentionProblem, arch: Arch) -> list[tuple[str, Config]]:
    found = [(FUSED, Config((tile,))) for tile in tiles_for(problem, arch, "attend")]
    most = min(_MAX_SPLITS, WORKSPACE_LIMIT // (4 * problem.rows * (problem.v.shape[3] + 2)))
    if problem.queries > MAX_DECODED or not most:
        return found
    decoding = []
    for waves in (1, 2):
        for tile in tiles_for(problem, arch, "decode"):
            blocks = prod(problem.k.shape[:2]) * cdiv(problem.queries * problem.group, tile.queries)
            num_splits = max(1, min(most, waves * arch.num_sms * tile.blocks_per_sm // blocks))
            steps = cdiv(problem.keys, tile.keys)
            num_splits = num_splits if steps > _FEW_STEPS else 1
            decoding.append((DECODE, Config((tile,), cdiv(steps, cdiv(steps, num_splits)))))
    return [*dict.fromkeys(decoding), *found[:1]]


def _backward_configs(problem: AttentionProblem, arch: Arch) -> list[tuple[str, Config]]:
    (by_query, *others), by_keys = (
        tiles_for(problem, arch, k) for k in ("query_grad", "key_grads")
    )
    pairs = [(by_query, tile) for tile in by_keys] + [(tile, by_keys[0]) for tile in others]
    pairs = [pair for pair in pairs if pair[0].queries >= pair[1].queries]  # see `_notes`
    if not problem.dmask:
        return [(FUSED, Config(pair)) for pair in pairs]
    tile = tiles_for(problem, arch, "mask_grad")[0]
    blocks, repeats = map(prod, _mask_counts(problem, problem.dmask, tile))
    num_splits = min(repeats // 4, 4 * arch.num_sms // blocks)
    num_splits = num_splits if num_splits >= MASK_SPLITS and problem.dmask.shape[3] > 1 else 1
    return [(FUSED, Config((*pair, tile), num_splits)) for pair in pairs]


def build(problem: AttentionProblem, arch: Arch, candidate: Candidate) -> Recipe:
    recipe, (tiles, num_splits) = Recipe(), candidate.config
    if not problem.grad:
        _add_forward(
            recipe, problem, arch, tiles[0], num_splits if candidate.solver == DECODE else 0
        )
        return recipe
    _add_backward(recipe, problem, arch, *tiles[:2])
    if problem.dmask:
        _add_mask_grad(recipe, problem, problem.dmask, arch, tiles, num_splits)
    return recipe


def _dense(slot: int, *shape: int) -> View:
    return make_view(slot, "fp32", shape, dense_strides(shape, False))


def _shares(tile: Tile, *views: View) -> int:
    return max(cdiv(view.shape[3], sum(pieces(view.shape[3], tile.span))) for view in views)


def _order(*counts: int) -> tuple[Divisor, ...]:
    return tuple([divisor(count) for count in counts])


def _sizes(tile: Tile) -> dict[str, Const]:
    return {"BM": Const(tile.queries), "BN": Const(tile.keys), "CHUNK": Const(tile.chunk)}


def _num_xcds(problem: AttentionProblem, arch: Arch) -> Const:
    """Causal tiles differ in length, so a die's run of them has to be whole heads."""
    return Const(1 if problem.causal and problem.k.shape[1] % arch.num_xcds else arch.num_xcds)


def _add_forward(
    recipe: Recipe, problem: AttentionProblem, arch: Arch, tile: Tile, num_splits: int
) -> None:
    """`num_splits` is 0 unless it is decoding. One part needs no `join`, but a longer cache will."""
    batch, heads, queries, width = problem.out.shape
    counts = (_shares(tile, problem.v), 1, cdiv(queries, tile.queries), heads)
    part = sums = stats = None
    if num_splits:
        rows = queries * problem.group
        counts = (counts[0], num_splits, cdiv(rows, tile.queries), problem.k.shape[1])
        part = _dense(PARTIALS, *problem.out.shape)
        sums, stats = stacked(part, num_splits), _dense(ROW_SCRATCH, num_splits, 2, problem.rows)
        if num_splits > 1:
            recipe.reserve(sums)
            recipe.reserve(stats)
        else:  # never read or written, so any address will do
            sums, stats = sums._replace(slot=STATS), stats._replace(slot=STATS)
    recipe.launch(
        _FORWARD + "stridewise_attention_forward",
        batch * prod(counts),
        launch_options(arch, tile),
        **inputs(problem, tile.span, packed=num_splits > 0),
        p_out=problem.out,
        p_stats=problem.stats,
        out=layout(problem.out, tile.span, num_splits > 0),
        p_parts=sums,
        p_part_stats=stats,
        part=part and layout(part, tile.span, free=True),
        order=_order(*counts),
        split_keys=Int(cdiv(problem.keys, tile.keys * counts[1]) * tile.keys, "i32", 16),
        **_sizes(tile),
        NUM_XCDS=_num_xcds(problem, arch),
    )
    if num_splits:
        shares = cdiv(width, _JOINED_COLUMNS)
        recipe.launch(
            _FORWARD + "stridewise_attention_combine_splits",
            problem.rows * shares if num_splits > 1 else 0,
            {"num_warps": 2},
            p_parts=sums,
            p_part_stats=stats,
            p_out=problem.out,
            p_stats=problem.stats,
            out=layout(problem.out, free=True),
            rules=scoring(problem),
            order=_order(shares, queries, heads),
            num_splits=num_splits,
            MAX_SPLITS=Const(_MAX_SPLITS),
            COLUMNS=Const(_JOINED_COLUMNS),
        )


def _notes(problem: AttentionProblem, by_query: Tile) -> View:
    """What `query_grad` leaves for the others: three numbers for each row of its tiles."""
    padded = cdiv(problem.queries, by_query.queries) * by_query.queries
    return _dense(ROW_SCRATCH, prod(problem.q.shape[:2]), 3, padded)


def _backward_inputs(problem: Any, tile: Tile, notes: View) -> dict[str, Any]:
    return {
        **inputs(problem, tile.span),
        "p_grad": problem.grad,
        "p_notes": notes,
        "padded": Int(notes.shape[2], "i32", 16),
        "grad": layout(problem.grad, tile.span),
    }


def _add_backward(recipe: Recipe, problem: Any, arch: Arch, by_query: Tile, by_key: Tile) -> None:
    (batch, heads, queries, _), (_, key_heads, keys, _) = problem.q.shape, problem.k.shape
    recipe.reserve(notes := _notes(problem, by_query))
    counts = (_shares(by_query, problem.q), cdiv(queries, by_query.queries), heads)
    recipe.launch(
        _BACKWARD + "stridewise_attention_backward_dq",
        batch * prod(counts),
        launch_options(arch, by_query),
        **_backward_inputs(problem, by_query, notes),
        p_stats=problem.stats,
        p_out=problem.out,
        p_dq=problem.dq,
        out=layout(problem.out),
        dq=layout(problem.dq, by_query.span),
        order=_order(*counts),
        **_sizes(by_query),
        NUM_XCDS=_num_xcds(problem, arch),
    )
    counts = (_shares(by_key, problem.k, problem.v), cdiv(keys, by_key.keys), key_heads)
    recipe.launch(
        _BACKWARD + "stridewise_attention_backward_dk_dv",
        batch * prod(counts),
        launch_options(arch, by_key),
        **_backward_inputs(problem, by_key, notes),
        p_dk=problem.dk,
        p_dv=problem.dv,
        dk=layout(problem.dk, by_key.span),
        dv=layout(problem.dv, by_key.span),
        order=_order(*counts),
        **_sizes(by_key),
        NUM_XCDS=_num_xcds(problem, arch),
    )


def _mask_counts(problem: AttentionProblem, dmask: View, tile: Tile) -> tuple[list[int], list[int]]:
    """Tiles of keys, tiles of queries, heads and batches: the gradient's own, and those summed."""
    batch, heads, queries, _ = problem.q.shape
    counts = (cdiv(problem.keys, tile.keys), cdiv(queries, tile.queries), heads, batch)
    own = [count if size > 1 else 1 for count, size in zip(counts, dmask.shape[::-1], strict=True)]
    return own, [count // kept for count, kept in zip(counts, own, strict=True)]


def _add_mask_grad(
    recipe: Recipe,
    problem: AttentionProblem,
    dmask: View,
    arch: Arch,
    tiles: Sequence[Tile],
    num_splits: int,
) -> None:
    by_query, _, tile = tiles
    own, repeats = _mask_counts(problem, dmask, tile)
    part = _dense(PARTIALS, prod(dmask.shape[:3]), dmask.shape[3])
    recipe.launch(
        _BACKWARD + "stridewise_attention_backward_dmask",
        prod(own) * num_splits,
        launch_options(arch, tile),
        **_backward_inputs(problem, tile, _notes(problem, by_query)),
        p_dmask=stacked(part, num_splits) if num_splits > 1 else dmask,
        order=_order(*own),
        repeats=_order(*repeats[:3]),
        count=prod(repeats),
        part_count=cdiv(prod(repeats), num_splits),
        **_sizes(tile),
        ONE_QUERY=dmask.shape[2] == 1,
        ONE_KEY=dmask.shape[3] == 1,
    )
    if num_splits > 1:
        recipe.reserve(part, num_splits)
        add_repack(
            recipe,
            arch,
            part,
            part._replace(slot=dmask.slot, dtype=dmask.dtype),
            num_splits=num_splits,
        )
