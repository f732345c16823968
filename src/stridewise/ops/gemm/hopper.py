"""The Hopper solver: `hopper_kernel.py`, after a padded copy of a factor that TMA cannot read."""

from __future__ import annotations

from collections.abc import Iterator

from stridewise.core.recipe import Const, Recipe, TensorMap
from stridewise.core.view import View
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import MEMORY_BYTES, SPLIT_K_REDUCTION_US, Cost, Work
from stridewise.ops.common.options import pipeline_options
from stridewise.ops.common.tma import WIDEST_SWIZZLE, addressable, writable
from stridewise.ops.gemm.configs import Tile, counts, tiles_for
from stridewise.ops.gemm.launches import add_split_k_reduction, common_arguments, transposed
from stridewise.ops.gemm.problem import PACKED_LEFT, PACKED_RIGHT, GemmProblem
from stridewise.ops.layout.repack import add_repack, packed

NAME = "hopper"

_SLICE = 64  # columns of the accumulator that leave at once
_PACKING_PASSES = 3.0  # a copy that reads single elements, against reading the factor once


def _stored(view: View) -> tuple[View, bool] | None:
    """A factor with its contiguous dimension last and no expanded batch, and whether that
    transposed it."""
    if 0 in view.strides[1:] and 1 not in view.shape[1:]:
        return None
    view = view if view.strides[0] else view._replace(shape=(1, *view.shape[1:]))
    if view.strides[2] == 1:
        return view, False
    return (transposed(view), True) if view.strides[1] == 1 else None


def choices(problem: GemmProblem, arch: Arch) -> Iterator[tuple[Tile, Cost, Work]]:
    tiles = tiles_for(arch.generation, NAME, problem.precision)
    if not (tiles and (left := _stored(problem.left)) and (right := _stored(problem.right))):
        return
    # The matrix units cannot transpose TF32, and TMA's coordinates have 32 bits.
    if (problem.tf32 and (left[1] or not right[1])) or max(problem.sizes) >= 1 << 30:
        return
    repack_us = sum(
        SPLIT_K_REDUCTION_US + _PACKING_PASSES * view.nbytes / (MEMORY_BYTES * arch.num_sms)
        for view, _ in (left, right)
        if not addressable(view, 2)
    )
    result, nbytes = problem.result, problem.nbytes
    stored = 0 if writable(result, 2) else result.nbytes
    split_bytes = result.nbytes * 4 // result.item_bytes
    for tile, cost in tiles:
        work = Work(*counts(problem, tile), nbytes, 0, 1, split_bytes, False, stored)
        yield tile, cost._replace(launch=cost.launch + repack_us), work


def _map(view: View, rows: int, columns: int, tf32: bool = False) -> TensorMap:
    swizzle = min(WIDEST_SWIZZLE, columns * view.item_bytes)
    box = (swizzle // view.item_bytes, rows, 1)
    sizes, strides = view.shape[::-1], view.strides[::-1]
    return TensorMap(
        view.slot, view.dtype, sizes, strides, box, (1, 1, 1), rows, columns, swizzle, tf32
    )


def _factor(
    recipe: Recipe, arch: Arch, view: View, slot: int, rows: int, columns: int, tf32: bool
) -> tuple[TensorMap, bool]:
    view, flipped = _stored(view)  # type: ignore[misc]
    if not addressable(view, 2):
        copy = packed(transposed(view), slot)
        recipe.reserve(copy)
        recipe.copies += 1
        add_repack(recipe, arch, transposed(view), copy)
        view = transposed(copy)
    return _map(view, *((columns, rows) if flipped else (rows, columns)), tf32), flipped


def build(recipe: Recipe, problem: GemmProblem, arch: Arch, tile: Tile, num_splits: int) -> None:
    (rows, columns, depth), result, tf32 = tile[:3], problem.result, problem.tf32
    t_left, flip_left = _factor(recipe, arch, problem.left, PACKED_LEFT, rows, depth, tf32)
    t_right, flip_right = _factor(recipe, arch, problem.right, PACKED_RIGHT, depth, columns, tf32)
    tiles = counts(problem, tile)[0] * num_splits
    recipe.launch(
        "stridewise.ops.gemm.hopper_kernel:stridewise_gemm_hopper",
        min(tiles, arch.num_sms * tile.blocks_per_sm),
        pipeline_options(tile),
        t_left=t_left,
        t_right=t_right,
        t_result=_map(result, rows, _SLICE) if num_splits == 1 and writable(result, 2) else None,
        **common_arguments(problem, arch, tile, num_splits),
        tiles=tiles,
        STAGES=Const(tile.stages),
        BUFFERS=Const(tile.buffers),
        FLIP_LEFT=flip_left,
        FLIP_RIGHT=flip_right,
    )
    add_split_k_reduction(recipe, problem, arch, num_splits)
