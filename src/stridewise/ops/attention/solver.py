"""Ranks and launches the attention kernels."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from stridewise.core.errors import require
from stridewise.core.recipe import WORKSPACE_LIMIT, Const, Int, Recipe
from stridewise.core.solver import Search
from stridewise.core.view import View, cdiv, dense_strides, make_view
from stridewise.device.arch import Arch
from stridewise.ops.attention.arguments import inputs, layout, scoring, subtile_sizes
from stridewise.ops.attention.configs import Tile, tiles_for
from stridewise.ops.attention.problem import PARTIALS, ROW_SCRATCH, STATS, AttentionProblem
from stridewise.ops.common.options import block_sizes, launch_options
from stridewise.ops.common.walks import Divisor, divisor
from stridewise.ops.layout.repack import add_repack, stacked

DECODE = "decode"
MAX_DECODE_QUERIES = 8

_FORWARD = "stridewise.ops.attention.forward_kernel:"
_BACKWARD = "stridewise.ops.attention.backward_kernel:"
_MAX_SPLITS, _COMBINE_BLOCK_D = 64, 64
_MAX_UNSPLIT_STEPS = 2  # one block takes this many key tiles faster than a combine launch
MIN_DMASK_SPLITS = 9  # the reduction kernel is the same for any number of splits over 8


class Config(NamedTuple):
    tiles: tuple[Tile, ...]  # one for each kernel
    num_splits: int = 1  # of the keys in decoding, or of the sum for a mask's gradient


Ranked = list[tuple[float, Config]]


class Fused:
    """Flash attention: a block takes a tile of queries through all the keys."""

    def configs(self, problem: AttentionProblem, arch: Arch, _: Search) -> Ranked:
        if problem.grad:
            return _ranked(problem, arch, _backward_configs(problem, arch))
        configs = [Config((tile,)) for tile in tiles_for(problem, arch, "forward")]
        ahead = len(_decode_configs(problem, arch))
        return _ranked(problem, arch, configs[:1] if ahead else configs, ahead)

    def build(self, recipe: Recipe, problem: AttentionProblem, arch: Arch, config: Config) -> None:
        if not problem.grad:
            _add_forward(recipe, problem, arch, config.tiles[0], 0)
            return
        _add_backward(recipe, problem, arch, *config.tiles[:2])
        if problem.dmask:
            _add_dmask(recipe, problem, problem.dmask, arch, config.tiles, config.num_splits)


class Decode:
    """A GQA group's few queries share a tile, and several blocks split the keys."""

    def configs(self, problem: AttentionProblem, arch: Arch, _: Search) -> Ranked:
        configs = _decode_configs(problem, arch)
        require(configs, "it takes a forward pass of a few queries, within the workspace's limit")
        return _ranked(problem, arch, configs)

    def build(self, recipe: Recipe, problem: AttentionProblem, arch: Arch, config: Config) -> None:
        _add_forward(recipe, problem, arch, config.tiles[0], config.num_splits)


SOLVERS: dict[str, Fused | Decode] = {"fused": Fused(), DECODE: Decode()}


def _ranked(problem: AttentionProblem, arch: Arch, configs: list[Config], ahead: int = 0) -> Ranked:
    """Ranks the configs in their order, behind `ahead` others. The times are only rough."""
    # A tile's offsets, and the count of blocks, have 32 bits.
    gradients = filter(None, (problem.grad, problem.dq, problem.dk, problem.dv))
    views = (*problem.qkv, problem.out, *gradients)
    reach = max(256 * view.strides[2] + (view.shape[3] + 256) * view.strides[3] for view in views)
    longest = max(problem.queries, problem.keys)
    blocks = prod(problem.q.shape[:2]) * cdiv(longest, 16)
    require(reach < 1 << 31 and max(blocks, longest) < 1 << 27, "a length or a stride is too large")
    time = 5 + problem.flops / (arch.profile.attention_flops_per_sm_us * arch.num_sms)
    return [(time * (1 + i / 100), config) for i, config in enumerate(configs, ahead)]


def _decode_configs(problem: AttentionProblem, arch: Arch) -> list[Config]:
    max_splits = min(_MAX_SPLITS, WORKSPACE_LIMIT // (4 * problem.rows * (problem.v.shape[3] + 2)))
    if problem.grad or problem.queries > MAX_DECODE_QUERIES or not max_splits:
        return []
    configs = []
    for waves, tile in product((1, 2), tiles_for(problem, arch, "decode")):
        blocks = prod(problem.k.shape[:2]) * cdiv(problem.queries * problem.group, tile.block_m)
        filling = max(1, min(max_splits, waves * arch.num_sms * tile.blocks_per_sm // blocks))
        steps = cdiv(problem.keys, tile.block_n)
        num_splits = filling if steps > _MAX_UNSPLIT_STEPS else 1
        configs.append(Config((tile,), cdiv(steps, cdiv(steps, num_splits))))
    return list(dict.fromkeys(configs))


def _backward_configs(problem: AttentionProblem, arch: Arch) -> list[Config]:
    (dq_tile, *others), dkv_tiles = (tiles_for(problem, arch, k) for k in ("dq", "dk_dv"))
    pairs = [(dq_tile, tile) for tile in dkv_tiles] + [(tile, dkv_tiles[0]) for tile in others]
    # The dk_dv kernel reads LSE and delta unmasked, and they are padded only to the dq tile.
    pairs = [(dq, dkv) for dq, dkv in pairs if dq.block_m >= dkv.block_m]
    if not problem.dmask:
        return [Config(pair) for pair in pairs]
    tile = tiles_for(problem, arch, "dmask")[0]
    blocks, repeats = map(prod, _mask_counts(problem, problem.dmask, tile))
    num_splits = min(repeats // 4, 4 * arch.num_sms // blocks)
    num_splits = num_splits if num_splits >= MIN_DMASK_SPLITS and problem.dmask.shape[3] > 1 else 1
    return [Config((*pair, tile), num_splits) for pair in pairs]


def _dense(slot: int, *shape: int) -> View:
    return make_view(slot, "fp32", shape, dense_strides(shape, False))


def _num_slices(tile: Tile, *views: View) -> int:
    return max(cdiv(v.shape[3], sum(subtile_sizes(v.shape[3], tile.block_d))) for v in views)


def _order(*counts: int) -> tuple[Divisor, ...]:
    return tuple([divisor(count) for count in counts])


def _num_xcds(problem: AttentionProblem, arch: Arch) -> Const:
    """Causal tiles differ in length, so the XCD remap is used only if each gets whole heads."""
    return Const(1 if problem.causal and problem.k.shape[1] % arch.num_xcds else arch.num_xcds)


def _add_forward(
    recipe: Recipe, problem: AttentionProblem, arch: Arch, tile: Tile, num_splits: int
) -> None:
    """`num_splits` is 0 except in decoding. With one split, the combine kernel gets an empty grid:
    it is compiled all the same, because a longer KV cache will need it."""
    batch, heads, queries, head_dim = problem.out.shape
    counts = (_num_slices(tile, problem.v), 1, cdiv(queries, tile.block_m), heads)
    partial = partials = stats = None
    if num_splits:
        rows = queries * problem.group
        counts = (counts[0], num_splits, cdiv(rows, tile.block_m), problem.k.shape[1])
        partial = _dense(PARTIALS, *problem.out.shape)
        partials = stacked(partial, num_splits)
        stats = _dense(ROW_SCRATCH, num_splits, 2, problem.rows)
        if num_splits > 1:
            recipe.reserve(partials)
            recipe.reserve(stats)
        else:  # never read or written, so any address will do
            partials, stats = partials._replace(slot=STATS), stats._replace(slot=STATS)
    recipe.launch(
        _FORWARD + "stridewise_attention_forward",
        batch * prod(counts),
        launch_options(arch, tile),
        **inputs(problem, tile.block_d, packed=num_splits > 0),
        p_out=problem.out,
        p_stats=problem.stats,
        out=layout(problem.out, tile.block_d, num_splits > 0),
        p_partials=partials,
        p_partial_stats=stats,
        partial=partial and layout(partial, tile.block_d, dynamic_stride=True),
        order=_order(*counts),
        split_keys=Int(cdiv(problem.keys, tile.block_n * counts[1]) * tile.block_n, "i32", 16),
        **block_sizes(tile),
        NUM_XCDS=_num_xcds(problem, arch),
    )
    if num_splits:
        slices = cdiv(head_dim, _COMBINE_BLOCK_D)
        recipe.launch(
            _FORWARD + "stridewise_attention_combine_splits",
            problem.rows * slices if num_splits > 1 else 0,
            {"num_warps": 2},
            p_partials=partials,
            p_partial_stats=stats,
            p_out=problem.out,
            p_stats=problem.stats,
            out=layout(problem.out, dynamic_stride=True),
            rules=scoring(problem),
            order=_order(slices, queries, heads),
            num_splits=num_splits,
            MAX_SPLITS=Const(_MAX_SPLITS),
            BLOCK_D=Const(_COMBINE_BLOCK_D),
        )


def _lse_delta(problem: AttentionProblem, dq_tile: Tile) -> View:
    """What the dq kernel saves for the others: each row's LSE, in two terms, and its delta."""
    padded = cdiv(problem.queries, dq_tile.block_m) * dq_tile.block_m
    return _dense(ROW_SCRATCH, prod(problem.q.shape[:2]), 3, padded)


def _backward_inputs(problem: AttentionProblem, tile: Tile, lse_delta: View) -> dict[str, object]:
    return {
        **inputs(problem, tile.block_d),
        "p_grad": problem.grad,
        "p_lse_delta": lse_delta,
        "padded": Int(lse_delta.shape[2], "i32", 16),
        "grad": problem.grad and layout(problem.grad, tile.block_d),
    }


def _add_backward(
    recipe: Recipe, problem: AttentionProblem, arch: Arch, dq_tile: Tile, dkv_tile: Tile
) -> None:
    (batch, heads, queries, _), (_, key_heads, keys, _) = problem.q.shape, problem.k.shape
    recipe.reserve(lse_delta := _lse_delta(problem, dq_tile))
    counts = (_num_slices(dq_tile, problem.q), cdiv(queries, dq_tile.block_m), heads)
    recipe.launch(
        _BACKWARD + "stridewise_attention_backward_dq",
        batch * prod(counts),
        launch_options(arch, dq_tile),
        **_backward_inputs(problem, dq_tile, lse_delta),
        p_stats=problem.stats,
        p_out=problem.out,
        p_dq=problem.dq,
        out=layout(problem.out),
        dq=problem.dq and layout(problem.dq, dq_tile.block_d),
        order=_order(*counts),
        **block_sizes(dq_tile),
        NUM_XCDS=_num_xcds(problem, arch),
    )
    counts = (_num_slices(dkv_tile, problem.k, problem.v), cdiv(keys, dkv_tile.block_n), key_heads)
    recipe.launch(
        _BACKWARD + "stridewise_attention_backward_dk_dv",
        batch * prod(counts),
        launch_options(arch, dkv_tile),
        **_backward_inputs(problem, dkv_tile, lse_delta),
        p_dk=problem.dk,
        p_dv=problem.dv,
        dk=problem.dk and layout(problem.dk, dkv_tile.block_d),
        dv=problem.dv and layout(problem.dv, dkv_tile.block_d),
        order=_order(*counts),
        **block_sizes(dkv_tile),
        NUM_XCDS=_num_xcds(problem, arch),
    )


def _mask_counts(problem: AttentionProblem, dmask: View, tile: Tile) -> tuple[list[int], list[int]]:
    """Tiles of keys, tiles of queries, heads and batches: the gradient's own, and those summed."""
    batch, heads, queries, _ = problem.q.shape
    counts = (cdiv(problem.keys, tile.block_n), cdiv(queries, tile.block_m), heads, batch)
    own = [count if size > 1 else 1 for count, size in zip(counts, dmask.shape[::-1], strict=True)]
    return own, [count // kept for count, kept in zip(counts, own, strict=True)]


def _add_dmask(
    recipe: Recipe,
    problem: AttentionProblem,
    dmask: View,
    arch: Arch,
    tiles: Sequence[Tile],
    num_splits: int,
) -> None:
    dq_tile, _, tile = tiles
    own, repeats = _mask_counts(problem, dmask, tile)
    partial = _dense(PARTIALS, prod(dmask.shape[:3]), dmask.shape[3])
    recipe.launch(
        _BACKWARD + "stridewise_attention_backward_dmask",
        prod(own) * num_splits,
        launch_options(arch, tile),
        **_backward_inputs(problem, tile, _lse_delta(problem, dq_tile)),
        p_dmask=stacked(partial, num_splits) if num_splits > 1 else dmask,
        order=_order(*own),
        repeats=_order(*repeats[:3]),
        count=prod(repeats),
        split_steps=cdiv(prod(repeats), num_splits),
        **block_sizes(tile),
        ONE_QUERY=dmask.shape[2] == 1,
        ONE_KEY=dmask.shape[3] == 1,
    )
    if num_splits > 1:
        recipe.reserve(partial, num_splits)
        target = partial._replace(slot=dmask.slot, dtype=dmask.dtype)
        add_repack(recipe, arch, partial, target, num_splits=num_splits)
