"""The portable solver: `gemm_kernel.py`, which reads any strides in place."""

from __future__ import annotations

from collections.abc import Iterator

from stridewise.core.recipe import Const, Recipe
from stridewise.core.view import VECTOR_BYTES, View
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Cost, Work
from stridewise.ops.common.options import block_sizes, launch_options
from stridewise.ops.common.walks import vector_width_of
from stridewise.ops.gemm import product
from stridewise.ops.gemm.configs import Tile, counts, tiles_for, traffic
from stridewise.ops.gemm.launches import add_split_k_reduction, common_arguments, matrix
from stridewise.ops.gemm.problem import GemmProblem

NAME = "pointer"
MAX_GEMV_M = 8  # the largest M that may use GEMV tiles, which have block_m = 1

# How much slower a K step is, by the bytes in one load of an operand.
_SLOWDOWN = {2: 3.0, 4: 1.6, 8: 1.2, VECTOR_BYTES: 1.0}
_MAX_SCALARS = 32  # the most scalar loads in a step that fit in a thread's registers


def access_bytes(view: View) -> int:
    vector_width = max(vector_width_of(view, view.strides[dim], view.shape[dim]) for dim in (1, 2))
    return vector_width * view.item_bytes


def fits_gemv(problem: GemmProblem) -> bool:
    """Whether GEMV tiles fit, as in decoding: a few tokens times a weight. A and B must be
    vectorised along K, and nothing along M, which a tile of one row could not do."""
    a, b, residual = problem.a, problem.b, problem.epilogue.residual
    pairs = ((a, 2), (b, 1))
    along_k = all(vector_width_of(v, v.strides[k], v.shape[k]) == v.vector_width for v, k in pairs)
    along_m = any(view and view.strides[1] == 1 for view in (a, residual, problem.result))
    return a.shape[1] <= MAX_GEMV_M and along_k and not along_m


def choices(problem: GemmProblem, arch: Arch) -> Iterator[tuple[Tile, Cost, Work]]:
    a, b, result = map(access_bytes, (problem.a, problem.b, problem.result))
    item, nbytes = problem.result.item_bytes, traffic(problem, arch)
    store_bytes = problem.result.nbytes * (_SLOWDOWN[result] - 1) / 2
    split_bytes = problem.result.nbytes * 4 // item
    if fits_gemv(problem):
        for tile, cost in tiles_for(arch, NAME, "row"):
            yield tile, cost, Work(*counts(problem, tile), nbytes, 0, 1, split_bytes)
    tiles = tiles_for(arch, NAME, problem.precision).entries
    smallest, _ = tiles[-1]
    for tile, cost in tiles:
        scalars = (tile.block_m * (a == item) + tile.block_n * (b == item)) * tile.block_k
        would_spill = scalars > _MAX_SCALARS * tile.num_warps * arch.warp_size
        if not would_spill or tile == smallest or arch.platform == "interpreter":
            sizes, slowdown = counts(problem, tile), _SLOWDOWN[a] + _SLOWDOWN[b] - 1
            yield tile, cost, Work(*sizes, nbytes, 0, slowdown, split_bytes, False, store_bytes)


def build(recipe: Recipe, problem: GemmProblem, arch: Arch, tile: Tile, num_splits: int) -> None:
    recipe.launch(
        product.KERNEL,
        counts(problem, tile)[0] * num_splits,
        launch_options(arch, tile),
        p_a=problem.a,
        p_b=problem.b,
        left=matrix(problem.a),
        right=matrix(problem.b),
        **common_arguments(problem, arch, tile, num_splits),
        **block_sizes(tile),
        TF32=problem.tf32,
        NUM_XCDS=Const(arch.num_xcds),
    )
    add_split_k_reduction(recipe, problem, arch, num_splits)
