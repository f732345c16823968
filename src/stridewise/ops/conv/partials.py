"""A sum that is cut into parts: each is written in fp32, and a second launch adds them up."""

from __future__ import annotations

from math import gcd

from stridewise.ops.conv.problem import INPUT_GRAD, PARTS, WEIGHT_GRAD, ConvProblem
from stridewise.ops.layout.repack import add_repack, partial_sums, stacked
from stridewise.ops.shared.epilogue import PLAIN
from stridewise.runtime.arch import Arch
from stridewise.runtime.recipe import Int, Recipe
from stridewise.runtime.view import View


def into_parts(recipe: Recipe, problem: ConvProblem, parts: int) -> tuple[ConvProblem, View, Int]:
    """The problem of the first part, the memory that is written, and the stride between parts."""
    if parts == 1:
        return problem, problem.result, Int(0, "i32", 16)
    part = partial_sums(problem.result, PARTS)
    recipe.reserve(part, parts)
    name = {WEIGHT_GRAD: "w", INPUT_GRAD: "x"}.get(problem.direction, "y")
    inner = problem._replace(epilogue=PLAIN, **{name: part})  # type: ignore[arg-type]
    return inner, stacked(part, parts), Int(part.span, "i32", gcd(part.span, 4))


def add_finish(recipe: Recipe, problem: ConvProblem, arch: Arch, parts: int) -> None:
    if parts > 1:
        result = problem.result
        add_repack(recipe, arch, partial_sums(result, PARTS), result, problem.epilogue, parts)
