"""Routes: which operands pass through a channels-last copy on their way to or from a solver.

Tensor cores want the channels contiguous, so a channels-first activation is usually faster if it is
repacked. So is a channels-last one whose pixels are not whole vectors: the copy pads them. An
expanded activation is always read in place.
"""

from __future__ import annotations

import functools

from stridewise.core.recipe import Recipe
from stridewise.core.view import View
from stridewise.device.arch import Arch
from stridewise.ops.common.tma import addressable
from stridewise.ops.conv import problem as slots
from stridewise.ops.conv.common import wgrad_nan_fixup
from stridewise.ops.conv.problem import FORWARD, INPUT_GRAD, ConvProblem, simplified
from stridewise.ops.layout.repack import add_repack, packed, pixels_inner, repack_us

# A route has a letter for each operand of y = conv(x, w) that is repacked, and may end in MIRROR.
# "" uses every operand in place, and "wx" repacks the weight and x.
Route = str

# The mirrored route exchanges the roles of x and y: a stride-1 wgrad can slide y under x just as
# well as x under y. Only the operand that slides needs contiguous channels, so x can stay
# channels-first. Each tap reads the sliding operand again, so the one with fewer channels should
# slide.
MIRROR = "~"
_FEW = 64


@functools.lru_cache(16)  # several solvers ask
def routes(problem: ConvProblem, arch: Arch, filters: bool = True) -> list[tuple[Route, float]]:
    """Each route with the microseconds that its copies take, the likeliest to win first.

    Without `filters`, no route repacks the weights.
    """
    x, y = "x" * _repackable(problem.x), "y" * _repackable(problem.y)
    w, weights = problem.w, ""
    if problem.is_wgrad:
        options = [x + y, x, ""]
        if problem.groups == 1 and max(problem.stride) == 1 and problem.taps > 1:
            if x:
                options.insert(2, y + MIRROR)
            if w.shape[0] < w.shape[1] and w.shape[0] <= _FEW:
                options.insert(2, MIRROR)
    else:
        source, result = (x, y) if problem.direction == FORWARD else (y, x)
        if problem.epilogue.residual:
            result = ""  # the residual is added in the result's own layout, before any rounding
        copyable = filters and w.shape[1] > 1
        if copyable and (w.strides != _packed_filter(problem).strides or not w.aligned):
            weights = "w"
        options = [weights + source, weights + source + result, weights, ""]
    repack_times = {MIRROR: wgrad_nan_fixup.MICROSECONDS}
    for name, view in ((x, problem.x), (y, problem.y), (weights, w)):
        if name:
            repack_times[name] = repack_us(view, arch)
    return [(route, sum(map(repack_times.__getitem__, route))) for route in dict.fromkeys(options)]


def reads_scalars(problem: ConvProblem, route: Route, arch: Arch) -> bool:
    """Whether taps still slide along the rows of a channels-first tensor, which needs scalar
    loads."""
    if problem.w.shape[-1] == 1 or MIRROR in route or arch.platform == "interpreter":
        return False
    source = "y" if problem.direction == INPUT_GRAD else "x"
    return problem.source.strides[1] > 1 and source not in route


@functools.lru_cache(256)
def _repackable(view: View) -> bool:
    expanded = view.strides.count(0) > view.shape.count(1)
    if view.strides[1] == 1:
        return view.shape[1] > view.vector_width and not expanded and not addressable(view, 1)
    return view.strides[1] > 1 and not expanded and pixels_inner(view)


def _packed_filter(problem: ConvProblem) -> View:
    if problem.tf32 and problem.direction == INPUT_GRAD and problem.groups == 1:
        return packed(
            problem.w.swapped(), slots.PACKED_W
        ).swapped()  # TF32 cannot be read transposed
    return packed(problem.w, slots.PACKED_W)


@functools.lru_cache(64)  # ranking and building both ask
def routed(problem: ConvProblem, route: Route) -> ConvProblem:
    """The problem that is left for the solver."""
    if route:
        problem = problem._replace(
            x=packed(problem.x, slots.PACKED_X) if "x" in route else problem.x,
            w=_packed_filter(problem) if "w" in route else problem.w,
            y=packed(problem.y, slots.PACKED_Y) if "y" in route else problem.y,
        )
    if MIRROR in route:
        padding, dilation = (tuple([-n for n in ns]) for ns in (problem.padding, problem.dilation))
        problem = problem._replace(x=problem.y, w=problem.w.swapped(), y=problem.x)
        problem = problem._replace(padding=padding, dilation=dilation)
    return simplified(problem)


def add_before(recipe: Recipe, problem: ConvProblem, route: Route, arch: Arch) -> None:
    """Adds what precedes the solver: reserves the copies, and fills those that it reads."""
    for name in route.rstrip(MIRROR):
        view = getattr(problem, name)
        if name == "w":
            copy = _packed_filter(problem)
            if copy.strides[1] != 1:
                view, copy = view.swapped(), copy.swapped()
        else:
            copy = packed(view, slots.PACKED_X if name == "x" else slots.PACKED_Y)
            recipe.copies += 1
        recipe.reserve(copy)
        if view.slot != problem.result.slot:
            add_repack(recipe, arch, view, copy)


def add_after(recipe: Recipe, problem: ConvProblem, route: Route, arch: Arch) -> None:
    """Adds what follows the solver: a mirrored route's NaN fix-up, and the result's repack."""
    if MIRROR in route:
        wgrad_nan_fixup.add_fixup(recipe, routed(problem, route.rstrip(MIRROR)), arch)
    if {FORWARD: "y", INPUT_GRAD: "x"}.get(problem.direction, "-") in route:
        slot = slots.PACKED_Y if problem.direction == FORWARD else slots.PACKED_X
        add_repack(recipe, arch, packed(problem.result, slot), problem.result)
