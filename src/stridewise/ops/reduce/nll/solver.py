"""Launches the loss's kernels."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from stridewise.core.recipe import Const, Int, Recipe
from stridewise.core.solver import Search
from stridewise.core.view import View, cdiv, make_view, next_power_of_2
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import stream_us
from stridewise.ops.common.walks import Addressing, Stride, Walk
from stridewise.ops.reduce.nll.problem import PARTIALS, NllProblem

_KERNELS = "stridewise.ops.reduce.nll.nll_kernel:stridewise_nll_loss"
_MAX_PROGRAMS = 2048  # whose partial sums one block adds
_PROGRAMS_PER_SM = 8


class Targets(NamedTuple):
    positions: Walk
    classes: int
    ignore_index: Int
    weight_stride: Stride


class Tile(NamedTuple):
    positions: int
    classes: int
    num_warps: int


def configs(problem: NllProblem, arch: Arch, search: Search) -> Iterator[tuple[float, Tile]]:
    scores, num_warps = problem.map, 256 // arch.warp_size
    is_inner = problem.backward and scores.strides[1] == 1
    classes = min(next_power_of_2(scores.shape[1]), 32) if is_inner else 1
    nbytes = scores.nbytes + problem.target.nbytes
    yield (
        arch.profile.stream_launch_us + stream_us(nbytes, arch),
        Tile(1024 // classes, classes, num_warps),
    )


def _positions(view: View) -> Walk:
    return Addressing(view).walk(view.shape, view.strides)


def build(recipe: Recipe, problem: NllProblem, arch: Arch, config: Tile) -> None:
    scores, target, weight, tile = problem.map, problem.target, problem.weight, config
    (batch, classes, *sizes), (batch_stride, class_stride, *strides) = scores.shape, scores.strides
    blocks, addressing = cdiv(prod(target.shape), tile.positions), Addressing(scores)
    # Triton compiles an assertion only with `debug`, which would also check every integer sum.
    options = {
        "num_warps": tile.num_warps,
        "num_stages": 1,
        "debug": True,
        "sanitize_overflow": False,
    }
    weight_stride = Addressing(weight).stride(weight.strides[0]) if weight else Const(1)
    targets = Targets(_positions(target), classes, Int(problem.ignore_index, "i64"), weight_stride)
    positions = addressing.walk((batch, *sizes), (batch_stride, *strides))
    operands = {"p_map": scores, "p_target": target, "p_weight": weight}
    if problem.backward:
        grad = problem.loss
        recipe.launch(
            f"{_KERNELS}_backward",
            blocks,
            options,
            **operands,
            p_grad=grad,
            p_total_weight=problem.total_weight if problem.reduction == "mean" else None,
            targets=targets,
            positions=positions,
            classes=addressing.walk([classes], [class_stride], tile.classes),
            grad_positions=Addressing(grad).walk(
                target.shape, grad.strides or [0] * len(target.shape)
            ),
            BLOCK=Const(tile.positions),
            BLOCK_CLASSES=Const(tile.classes),
            CLASSES_INNER=tile.classes > 1,
        )
        return
    programs = min(blocks, _PROGRAMS_PER_SM * arch.num_sms, _MAX_PROGRAMS)
    partials, reduces = (
        make_view(PARTIALS, "fp32", (2 * programs,), (1,)),
        problem.reduction != "none",
    )
    recipe.launch(
        _KERNELS,
        programs,
        options,
        **operands,
        p_loss=partials if reduces else problem.loss,
        p_total_weight=None if reduces else problem.total_weight,
        targets=targets,
        positions=positions,
        class_stride=addressing.stride(class_stride),
        blocks=blocks,
        BLOCK=Const(tile.positions),
    )
    if reduces:
        recipe.reserve(partials)
        recipe.launch(
            f"{_KERNELS}_total",
            1,
            {"num_warps": tile.num_warps, "num_stages": 1},
            p_partials=partials,
            p_loss=problem.loss,
            p_total_weight=problem.total_weight,
            programs=programs,
            BLOCK=Const(_MAX_PROGRAMS),
            MEAN=problem.reduction == "mean",
        )
