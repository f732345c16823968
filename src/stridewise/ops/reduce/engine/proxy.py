"""Shrinks, or grows, a problem of the engine to the size that a spot check needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product
from math import prod
from typing import Any

from stridewise.core.family import Candidate
from stridewise.core.view import cdiv, resized
from stridewise.device.arch import Arch
from stridewise.ops.common.miniature import PERIOD, alike
from stridewise.ops.reduce.engine.problem import Problem
from stridewise.ops.reduce.engine.program import Arrange, Config, arranged
from stridewise.ops.reduce.engine.stage import outline

_MAX_SPLITS = 37  # enough to reach several warps of the launch that joins them


def proxies(
    arrange: Arrange, tame: Callable[[Any], Any], problem: Problem, arch: Arch, candidate: Candidate
) -> Iterator[tuple[Problem, Candidate]]:
    """Two tiles and a bit of kept positions, and as many steps in each part of the sum.

    `tame` replaces the user's run-time numbers with ones that suit a trial's operands.
    """
    program = arranged(arrange, problem, arch, candidate.config.form, candidate.config.tiles)
    assert program is not None
    stage, _, tile = program.steps[0]
    step = tile.summed * max(tile.unroll, 1)
    num_splits = min(tile.num_splits, _MAX_SPLITS, max(3, 1 + (1 << 17) // (step * tile.kept)))
    kept = 2 * tile.kept * (num_splits if stage.crossed else 1) + 1
    for other, _, across in program.steps[1:]:
        if not other.minor and other.summed == tuple([not summed for summed in stage.summed]):
            kept = max(kept, across.summed * across.unroll + 1)  # it sums what the first keeps
    # A longer sum may take another kernel, and so may outer sizes that divide differently.
    for may_grow, strict in product((True, False), (False, True)):
        shape = list(stage.shape)
        _fit(shape, [d for d, summed in enumerate(stage.summed) if not summed], kept, strict)
        if tile.unroll and (may_grow or outline(stage).summed > (num_splits + 1) * step):
            dims = [d for d, summed in enumerate(stage.summed) if summed]
            _fit(shape, dims, (num_splits + 1) * step + 1, strict)
        operands = tuple([view and resized(view, shape) for view in problem.operands])
        small = problem._replace(operands=operands, numbers=tame(problem.numbers))
        tiles = tuple(
            [
                t._replace(num_splits=min(t.num_splits, max(num_splits, 2)))
                for t in candidate.config.tiles
            ]
        )
        if arranged(arrange, small, arch, candidate.config.form, tiles):
            yield small, candidate._replace(config=Config(tiles, candidate.config.form))


def _fit(shape: list[int], dims: list[int], wanted: int, strict: bool) -> None:
    """Gives `dims` about so many positions together. The innermost has all that the others lack."""
    for dim in dims:
        least = 2 if dim != dims[-1] else max(2, cdiv(wanted, prod(shape[d] for d in dims[:-1])))
        if dim in (dims[-1], len(shape) - 1):
            shape[dim] = least + (shape[dim] - least) % PERIOD
        else:
            shape[dim] = alike(max(shape[dim], 2), least) if strict else least
