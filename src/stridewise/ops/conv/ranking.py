"""Ranks the ways to solve a convolution, and builds the one chosen."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from stridewise.ops.conv import moments, patch, routes
from stridewise.ops.conv.band import solver as band
from stridewise.ops.conv.depthwise import solver as depthwise
from stridewise.ops.conv.head import solver as head
from stridewise.ops.conv.hopper import solver as hopper
from stridewise.ops.conv.narrow import solver as narrow
from stridewise.ops.conv.pointer import solver as pointer
from stridewise.ops.conv.problem import BIAS_GRAD, PARTS, ConvProblem, flattened
from stridewise.ops.conv.solver import Solver, Specialist, everything
from stridewise.ops.conv.tiles import Tile, least_time
from stridewise.ops.reduce.channel_sum import add_channel_sum, best_parts
from stridewise.ops.shared.costs import MEMORY_BYTES, predict, splits
from stridewise.runtime.arch import Arch
from stridewise.runtime.family import Candidate, Unsupported
from stridewise.runtime.recipe import Recipe

_GENERAL: dict[str, Solver] = {solver.NAME: solver for solver in (hopper, pointer)}
SPECIALISTS: dict[str, Specialist] = {s.NAME: s for s in (depthwise, band, narrow, head, patch)}
SOLVERS: dict[str, Solver] = {**_GENERAL, **SPECIALISTS}

_ORDINARY = 16  # no specialist takes one group with more channels than this on both sides
_SCALAR_DRAG = 2.5  # loading element by element slows a step by at least this


class Config(NamedTuple):
    route: routes.Route
    tile: Tile | None
    parts: int


def candidates(problem: ConvProblem, arch: Arch, only_best: bool = False) -> list[Candidate]:
    units = arch.units
    if problem.direction == BIAS_GRAD:
        time = problem.y.nbytes / (MEMORY_BYTES * units)
        counts = dict.fromkeys((best_parts(problem.y, arch), 1))
        return [Candidate(time, "channel_sum", Config("", None, parts)) for parts in counts]
    problem = flattened(problem)
    found: list[tuple[float, str, routes.Route, Tile, int]] = []
    obstacles, ceiling, toll = {}, inf, 0.0
    streaming = problem.nbytes / (MEMORY_BYTES * units)

    def may_win(microseconds: float) -> bool:
        return toll + microseconds < ceiling

    def rank(name: str, route: routes.Route) -> None:
        nonlocal ceiling
        inner = routes.routed(problem, route)
        choices = moments.obstacle(inner) or SOLVERS[name].choices(inner, arch, may_win)
        if isinstance(choices, str):
            obstacles[name] = choices
            return
        for tile, cost, work in choices:
            if problem.moments:
                cost, work = moments.with_tally(name, tile, cost, work)
            for parts, penalty in splits(work, tile.depth, units * max(1, tile.resident // 4)):
                time = toll + penalty + predict(cost, tile.resident, work, parts, units)
                if time < ceiling:
                    found.append((time, name, route, tile, parts))
                    ceiling = time if only_best else inf

    for name in specialists_for(problem):
        for route, toll in routes.routes(problem, units, filters=False)[::-1]:  # noqa: B007
            if may_win(streaming):
                rank(name, route)
    least = {name: least_time(problem, arch, name) for name in _GENERAL}
    for route, toll in routes.routes(problem, units):  # noqa: B007
        drag = _SCALAR_DRAG if routes.reads_scalars(problem, route, arch) else 1
        for name, (launch, whole, steps) in least.items():
            if not found or may_win(launch + max(whole, drag * steps, streaming)):
                rank(name, route)
    if not found:
        reasons = [f"{name}: {obstacles.get(name, 'no tile fits')}" for name in _GENERAL]
        raise Unsupported("; ".join(reasons))
    found = found[-1:] if only_best else sorted(found, key=lambda entry: entry[0])
    return [Candidate(entry[0], entry[1], Config._make(entry[2:])) for entry in found]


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
    recipe, (route, tile, parts) = Recipe(), candidate.config
    if problem.direction == BIAS_GRAD:
        add_channel_sum(recipe, arch, problem.y, problem.w, parts, PARTS)
        return recipe
    problem = flattened(problem)
    routes.add_inward(recipe, problem, route, arch)
    SOLVERS[candidate.solver].build(recipe, routes.routed(problem, route), arch, tile, parts)
    routes.add_outward(recipe, problem, route, arch)
    return recipe
