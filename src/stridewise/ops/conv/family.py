"""The convolution family, as the runtime sees it."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.ops.conv import routes
from stridewise.ops.conv.hopper import solver as hopper
from stridewise.ops.conv.pointer import solver as pointer
from stridewise.ops.conv.problem import BIAS_GRAD, PARTS, ConvProblem
from stridewise.ops.conv.solver import Solver
from stridewise.ops.conv.tiles import Tile, memory_time
from stridewise.ops.reduce.channel_sum import add_channel_sum, best_parts
from stridewise.runtime.arch import Arch
from stridewise.runtime.family import Candidate, Unsupported
from stridewise.runtime.recipe import Recipe

NAME = "conv"
SOLVERS: dict[str, Solver] = {solver.NAME: solver for solver in (hopper, pointer)}


class Config(NamedTuple):
    route: routes.Route
    tile: Tile | None
    parts: int


def candidates(problem: ConvProblem, arch: Arch) -> list[Candidate]:
    if problem.direction == BIAS_GRAD:
        time = memory_time(problem.y.nbytes, arch.units)
        counts = dict.fromkeys((best_parts(problem.y, arch), 1))
        return [Candidate(time, "channel_sum", Config("", None, parts)) for parts in counts]
    found, obstacles = [], {}
    for route in routes.routes(problem):
        inner, toll = routes.routed(problem, route), routes.route_time(problem, route, arch)
        for name, solver in SOLVERS.items():
            obstacles[name] = solver.obstacle(inner, arch)
            if obstacles[name] is None:
                found += [
                    Candidate(toll + time, name, Config(route, tile, parts))
                    for time, tile, parts in solver.choices(inner, arch)
                ]
    if not found:
        raise Unsupported(
            "; ".join(f"{name}: {why or 'no tile fits'}" for name, why in obstacles.items())
        )
    return sorted(found, key=lambda candidate: candidate.microseconds)


def build(problem: ConvProblem, arch: Arch, candidate: Candidate) -> Recipe:
    recipe, (route, tile, parts) = Recipe(), candidate.config
    if problem.direction == BIAS_GRAD:
        add_channel_sum(recipe, arch, problem.y, problem.w, parts, PARTS)
        return recipe
    routes.add_inward(recipe, problem, route, arch)
    SOLVERS[candidate.solver].build(recipe, routes.routed(problem, route), arch, tile, parts)
    routes.add_outward(recipe, problem, route, arch)
    return recipe
