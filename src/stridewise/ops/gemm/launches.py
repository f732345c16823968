"""What both solvers' launches have in common."""

from __future__ import annotations

from math import gcd
from typing import Any

from stridewise.ops.gemm.problem import PARTS, GemmProblem
from stridewise.ops.gemm.product import Batch, Walks, walk_of, walks_of
from stridewise.ops.gemm.tiles import Tile, counts, tile_order
from stridewise.ops.layout.repack import add_repack, stacked
from stridewise.ops.shared.epilogue import PLAIN
from stridewise.runtime.arch import Arch
from stridewise.runtime.recipe import Int, Recipe
from stridewise.runtime.view import View, cdiv


def transposed(view: View) -> View:
    (batch, rows, columns), (batch_stride, row_stride, column_stride) = view.shape, view.strides
    shape, strides = (batch, columns, rows), (batch_stride, column_stride, row_stride)
    return view._replace(shape=shape, strides=strides)


def matrix(view: View) -> Walks:
    _, rows, columns = zip(view.shape, view.strides, strict=True)
    return walks_of(view, [rows], [columns])


def _batch_stride(view: View | None) -> Int:
    stride = view.strides[0] if view else 0
    return Int(stride, "i64", gcd(stride, view.lanes if view else 1))


def _part(problem: GemmProblem) -> View:
    return problem.result._replace(slot=PARTS, dtype="fp32")


def common_arguments(problem: GemmProblem, arch: Arch, tile: Tile, parts: int) -> dict[str, Any]:
    """A sum that is cut into parts is written in fp32, and `add_finish` applies the epilogue."""
    result, epilogue = (_part(problem), PLAIN) if parts > 1 else (problem.result, problem.epilogue)
    (bias, residual, _, _), steps = epilogue, counts(problem, tile)[1]
    part_stride = result.span * (parts > 1)
    strides = map(_batch_stride, (problem.left, problem.right, result, residual))
    return {
        "p_result": stacked(result, parts) if parts > 1 else result,
        "p_bias": bias,
        "p_residual": residual,
        "order": tile_order(problem, arch, tile, parts),
        "batch": Batch._make([*strides, problem.scale]),
        "result": matrix(result),
        "residual": residual and matrix(residual),
        "bias": bias and walk_of(bias, [(bias.shape[0], bias.strides[0])]),
        "fused": epilogue.fused,
        "steps": steps,
        "part_steps": cdiv(steps, parts),
        "part_stride": Int(part_stride, "i32", gcd(part_stride, result.lanes)),
    }


def add_finish(recipe: Recipe, problem: GemmProblem, arch: Arch, parts: int) -> None:
    if parts > 1:
        part, residual = _part(problem), problem.epilogue.residual
        epilogue = problem.epilogue._replace(residual=residual and transposed(residual))
        recipe.reserve(part, parts)
        add_repack(recipe, arch, transposed(part), transposed(problem.result), epilogue, parts)
