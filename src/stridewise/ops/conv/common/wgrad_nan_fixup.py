"""The NaN fix-up of wgrad.

A tile that overhangs y, and the mirrored route, multiply x by zeros that are no part of y. Where
such an element of x is not finite, a tap that never reads it gets a false NaN. That NaN appears in
every output channel of its column, a (tap, channel) pair. So this launch reads one output channel
of each group, and returns if it finds no NaN. It recomputes a column only if the column's tap skips
a non-finite element.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from stridewise.core.recipe import Const, Int, Recipe
from stridewise.device.arch import Arch
from stridewise.ops.common import walks
from stridewise.ops.common.walks import Divisor, divisor, wide_ints
from stridewise.ops.conv.problem import ConvProblem

MICROSECONDS = 2.0  # an estimate, for a launch that finds no NaN


class Window(NamedTuple):
    """Along one axis, position `p` of y meets x at p * step + origin + tap * reach."""

    size: Int  # of x
    positions: Int
    step: Int
    origin: Int
    reach: Int
    x_stride: Int
    y_stride: Int
    tap_stride: Int


def add_overhang_fixup(
    recipe: Recipe, problem: ConvProblem, arch: Arch, sides: Iterable[tuple[int, int]]
) -> None:
    """Adds the fix-up for tiles that cut y into runs. `sides` has each (dimension, run length).

    The launch is listed at every size, if need be with an empty grid, so that the proxy problem of
    a spot check has it too.
    """
    if min(problem.dilation) < 0:  # a mirrored route adds its own fix-up
        return
    needed = any(_overhang_meets_x(problem, *side) for side in sides)
    add_fixup(recipe, problem, arch, needed)


def _overhang_meets_x(problem: ConvProblem, dim: int, side: int) -> bool:
    if dim < 2 or problem.y.shape[dim] % side == 0:
        return False
    past = problem.y.shape[dim] * problem.stride[dim - 2] - problem.padding[dim - 2]
    return past < problem.x.shape[dim]


def add_fixup(recipe: Recipe, problem: ConvProblem, arch: Arch, needed: bool = True) -> None:
    """Every size and stride is a run-time argument, so one kernel serves each dtype."""
    x, w, y = problem.x, problem.w, problem.y

    def innermost_three(sizes: tuple[int, ...], large: bool = False) -> tuple[Divisor, ...]:
        return tuple([divisor(n, large) for n in (*sizes[:1:-1], 1, 1)[:3]])

    axes = [Window(*wide_ints(1, 1, 1, 0, 1, 0, 0, 0))] * 3
    for i, (stride, padding, dilation) in enumerate(problem.axes):
        sizes, strides = (x.shape[i + 2], y.shape[i + 2]), [v.strides[i + 2] for v in (x, y, w)]
        numbers = wide_ints(*sizes, stride, -padding, dilation, *strides)
        axes[len(problem.stride) - 1 - i] = Window(*numbers)
    pixels, columns = prod(y.shape) // y.shape[1], problem.groups * prod(w.shape[1:])
    large, interpreted = pixels >= walks.INDEX_LIMIT, arch.platform == "interpreter"
    options = {"num_warps": 256 // arch.warp_size, "num_stages": 1}
    recipe.launch(
        "stridewise.ops.conv.common.wgrad_nan_fixup_kernel:stridewise_conv_wgrad_nan_fixup",
        min(columns, arch.num_sms) * (needed or problem.force_fixup),
        options,
        p_x=x._replace(aligned=False),
        p_y=y._replace(aligned=False),
        p_w=w._replace(aligned=False),
        axes=tuple(axes),
        column_order=(*innermost_three(w.shape), divisor(w.shape[1])),
        pixel_order=innermost_three(y.shape, large),
        columns=columns,
        pixels=walks.index(pixels, large),
        sizes=wide_ints(x.shape[0], w.shape[0] // problem.groups, w.shape[1]),
        x=wide_ints(*x.strides[:2]),
        y=wide_ints(*y.strides[:2]),
        w=wide_ints(problem.group_stride, *w.strides[:2]),
        forced_column=columns * 2 // 3 if problem.force_fixup else -1,
        BLOCK=Const(4096 if interpreted else 256),
        BLOCK_N=Const(256 if interpreted else 16),
    )
