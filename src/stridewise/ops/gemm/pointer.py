"""The portable solver: `product_kernel.py`, which reads any strides in place."""

from __future__ import annotations

from collections.abc import Iterator

from stridewise.core.recipe import Const, Recipe
from stridewise.core.view import VECTOR_BYTES, View
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Cost, Work
from stridewise.ops.common.options import launch_options
from stridewise.ops.common.walks import vector_width_of
from stridewise.ops.gemm import product
from stridewise.ops.gemm.configs import Tile, counts, tiles_for
from stridewise.ops.gemm.launches import add_split_k_reduction, common_arguments, matrix
from stridewise.ops.gemm.problem import GemmProblem

NAME = "pointer"
MAX_ROWS = 8  # for which each row may have tiles of its own

# How much slower a step is for an operand that is read so many bytes at a time.
_DRAG = {2: 3.0, 4: 1.6, 8: 1.2, VECTOR_BYTES: 1.0}
_MAX_SCALARS = 32  # loads of single elements that a thread has the registers for


def access_bytes(view: View) -> int:
    vector_width = max(vector_width_of(view, view.strides[dim], view.shape[dim]) for dim in (1, 2))
    return vector_width * view.item_bytes


def is_few_rows(problem: GemmProblem) -> bool:
    """As in decoding: a few tokens, times a weight. Both are read in vectors along the sum, and
    nothing in vectors across the rows, which a tile of one row could not do."""
    left, right, residual = problem.left, problem.right, problem.epilogue.residual
    pairs = ((left, 2), (right, 1))
    return (
        left.shape[1] <= MAX_ROWS
        and all(
            vector_width_of(v, v.strides[dim], v.shape[dim]) == v.vector_width for v, dim in pairs
        )
        and not any(view and view.strides[1] == 1 for view in (left, residual, problem.result))
    )


def choices(problem: GemmProblem, arch: Arch) -> Iterator[tuple[Tile, Cost, Work]]:
    left, right, result = map(access_bytes, problem[:3])
    item, nbytes = problem.result.item_bytes, problem.nbytes
    stored = problem.result.nbytes * (_DRAG[result] - 1) / 2
    split_bytes = problem.result.nbytes * 4 // item
    if is_few_rows(problem):
        for tile, cost in tiles_for(arch.generation, NAME, "row"):
            yield tile, cost, Work(*counts(problem, tile), nbytes, 0, 1, split_bytes)
    tiles = tiles_for(arch.generation, NAME, problem.precision)
    for tile, cost in tiles:
        scalars = (tile.rows * (left == item) + tile.columns * (right == item)) * tile.depth
        crowded = scalars > _MAX_SCALARS * tile.warps * arch.warp_size
        if not crowded or tile == tiles[-1][0] or arch.platform == "interpreter":
            slowdown = _DRAG[left] + _DRAG[right] - 1
            yield (
                tile,
                cost,
                Work(*counts(problem, tile), nbytes, 0, slowdown, split_bytes, False, stored),
            )


def build(recipe: Recipe, problem: GemmProblem, arch: Arch, tile: Tile, num_splits: int) -> None:
    recipe.launch(
        product.KERNEL,
        counts(problem, tile)[0] * num_splits,
        launch_options(arch, tile),
        p_left=problem.left,
        p_right=problem.right,
        left=matrix(problem.left),
        right=matrix(problem.right),
        **common_arguments(problem, arch, tile, num_splits),
        BM=Const(tile.rows),
        BN=Const(tile.columns),
        BK=Const(tile.depth),
        TF32=problem.tf32,
        NUM_XCDS=Const(arch.num_xcds),
    )
    add_split_k_reduction(recipe, problem, arch, num_splits)
