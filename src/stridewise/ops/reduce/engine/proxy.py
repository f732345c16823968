"""Makes the proxy problems on which the engine's kernels are spot-checked."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from itertools import product
from math import prod
from typing import TypeVar, cast

from stridewise.core.errors import refusal
from stridewise.core.family import Candidate
from stridewise.core.view import PERIOD, alike, cdiv, resized
from stridewise.device.arch import Arch
from stridewise.ops.reduce.engine.problem import Problem
from stridewise.ops.reduce.engine.program import Arrange, Config, arranged
from stridewise.ops.reduce.engine.stage import traits_of

_Options = TypeVar("_Options", bound=Hashable)

_MAX_SPLITS = 37  # enough to reach several warps of the final pass


def proxies(
    arrange: Arrange,
    proxy_options: Callable[[_Options], _Options],
    problem: Problem,
    arch: Arch,
    candidate: Candidate,
) -> Iterator[tuple[Problem, Candidate]]:
    """A proxy has just over two tiles along the kept axis, and just over one step for each split.

    `proxy_options` replaces the user's run-time options with ones that suit random test inputs.
    """
    config = cast(Config, candidate.config)
    first, *later = arranged(arrange, problem, arch, config.form, config.tiles).steps
    stage, tile = first.stage, first.tile
    step = tile.reduced * max(tile.unroll, 1)
    num_splits = min(tile.num_splits, _MAX_SPLITS, max(3, 1 + (1 << 17) // (step * tile.kept)))
    kept = 2 * tile.kept * (num_splits if stage.column_sums else 1) + 1
    kept_dims = tuple([not reduced for reduced in stage.reduced])
    for other in later:
        if not other.stage.final_pass and other.stage.reduced == kept_dims:
            kept = max(kept, other.tile.reduced * other.tile.unroll + 1)
    max_splits = max(num_splits, 2)
    tiles = tuple([t._replace(num_splits=min(t.num_splits, max_splits)) for t in config.tiles])
    options = proxy_options(cast(_Options, problem.options))
    # A longer reduction may take another kernel, as may outer sizes with other divisors.
    for may_grow, strict in product((True, False), (False, True)):
        shape = list(stage.shape)
        _fit(shape, [d for d, reduced in enumerate(stage.reduced) if not reduced], kept, strict)
        if tile.unroll and (may_grow or traits_of(stage).reduced > (num_splits + 1) * step):
            dims = [d for d, reduced in enumerate(stage.reduced) if reduced]
            _fit(shape, dims, (num_splits + 1) * step + 1, strict)
        operands = tuple([view and resized(view, shape) for view in problem.operands])
        small = problem._replace(operands=operands, options=options)
        if not refusal(arranged, arrange, small, arch, config.form, tiles):
            yield small, candidate._replace(config=Config(tiles, config.form))


def _fit(shape: list[int], dims: list[int], wanted: int, strict: bool) -> None:
    """Resizes `dims` to about `wanted` elements in all. The innermost makes up the shortfall."""
    for dim in dims:
        minimum = 2 if dim != dims[-1] else max(2, cdiv(wanted, prod(shape[d] for d in dims[:-1])))
        if dim in (dims[-1], len(shape) - 1):
            shape[dim] = minimum + (shape[dim] - minimum) % PERIOD
        else:
            shape[dim] = alike(max(shape[dim], 2), minimum) if strict else minimum
