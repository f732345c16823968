"""The patch solver: where windows tile the input, each direction is one plain GEMM.

In fprop and dgrad a tile is `block_m` patches by `block_n` columns of the result. In wgrad it is
`block_n` channels of y by `block_m` elements of a patch.
"""

from __future__ import annotations

import functools
from math import prod

from stridewise.core.errors import require
from stridewise.core.recipe import Const
from stridewise.core.view import View, cdiv, make_view
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Work
from stridewise.ops.conv.configs import Tile, tiles_for
from stridewise.ops.conv.problem import FORWARD, INPUT_GRAD, PACKED_W, ConvProblem
from stridewise.ops.conv.solvers import interface
from stridewise.ops.conv.solvers.interface import Choices, Launcher, MayWin, one_split
from stridewise.ops.gemm import product
from stridewise.ops.gemm.product import Walks, walk_of, walks_of

NAME = "patch"

_FEW = 16  # with more channels, a tap alone fills the dense solvers' tiles


def require_class(problem: ConvProblem, arch: Arch) -> None:
    _, channels, *taps = problem.w.shape
    thin = channels <= _FEW and problem.groups == 1 and problem.taps > 1
    require(thin, "it takes patches of a few channels")
    sizes = zip(problem.x.shape[2:], problem.y.shape[2:], taps, problem.axes, strict=True)
    for size, n, k, (stride, padding, dilation) in sizes:
        abut = not padding and (k == 1 or dilation == 1) and (n == 1 or stride == k)
        # Dgrad must write every element of x.
        covers = n * k == size if problem.direction == INPUT_GRAD else n * k <= size
        require(abut and covers, "the windows do not tile the input")


def _term_dims(problem: ConvProblem) -> list[int]:
    """The dimensions within a patch, in the order of x's memory."""
    return sorted(range(1, len(problem.x.shape)), key=lambda dim: -problem.x.strides[dim])


def _filter(problem: ConvProblem) -> View:
    """The weights that fprop or dgrad reads: a copy, if their memory order is not that of x."""
    w, strides, stride = problem.w, [0] * len(problem.w.shape), 1
    for dim in (*_term_dims(problem)[::-1], 0):
        strides[dim], stride = stride, stride * w.shape[dim]
    copy = make_view(PACKED_W, w.dtype, w.shape, strides)
    return w if problem.is_wgrad or (w.aligned and w.strides == copy.strides) else copy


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
    return tuple([(view, walks_of(view, rows, columns)) for view, rows, columns in operands])


def _extents(problem: ConvProblem, tile: Tile) -> tuple[tuple[int, int], ...]:
    """The GEMM's M, N and K, each with the tile's size along it."""
    outs, terms = problem.w.shape[0], prod(problem.w.shape[1:])
    patches = prod(problem.y.shape) // outs
    if problem.is_wgrad:
        return (outs, tile.block_n), (terms, tile.block_m), (patches, tile.block_k)
    columns, gemm_k = (outs, terms) if problem.direction == FORWARD else (terms, outs)
    return (patches, tile.block_m), (columns, tile.block_n), (gemm_k, tile.block_k)


def choices(problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices:
    interface.require_limits(problem)
    require_class(problem, arch)  # a proxy problem comes here directly
    item, split_bytes = problem.y.item_bytes, 4 * prod(problem.w.shape) * problem.is_wgrad
    *loads, stores = [
        (view.vector_width / walks.vector_width - 1) / 3 for view, walks in _operands(problem)
    ]
    slowdown, stored = 6.0 if problem.tf32 else 1.0, stores / 2 * problem.result.nbytes
    for tile, cost in tiles_for(arch, NAME, problem.kernel):
        rows, columns, steps = (cdiv(*extent) for extent in _extents(problem, tile))
        shared = (tile.block_n + tile.block_m) * tile.block_k * item * tile.num_stages
        if shared <= arch.shared_bytes and rows * columns < 1 << 30:
            work = Work(rows * columns, steps, problem.nbytes, sum(loads), slowdown, split_bytes)
            yield tile, cost, work._replace(store_bytes=stored)


def build(launcher: Launcher) -> None:
    problem, tile, num_splits = launcher.problem, launcher.tile, launcher.num_splits
    if (weights := _filter(problem)) is not problem.w:
        launcher.repack(problem.w, weights)
    p_result, split_stride = launcher.reserve_splits(num_splits)
    (p_a, left), (p_b, right), (_, result) = _operands(one_split(problem, num_splits))
    extents, epilogue = _extents(problem, tile), problem.epilogue
    rows, columns, steps = (cdiv(*extent) for extent in extents)
    bias = None
    if epilogue.bias:
        dims = _term_dims(problem) if problem.direction == INPUT_GRAD else [0]
        channels = int(problem.direction == INPUT_GRAD)
        index = [(weights.shape[dim], epilogue.bias.strides[0] * (dim == channels)) for dim in dims]
        bias = walk_of(epilogue.bias, index)
    launcher.launch(
        product.KERNEL,
        rows * columns * num_splits,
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
    )
    launcher.reduce_splits(num_splits)
