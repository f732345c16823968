"""Ranks the ways to solve a convolution, and builds the one chosen."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from stridewise.core.errors import Unsupported
from stridewise.core.family import Candidate
from stridewise.core.recipe import Recipe
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import predict, split_k_options
from stridewise.ops.conv.common import moments, routes
from stridewise.ops.conv.configs import Tile, min_times
from stridewise.ops.conv.problem import BIAS_GRAD, PARTIALS, ConvProblem, flattened
from stridewise.ops.conv.solvers import patch
from stridewise.ops.conv.solvers.band import solver as band
from stridewise.ops.conv.solvers.depthwise import solver as depthwise
from stridewise.ops.conv.solvers.head import solver as head
from stridewise.ops.conv.solvers.hopper import solver as hopper
from stridewise.ops.conv.solvers.interface import Solver, Specialist, everything
from stridewise.ops.conv.solvers.narrow import solver as narrow
from stridewise.ops.conv.solvers.pointer import solver as pointer
from stridewise.ops.reduce.channel_sum import add_channel_sum, best_num_splits

_GENERAL: dict[str, Solver] = {solver.NAME: solver for solver in (hopper, pointer)}
SPECIALISTS: dict[str, Specialist] = {s.NAME: s for s in (depthwise, band, narrow, head, patch)}
SOLVERS: dict[str, Solver] = {**_GENERAL, **SPECIALISTS}

_ORDINARY = 16  # no specialist takes one group with more channels than this on both sides
_SCALAR_SLOWDOWN = 2.5  # loading element by element slows a step by at least this


class Config(NamedTuple):
    route: routes.Route
    tile: Tile | None
    num_splits: int


def candidates(problem: ConvProblem, arch: Arch, only_best: bool = False) -> list[Candidate]:
    num_sms = arch.num_sms
    if problem.direction == BIAS_GRAD:
        time = problem.y.nbytes / arch.dram_bytes_per_us
        counts = dict.fromkeys((best_num_splits(problem.y, arch), 1))
        return [
            Candidate(time, "channel_sum", Config("", None, num_splits)) for num_splits in counts
        ]
    problem = flattened(problem)
    ranked: list[tuple[float, str, routes.Route, Tile, int]] = []
    unsupported, ceiling, repack_us = {}, inf, 0.0
    streaming = problem.nbytes / arch.dram_bytes_per_us

    def may_win(microseconds: float) -> bool:
        return repack_us + microseconds < ceiling

    def rank(name: str, route: routes.Route) -> None:
        nonlocal ceiling
        inner = routes.routed(problem, route)
        choices = moments.unsupported_reason(inner) or SOLVERS[name].choices(inner, arch, may_win)
        if isinstance(choices, str):
            unsupported[name] = choices
            return
        for tile, cost, work in choices:
            if problem.moments:
                cost, work = moments.with_welford_cost(name, tile, cost, work)
            for num_splits, penalty in split_k_options(
                work, tile.block_k, num_sms * max(1, tile.blocks_per_sm // 4)
            ):
                time = (
                    repack_us + penalty + predict(cost, tile.blocks_per_sm, work, num_splits, arch)
                )
                if time < ceiling:
                    ranked.append((time, name, route, tile, num_splits))
                    ceiling = time if only_best else inf

    for name in specialists_for(problem):
        for route, repack_us in routes.routes(problem, arch, filters=False)[::-1]:  # noqa: B007
            if may_win(streaming):
                rank(name, route)
    bounds = {name: min_times(problem, arch, name) for name in _GENERAL}
    for route, repack_us in routes.routes(problem, arch):  # noqa: B007
        slowdown = _SCALAR_SLOWDOWN if routes.reads_scalars(problem, route, arch) else 1
        for name, (launch, whole, steps) in bounds.items():
            if not ranked or may_win(launch + max(whole, slowdown * steps, streaming)):
                rank(name, route)
    if not ranked:
        reasons = [f"{name}: {unsupported.get(name, 'no tile fits')}" for name in _GENERAL]
        raise Unsupported("; ".join(reasons))
    ranked = ranked[-1:] if only_best else sorted(ranked, key=lambda entry: entry[0])
    return [Candidate(entry[0], entry[1], Config._make(entry[2:])) for entry in ranked]


def specialists_for(problem: ConvProblem) -> list[str]:
    if problem.moments or (problem.groups == 1 and min(problem.w.shape[:2]) > _ORDINARY):
        return []
    return [name for name, solver in SPECIALISTS.items() if solver.suits(problem)]


def accepts(problem: ConvProblem, arch: Arch, candidate: Candidate) -> bool:
    """Whether a candidate that was ranked for another problem can run this one."""
    inner = routes.routed(flattened(problem), candidate.config.route)
    choices = SOLVERS[candidate.solver].choices(inner, arch, everything)
    return not isinstance(choices, str) and candidate.config.tile in [
        tile for tile, _, _ in choices
    ]


def build(problem: ConvProblem, arch: Arch, candidate: Candidate) -> Recipe:
    recipe, (route, tile, num_splits) = Recipe(), candidate.config
    if problem.direction == BIAS_GRAD:
        add_channel_sum(recipe, arch, problem.y, problem.w, num_splits, PARTIALS)
        return recipe
    problem = flattened(problem)
    routes.add_before(recipe, problem, route, arch)
    SOLVERS[candidate.solver].build(recipe, routes.routed(problem, route), arch, tile, num_splits)
    routes.add_after(recipe, problem, route, arch)
    return recipe
