"""The portable solver: `product_kernel.py`, which reads any strides in place."""

from __future__ import annotations

from collections.abc import Iterator

from stridewise.ops.gemm import product
from stridewise.ops.gemm.launches import add_finish, common_arguments, matrix
from stridewise.ops.gemm.problem import GemmProblem
from stridewise.ops.gemm.tiles import Tile, counts, tiles_for
from stridewise.ops.shared.costs import Cost, Work
from stridewise.ops.shared.options import launch_options
from stridewise.ops.shared.walks import vector_lanes
from stridewise.runtime.arch import Arch
from stridewise.runtime.recipe import Const, Recipe
from stridewise.runtime.view import VECTOR_BYTES, View

NAME = "pointer"
MOST_ROWS = 8  # for which each row may have tiles of its own

# How much slower a step is for an operand that is read so many bytes at a time.
_DRAG = {2: 3.0, 4: 1.6, 8: 1.2, VECTOR_BYTES: 1.0}
_MOST_SCALARS = 32  # loads of single elements that a thread has the registers for


def access_bytes(view: View) -> int:
    lanes = max(vector_lanes(view, view.strides[dim], view.shape[dim]) for dim in (1, 2))
    return lanes * view.item_bytes


def is_few_rows(problem: GemmProblem) -> bool:
    """As in decoding: a few tokens, times a weight. Both are read in vectors along the sum, and
    nothing in vectors across the rows, which a tile of one row could not do."""
    left, right, residual = problem.left, problem.right, problem.epilogue.residual
    pairs = ((left, 2), (right, 1))
    return (
        left.shape[1] <= MOST_ROWS
        and all(vector_lanes(v, v.strides[dim], v.shape[dim]) == v.lanes for v, dim in pairs)
        and not any(view and view.strides[1] == 1 for view in (left, residual, problem.result))
    )


def choices(problem: GemmProblem, arch: Arch) -> Iterator[tuple[Tile, Cost, Work]]:
    left, right, result = map(access_bytes, problem[:3])
    item, nbytes = problem.result.item_bytes, problem.nbytes
    stored = problem.result.nbytes * (_DRAG[result] - 1) / 2
    part_bytes = problem.result.nbytes * 4 // item
    if is_few_rows(problem):
        for tile, cost in tiles_for(arch.generation, NAME, "row"):
            yield tile, cost, Work(*counts(problem, tile), nbytes, 0, 1, part_bytes)
    tiles = tiles_for(arch.generation, NAME, problem.precision)
    for tile, cost in tiles:
        scalars = (tile.rows * (left == item) + tile.columns * (right == item)) * tile.depth
        crowded = scalars > _MOST_SCALARS * tile.warps * arch.wave
        if not crowded or tile == tiles[-1][0] or arch.platform == "interpreter":
            drag = _DRAG[left] + _DRAG[right] - 1
            yield (
                tile,
                cost,
                Work(*counts(problem, tile), nbytes, 0, drag, part_bytes, False, stored),
            )


def build(recipe: Recipe, problem: GemmProblem, arch: Arch, tile: Tile, parts: int) -> None:
    recipe.launch(
        product.KERNEL,
        counts(problem, tile)[0] * parts,
        launch_options(arch, tile),
        p_left=problem.left,
        p_right=problem.right,
        left=matrix(problem.left),
        right=matrix(problem.right),
        **common_arguments(problem, arch, tile, parts),
        BM=Const(tile.rows),
        BN=Const(tile.columns),
        BK=Const(tile.depth),
        TF32=problem.tf32,
        DIES=Const(arch.dies),
    )
    add_finish(recipe, problem, arch, parts)
