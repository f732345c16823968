"""Which operands pass through a channels-last copy on their way to or from a solver.

The matrix units want the channels contiguous, so a channels-first activation is usually faster
repacked. One that is channels-last or expanded is always read in place.
"""

from __future__ import annotations

from itertools import product

from stridewise.ops.conv.problem import (
    FORWARD,
    INPUT_GRAD,
    PACKED_W,
    PACKED_X,
    PACKED_Y,
    WEIGHT_GRAD,
    ConvProblem,
    simplified,
)
from stridewise.ops.conv.tiles import memory_time
from stridewise.ops.layout.repack import add_repack, packed, pixels_inner
from stridewise.runtime.arch import Arch
from stridewise.runtime.recipe import Recipe
from stridewise.runtime.view import View

Route = str  # the letters of the repacked operands, such as "wx", and perhaps MIRROR

# A stride-1 weight gradient can slide y under x just as well as x under y. Only the operand that
# slides needs its channels contiguous, so this lets x stay channels-first.
MIRROR = "~"

# On an H100: the launch, and the time of the traffic over a plain copy's.
_REPACK_US, _REPACK_DRAG = 2.0, 1.05


def routes(problem: ConvProblem) -> list[Route]:
    x, y = _repackable(problem.x), _repackable(problem.y)
    if problem.direction == WEIGHT_GRAD:
        found = ["", "x" * x, "x" * x + "y" * y]
        if x and problem.groups == 1 and max(problem.stride) == 1 and problem.taps > 1:
            found.append("y" * y + MIRROR)
        return list(dict.fromkeys(found))
    source, result = ("x" * x, "y" * y) if problem.direction == FORWARD else ("y" * y, "x" * x)
    if problem.epilogue.residual:
        result = ""  # the residual is added in the result's own layout, before any rounding
    w = problem.w
    wanted = _packed_filter(problem)
    weights = "w" if w.shape[1] > 1 and (w.strides != wanted.strides or not w.aligned) else ""
    found = [
        weights + a + b for a, b in product(("", source), ("", result)) if a or not (b and source)
    ]
    return list(dict.fromkeys(["", *found]))


def _repackable(view: View) -> bool:
    expanded = any(n > 1 and s == 0 for n, s in zip(view.shape, view.strides, strict=True))
    return view.shape[1] > 1 and pixels_inner(view) and not expanded


def _packed_filter(problem: ConvProblem) -> View:
    if problem.tf32 and problem.direction == INPUT_GRAD and problem.groups == 1:
        return packed(problem.w.swapped(), PACKED_W).swapped()  # TF32 cannot be read transposed
    return packed(problem.w, PACKED_W)


def _stages_result(problem: ConvProblem, route: Route) -> bool:
    return {FORWARD: "y", INPUT_GRAD: "x"}.get(problem.direction, "-") in route


def routed(problem: ConvProblem, route: Route) -> ConvProblem:
    """The problem that is left for the solver."""
    if route:
        problem = problem._replace(
            x=packed(problem.x, PACKED_X) if "x" in route else problem.x,
            w=_packed_filter(problem) if "w" in route else problem.w,
            y=packed(problem.y, PACKED_Y) if "y" in route else problem.y,
        )
    if MIRROR in route:
        problem = problem._replace(
            x=problem.y,
            w=problem.w.swapped(),
            y=problem.x,
            padding=tuple([-p for p in problem.padding]),
            dilation=tuple([-d for d in problem.dilation]),
        )
    return simplified(problem)


def route_time(problem: ConvProblem, route: Route, arch: Arch) -> float:
    time = 0.0
    for name in route.rstrip(MIRROR):
        view = getattr(problem, name)
        padded = view.nbytes // view.shape[1] * max(view.shape[1], view.lanes)
        time += _REPACK_US + memory_time(_REPACK_DRAG * (view.nbytes + padded), arch.units)
    return time


def add_inward(recipe: Recipe, problem: ConvProblem, route: Route, arch: Arch) -> None:
    """Reserve the copies, and fill those that the solver reads."""
    for name in route.rstrip(MIRROR):
        view = getattr(problem, name)
        if name == "w":
            copy = _packed_filter(problem)
            if copy.strides[1] != 1:
                view, copy = view.swapped(), copy.swapped()
        else:
            copy = packed(view, PACKED_X if name == "x" else PACKED_Y)
            recipe.copies += 1
        recipe.reserve(copy)
        if view.slot != problem.result.slot:
            add_repack(recipe, arch, view, copy)


def add_outward(recipe: Recipe, problem: ConvProblem, route: Route, arch: Arch) -> None:
    if _stages_result(problem, route):
        staged = packed(problem.result, PACKED_Y if problem.direction == FORWARD else PACKED_X)
        add_repack(recipe, arch, staged, problem.result)
