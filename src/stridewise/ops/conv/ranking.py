"""Ranks the ways to solve a convolution, and builds the one chosen."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from stridewise.ops.conv import routes
from stridewise.ops.conv.costs import MEMORY_BYTES, predict, splits
from stridewise.ops.conv.hopper import solver as hopper
from stridewise.ops.conv.pointer import solver as pointer
from stridewise.ops.conv.problem import BIAS_GRAD, PARTS, ConvProblem
from stridewise.ops.conv.solver import Solver, everything
from stridewise.ops.conv.tiles import Tile, least_time
from stridewise.ops.reduce.channel_sum import add_channel_sum, best_parts
from stridewise.runtime.arch import Arch
from stridewise.runtime.family import Candidate, Unsupported
from stridewise.runtime.recipe import Recipe

SOLVERS: dict[str, Solver] = {solver.NAME: solver for solver in (hopper, pointer)}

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
    found: list[tuple[float, str, routes.Route, Tile, int]] = []
    obstacles, ceiling, toll = {}, inf, 0.0
    least = {name: least_time(problem, arch, name) for name in SOLVERS}
    streaming = problem.nbytes / (MEMORY_BYTES * units)

    def may_win(microseconds: float) -> bool:
        return toll + microseconds < ceiling

    for route, toll in routes.routes(problem, units):
        drag = _SCALAR_DRAG if routes.reads_scalars(problem, route, arch) else 1
        for name, solver in SOLVERS.items():
            launch, whole, steps = least[name]
            if found and toll + launch + max(whole, drag * steps, streaming) >= ceiling:
                continue
            choices = solver.choices(routes.routed(problem, route), arch, may_win)
            if isinstance(choices, str):
                obstacles[name] = choices
                continue
            for tile, cost, work in choices:
                for parts, penalty in splits(work, tile.depth, units):
                    time = toll + penalty + predict(cost, tile.resident, work, parts, units)
                    if time < ceiling:
                        found.append((time, name, route, tile, parts))
                        ceiling = time if only_best else inf
    if not found:
        reasons = [f"{name}: {obstacles.get(name, 'no tile fits')}" for name in SOLVERS]
        raise Unsupported("; ".join(reasons))
    found = found[-1:] if only_best else sorted(found, key=lambda entry: entry[0])
    return [Candidate(entry[0], entry[1], Config._make(entry[2:])) for entry in found]


def accepts(problem: ConvProblem, arch: Arch, candidate: Candidate) -> bool:
    """Whether a candidate that was ranked for another problem can run this one."""
    inner = routes.routed(problem, candidate.config.route)
    choices = SOLVERS[candidate.solver].choices(inner, arch, everything)
    return not isinstance(choices, str) and candidate.config.tile in [
        tile for tile, _, _ in choices
    ]


def build(problem: ConvProblem, arch: Arch, candidate: Candidate) -> Recipe:
    recipe, (route, tile, parts) = Recipe(), candidate.config
    if problem.direction == BIAS_GRAD:
        add_channel_sum(recipe, arch, problem.y, problem.w, parts, PARTS)
        return recipe
    routes.add_inward(recipe, problem, route, arch)
    SOLVERS[candidate.solver].build(recipe, routes.routed(problem, route), arch, tile, parts)
    routes.add_outward(recipe, problem, route, arch)
    return recipe
