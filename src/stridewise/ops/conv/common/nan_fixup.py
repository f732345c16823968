"""The NaN fix-up of fprop and dgrad.

A block-diagonal or banded filter holds zeros, which multiply source elements that a result must not
read. If such an element is not finite, the result is a false NaN. So these kernels set a flag on
any NaN, and this launch then recomputes every NaN of the result, term by term. If the flag is
clear, it returns at once.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from stridewise.core.recipe import Const, Int, Recipe
from stridewise.core.view import View, cdiv
from stridewise.device.arch import Arch
from stridewise.ops.common.walks import wide_ints
from stridewise.ops.conv.problem import FLAG, INPUT_GRAD, ConvProblem

_BLOCK = 512
_FORCED_PERIOD = 61  # with `force_fixup`, every 61st result is recomputed, NaN or not


class Reach(NamedTuple):
    """Result `r` takes tap `k` from source (r * step + origin + k * reach) / phases, if whole."""

    result_size: Int
    size: Int
    taps: Int
    step: Int
    origin: Int
    reach: Int
    phases: Int
    result_stride: Int
    stride: Int
    tap_stride: Int


def flag_of(recipe: Recipe) -> View:
    """Reserves the NaN flag. The launch that packs the filter must clear it."""
    flag = View(FLAG, "i32", (1,), (0,))
    recipe.reserve(flag)
    return flag


def add_nan_fixup(recipe: Recipe, problem: ConvProblem, arch: Arch, flag: View) -> None:
    source, weights, result = problem.source, problem.filter, problem.result

    def plain(view: View | None) -> View | None:
        return view and view._replace(aligned=False)

    axes = [Reach(*wide_ints(1, 1, 1, 1, 0, 1, 1, 0, 0, 0))] * 3
    for i, (stride, padding, dilation) in enumerate(problem.axes):
        motion = (stride, -padding, dilation, 1)
        if problem.direction == INPUT_GRAD:
            motion = (1, padding, -dilation, stride)
        views = (result, source, weights)
        sizes, strides = [v.shape[i + 2] for v in views], [v.strides[i + 2] for v in views]
        axes[len(problem.stride) - 1 - i] = Reach(*wide_ints(*sizes, *motion, *strides))
    count, block = prod(result.shape), _BLOCK * (32 if arch.platform == "interpreter" else 1)
    options = {"num_warps": 512 // arch.warp_size, "num_stages": 1}
    if arch.platform == "cuda":
        options["maxnreg"] = 128  # left alone, ptxas may spill to fit more blocks than there are
    recipe.launch(
        "stridewise.ops.conv.common.nan_fixup_kernel:stridewise_conv_nan_fixup",
        min(cdiv(count, block), 2 * arch.num_sms),
        options,
        p_flag=flag,
        p_source=plain(source),
        p_filter=plain(problem.w),
        p_result=plain(result),
        p_bias=plain(problem.epilogue.bias),
        p_residual=plain(problem.epilogue.residual),
        axes=tuple(axes),
        sizes=wide_ints(count, problem.groups, *weights.shape[:2]),
        source=wide_ints(*source.strides[:2]),
        weights=wide_ints(problem.group_stride, *weights.strides[:2]),
        result=wide_ints(*result.strides[:2]),
        fused=problem.epilogue.fused,
        forced_period=_FORCED_PERIOD * problem.force_fixup,
        BLOCK=Const(block),
    )
