"""The Hopper solver: `hopper_kernel.py`, after a padded copy of an operand that TMA cannot read."""

from __future__ import annotations

from collections.abc import Iterator

from stridewise.core.errors import require
from stridewise.core.recipe import Const, Recipe, TensorMap
from stridewise.core.view import View
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Cost, Work
from stridewise.ops.common.options import pipeline_options
from stridewise.ops.common.tma import addressable, tensor_map, writable
from stridewise.ops.gemm.configs import Tile, counts, tiles_for, traffic
from stridewise.ops.gemm.launches import add_split_k_reduction, common_arguments, transposed
from stridewise.ops.gemm.problem import PACKED_A, PACKED_B, GemmProblem
from stridewise.ops.layout.repack import add_repack, packed

NAME = "hopper"

_SUBTILE_N = 64  # the epilogue stores the accumulator this many columns at a time
_PACKING_PASSES = 3.0  # a padded copy, with its scalar loads, costs this many reads of the operand


def _row_major(view: View) -> tuple[View, bool]:
    """The operand with its contiguous dimension last and no expanded batch, and whether it had to
    be transposed for that."""
    require(0 not in view.strides[1:] or 1 in view.shape[1:], "TMA cannot read an expanded matrix")
    require(1 in view.strides[1:], "an operand has no contiguous dimension")
    view = view if view.strides[0] else view._replace(shape=(1, *view.shape[1:]))
    return (view, False) if view.strides[2] == 1 else (transposed(view), True)


def choices(problem: GemmProblem, arch: Arch) -> Iterator[tuple[Tile, Cost, Work]]:
    require(arch.generation == "hopper", "it needs a Hopper GPU")
    require(problem.precision != "fp32", "the tensor cores cannot read these fp32 operands")
    (a, trans_a), (b, trans_b) = _row_major(problem.a), _row_major(problem.b)
    require(not problem.tf32 or (trans_b and not trans_a), "TF32 operands need K contiguous")
    require(max(problem.sizes) < 1 << 30, "a size is too large for TMA's 32-bit coordinates")
    repack_us = sum(
        arch.profile.split_k_launch_us + _PACKING_PASSES * view.nbytes / arch.dram_bytes_per_us
        for view in (a, b)
        if not addressable(view, 2)
    )
    result, nbytes = problem.result, traffic(problem, arch)
    store_bytes = 0 if writable(result, 2) else result.nbytes
    split_bytes = result.nbytes * 4 // result.item_bytes
    for tile, cost in tiles_for(arch, NAME, problem.precision):
        work = Work(*counts(problem, tile), nbytes, 0, 1, split_bytes, False, store_bytes)
        yield tile, cost._replace(launch=cost.launch + repack_us), work


def _tensor_map(view: View, rows: int, columns: int, tf32: bool = False) -> TensorMap:
    return tensor_map(view, view.shape[::-1], view.strides[::-1], (rows, 1), columns, tf32)


def _operand_map(
    recipe: Recipe, arch: Arch, view: View, slot: int, rows: int, columns: int, tf32: bool
) -> tuple[TensorMap, bool]:
    view, is_transposed = _row_major(view)
    if not addressable(view, 2):
        copy = packed(transposed(view), slot)
        recipe.reserve(copy)
        recipe.copies += 1
        add_repack(recipe, arch, transposed(view), copy)
        view = transposed(copy)
    rows, columns = (columns, rows) if is_transposed else (rows, columns)
    return _tensor_map(view, rows, columns, tf32), is_transposed


def build(recipe: Recipe, problem: GemmProblem, arch: Arch, tile: Tile, num_splits: int) -> None:
    result, tf32 = problem.result, problem.tf32
    t_a, trans_a = _operand_map(recipe, arch, problem.a, PACKED_A, tile.block_m, tile.block_k, tf32)
    t_b, trans_b = _operand_map(recipe, arch, problem.b, PACKED_B, tile.block_k, tile.block_n, tf32)
    tiles = counts(problem, tile)[0] * num_splits
    uses_tma_store = num_splits == 1 and writable(result, 2)
    recipe.launch(
        "stridewise.ops.gemm.hopper_kernel:stridewise_gemm_hopper",
        min(tiles, arch.num_sms * tile.blocks_per_sm),
        pipeline_options(tile),
        t_a=t_a,
        t_b=t_b,
        t_result=_tensor_map(result, tile.block_m, _SUBTILE_N) if uses_tma_store else None,
        **common_arguments(problem, arch, tile, num_splits),
        tiles=tiles,
        STAGES=Const(tile.num_stages),
        STORE_BUFFERS=Const(tile.store_buffers),
        TRANS_A=trans_a,
        TRANS_B=trans_b,
    )
    add_split_k_reduction(recipe, problem, arch, num_splits)
