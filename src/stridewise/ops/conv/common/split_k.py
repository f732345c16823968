"""Split-K: each split writes its partial sum in fp32, and a second launch reduces them."""

from __future__ import annotations

from math import gcd

from stridewise.core.recipe import Int, Recipe
from stridewise.core.view import View
from stridewise.device.arch import Arch
from stridewise.ops.common.epilogue import PLAIN
from stridewise.ops.conv.problem import INPUT_GRAD, PARTIALS, WEIGHT_GRAD, ConvProblem
from stridewise.ops.layout.repack import add_repack, partial_sums, stacked


def into_splits(
    recipe: Recipe, problem: ConvProblem, num_splits: int
) -> tuple[ConvProblem, View, Int]:
    """Returns the first split's problem, the memory of all splits, and the stride between them."""
    if num_splits == 1:
        return problem, problem.result, Int(0, "i32", 16)
    partial = partial_sums(problem.result, PARTIALS)
    recipe.reserve(partial, num_splits)
    name = {WEIGHT_GRAD: "w", INPUT_GRAD: "x"}.get(problem.direction, "y")
    inner = problem._replace(epilogue=PLAIN, **{name: partial})  # type: ignore[arg-type]
    return inner, stacked(partial, num_splits), Int(partial.span, "i32", gcd(partial.span, 4))


def add_split_k_reduction(
    recipe: Recipe, problem: ConvProblem, arch: Arch, num_splits: int
) -> None:
    if num_splits > 1:
        result = problem.result
        add_repack(
            recipe, arch, partial_sums(result, PARTIALS), result, problem.epilogue, num_splits
        )
