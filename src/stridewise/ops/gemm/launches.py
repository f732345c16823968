"""What both solvers' launches have in common."""

from __future__ import annotations

from math import gcd

from stridewise.core.recipe import Int, Recipe
from stridewise.core.view import View, cdiv
from stridewise.device.arch import Arch
from stridewise.ops.common.epilogue import PLAIN
from stridewise.ops.gemm.configs import Tile, counts, tile_order
from stridewise.ops.gemm.problem import PARTIALS, GemmProblem
from stridewise.ops.gemm.product import Batch, Walks, walk_of, walks_of
from stridewise.ops.layout.repack import add_repack, stacked


def transposed(view: View) -> View:
    (batch, rows, columns), (batch_stride, row_stride, column_stride) = view.shape, view.strides
    shape, strides = (batch, columns, rows), (batch_stride, column_stride, row_stride)
    return view._replace(shape=shape, strides=strides)


def matrix(view: View) -> Walks:
    _, rows, columns = zip(view.shape, view.strides, strict=True)
    return walks_of(view, [rows], [columns])


def _batch_stride(view: View | None) -> Int:
    stride = view.strides[0] if view else 0
    return Int(stride, "i64", gcd(stride, view.vector_width if view else 1))


def _partial(problem: GemmProblem) -> View:
    return problem.result._replace(slot=PARTIALS, dtype="fp32")


def common_arguments(
    problem: GemmProblem, arch: Arch, tile: Tile, num_splits: int
) -> dict[str, object]:
    """Under split-K the kernel writes fp32 partials, and the reduction applies the epilogue."""
    result, epilogue = problem.result, problem.epilogue
    if num_splits > 1:
        result, epilogue = _partial(problem), PLAIN
    bias, residual, (_, steps) = epilogue.bias, epilogue.residual, counts(problem, tile)
    split_stride = result.span * (num_splits > 1)
    strides = map(_batch_stride, (problem.a, problem.b, result, residual))
    return {
        "p_result": stacked(result, num_splits) if num_splits > 1 else result,
        "p_bias": bias,
        "p_residual": residual,
        "order": tile_order(problem, arch, tile, num_splits),
        "batch": Batch._make([*strides, problem.scale]),
        "result": matrix(result),
        "residual": residual and matrix(residual),
        "bias": bias and walk_of(bias, [(bias.shape[0], bias.strides[0])]),
        "fused": epilogue.fused,
        "steps": steps,
        "split_steps": cdiv(steps, num_splits),
        "split_stride": Int(split_stride, "i32", gcd(split_stride, result.vector_width)),
    }


def add_split_k_reduction(
    recipe: Recipe, problem: GemmProblem, arch: Arch, num_splits: int
) -> None:
    if num_splits > 1:
        partial, result = _partial(problem), transposed(problem.result)
        residual = problem.epilogue.residual
        epilogue = problem.epilogue._replace(residual=residual and transposed(residual))
        recipe.reserve(partial, num_splits)
        add_repack(recipe, arch, transposed(partial), result, epilogue, num_splits)
