"""The patch solver: where windows tile the input, each direction is one plain GEMM.

In fprop and dgrad a tile is `block_m` patches by `block_n` columns of the result. In wgrad it is
`block_n` channels of y by `block_m` elements of a patch.
"""

from __future__ import annotations

import functools
from math import prod

from stridewise.core.recipe import Const, Recipe
from stridewise.core.view import View, cdiv, make_view
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Work
from stridewise.ops.common.options import launch_options
from stridewise.ops.conv.common.split_k import add_split_k_reduction, into_splits
from stridewise.ops.conv.configs import Tile, tiles_for
from stridewise.ops.conv.problem import FORWARD, INPUT_GRAD, PACKED_W, WEIGHT_GRAD, ConvProblem
from stridewise.ops.conv.solvers.interface import Choices, MayWin, matrix_unsupported_reason
from stridewise.ops.gemm import product
from stridewise.ops.gemm.product import Walks, walk_of, walks_of
from stridewise.ops.layout.repack import add_repack

NAME = "patch"

_FEW = 16  # with more channels, a tap alone fills the dense solvers' tiles


def suits(problem: ConvProblem) -> bool:
    _, channels, *taps = problem.w.shape
    if channels > _FEW or problem.groups > 1 or problem.taps == 1 or any(problem.padding):
        return False
    sizes = zip(problem.x.shape[2:], problem.y.shape[2:], taps, *problem[4:7:2], strict=True)
    exact = problem.direction == INPUT_GRAD  # dgrad must write every element of x
    return all(
        (k == 1 or dilation == 1)
        and (n == 1 or stride == k)
        and (n * k == size if exact else n * k <= size)
        for size, n, k, stride, dilation in sizes
    )


def _term_dims(problem: ConvProblem) -> list[int]:
    """The dimensions within a patch, in the order of x's memory."""
    return sorted(range(1, len(problem.x.shape)), key=lambda dim: -problem.x.strides[dim])


def _filter(problem: ConvProblem) -> View:
    """The weights that fprop or dgrad reads: a copy, if their memory order is not that of x."""
    w, strides, stride = problem.w, [0] * len(problem.w.shape), 1
    for dim in (*_term_dims(problem)[::-1], 0):
        strides[dim], stride = stride, stride * w.shape[dim]
    copy = make_view(PACKED_W, w.dtype, w.shape, strides)
    return (
        w if problem.direction == WEIGHT_GRAD or (w.aligned and w.strides == copy.strides) else copy
    )


@functools.lru_cache(64)
def _operands(problem: ConvProblem) -> tuple[tuple[View, Walks], ...]:
    """The GEMM's A, B and result."""
    x, w, y, dims = problem.x, _filter(problem), problem.y, _term_dims(problem)
    counts, steps = (y.shape[0], *y.shape[2:]), (1, *problem.stride)
    x_strides = [s * step for s, step in zip((x.strides[0], *x.strides[2:]), steps, strict=True)]
    x_patches = list(zip(counts, x_strides, strict=True))
    y_patches = list(zip(counts, (y.strides[0], *y.strides[2:]), strict=True))
    x_terms, w_terms = ([(w.shape[dim], view.strides[dim]) for dim in dims] for view in (x, w))
    y_outs, w_outs = [(y.shape[1], y.strides[1])], [(w.shape[0], w.strides[0])]
    if problem.direction == FORWARD:
        operands = (x, x_patches, x_terms), (w, w_terms, w_outs), (y, y_patches, y_outs)
    elif problem.direction == INPUT_GRAD:
        operands = (y, y_patches, y_outs), (w, w_outs, w_terms), (x, x_patches, x_terms)
    else:
        operands = (y, y_outs, y_patches), (x, x_patches, x_terms), (w, w_outs, w_terms)
    return tuple([(operand[0], walks_of(*operand)) for operand in operands])


def _extents(problem: ConvProblem, tile: Tile) -> tuple[tuple[int, int], ...]:
    """The GEMM's M, N and K, each with the tile's size along it."""
    outs, terms = problem.w.shape[0], prod(problem.w.shape[1:])
    patches = prod(problem.y.shape) // outs
    if problem.direction == WEIGHT_GRAD:
        return (outs, tile.block_n), (terms, tile.block_m), (patches, tile.block_k)
    columns, gemm_k = (outs, terms) if problem.direction == FORWARD else (terms, outs)
    return (patches, tile.block_m), (columns, tile.block_n), (gemm_k, tile.block_k)


def choices(problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices | str:
    if unsupported_reason := matrix_unsupported_reason(problem):
        return unsupported_reason
    if not suits(problem):
        return "the windows do not tile the input"
    is_wgrad, item, options = problem.direction == WEIGHT_GRAD, problem.y.item_bytes, []
    *loads, stores = [
        (view.vector_width / walks.vector_width - 1) / 3 for view, walks in _operands(problem)
    ]
    for tile, cost in tiles_for(arch, NAME, problem.kernel):
        rows, columns, steps = (cdiv(*extent) for extent in _extents(problem, tile))
        shared = (tile.block_n + tile.block_m) * tile.block_k * item * tile.num_stages
        if shared <= arch.shared_bytes and rows * columns < 1 << 30:
            split_bytes = 4 * prod(problem.w.shape) * is_wgrad
            slowdown = 6.0 if problem.tf32 else 1.0
            stored = stores / 2 * problem.result.nbytes
            work = Work(
                rows * columns,
                steps,
                problem.nbytes,
                sum(loads),
                slowdown,
                split_bytes,
                False,
                stored,
            )
            options.append((tile, cost, work))
    return options


def build(recipe: Recipe, problem: ConvProblem, arch: Arch, tile: Tile, num_splits: int) -> None:
    if (weights := _filter(problem)) is not problem.w:
        recipe.reserve(weights)
        add_repack(recipe, arch, problem.w, weights)
    inner, p_result, split_stride = into_splits(recipe, problem, num_splits)
    (p_a, left), (p_b, right), (_, result) = _operands(inner)
    extents, epilogue = _extents(problem, tile), problem.epilogue
    rows, columns, steps = (cdiv(*extent) for extent in extents)
    bias = None
    if epilogue.bias:
        dims = _term_dims(problem) if problem.direction == INPUT_GRAD else [0]
        channels = int(problem.direction == INPUT_GRAD)
        index = [(weights.shape[dim], epilogue.bias.strides[0] * (dim == channels)) for dim in dims]
        bias = walk_of(epilogue.bias, index)
    recipe.launch(
        product.KERNEL,
        rows * columns * num_splits,
        launch_options(arch, tile),
        p_a=p_a,
        p_b=p_b,
        left=left,
        right=right,
        p_result=p_result,
        p_bias=epilogue.bias,
        p_residual=epilogue.residual,
        order=product.order_of(rows, columns, num_splits),
        batch=None,
        result=result,
        residual=epilogue.residual and result,
        bias=bias,
        fused=epilogue.fused,
        steps=steps,
        split_steps=cdiv(steps, num_splits),
        split_stride=split_stride,
        BLOCK_M=Const(extents[0][1]),
        BLOCK_N=Const(extents[1][1]),
        BLOCK_K=Const(tile.block_k),
        TF32=problem.tf32,
        NUM_XCDS=Const(arch.num_xcds),
    )
    add_split_k_reduction(recipe, problem, arch, num_splits)
