"""The convolution solvers: each ranks its routes, tiles and split-K factors by branch and bound."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from stridewise.core.errors import Unsupported, require
from stridewise.core.recipe import Recipe
from stridewise.core.solver import Search
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Work, predict, split_k_options
from stridewise.ops.conv.common import moments, norm_sums, routes
from stridewise.ops.conv.configs import Tile, min_times
from stridewise.ops.conv.problem import BIAS_GRAD, PARTIALS, ConvProblem, flattened
from stridewise.ops.conv.solvers import patch
from stridewise.ops.conv.solvers.band import solver as band
from stridewise.ops.conv.solvers.depthwise import solver as depthwise
from stridewise.ops.conv.solvers.halo import solver as halo
from stridewise.ops.conv.solvers.head import solver as head
from stridewise.ops.conv.solvers.hopper import solver as hopper
from stridewise.ops.conv.solvers.interface import Algorithm, Launcher
from stridewise.ops.conv.solvers.narrow import solver as narrow
from stridewise.ops.conv.solvers.pointer import solver as pointer
from stridewise.ops.reduce.channel_sum import add_channel_sum, best_num_splits, channel_sum_us

_ORDINARY = 96  # no specialist takes one group with more channels than this on both sides
_SCALAR_SLOWDOWN = 2.5  # loading element by element slows a step by at least this


class Config(NamedTuple):
    route: routes.Route
    tile: Tile | None
    num_splits: int


Ranked = Iterator[tuple[float, Config]]


class Tiled(NamedTuple):
    """The solver of an algorithm. A specialist serves one class of problems, and lays out the
    filter by itself."""

    algorithm: Algorithm
    is_specialist: bool

    def configs(self, problem: ConvProblem, arch: Arch, search: Search) -> Ranked:
        require(problem.direction != BIAS_GRAD, "it computes no bias gradient")
        if self.is_specialist:
            few = problem.groups > 1 or min(problem.w.shape[:2]) <= _ORDINARY
            # Most problems end here, so this path is kept short.
            if problem.moments or problem.norm or not few:
                raise Unsupported("it takes groups or few channels, with no fused statistics")
        if problem.norm:
            norm_sums.require_supported(problem, self.algorithm.NAME)
        problem = flattened(problem)
        self.algorithm.require_class(problem, arch)
        return self._on_each_route(problem, arch, search)

    def _on_each_route(self, problem: ConvProblem, arch: Arch, search: Search) -> Ranked:
        streaming, launch, whole, steps = problem.nbytes / arch.dram_bytes_per_us, 0.0, 0.0, 0.0
        if self.is_specialist:  # a specialist most often wins with its operands in place
            options = routes.routes(problem, arch, False)[::-1]
        else:
            options = routes.routes(problem, arch)
            launch, whole, steps = min_times(problem, arch, self.algorithm.NAME)
        reasons = []
        for route, repack_us in options:
            least = repack_us + launch + max(whole, streaming)
            scalar = self.algorithm is not halo and routes.reads_scalars(problem, route, arch)
            if scalar:
                least = max(least, repack_us + launch + _SCALAR_SLOWDOWN * steps)
            if least < search.ceiling_us:
                try:
                    yield from self._on_route(problem, arch, search, route, repack_us)
                except Unsupported as reason:
                    reasons.append(str(reason))
        if len(reasons) == len(options):
            raise Unsupported(reasons[-1])

    def _on_route(
        self, problem: ConvProblem, arch: Arch, search: Search, route: str, repack_us: float
    ) -> Ranked:
        inner = routes.routed(problem, route)
        if inner.moments:
            moments.require_supported(inner, inner.moments)
        choices = self.algorithm.choices(inner, arch, lambda us: repack_us + us < search.ceiling_us)
        for tile, cost, work in choices:
            if inner.moments:
                cost, work = moments.with_welford_cost(self.algorithm.NAME, tile, cost, work)
            if inner.norm:
                cost, work = norm_sums.with_sums_cost(inner, tile, cost, work)
            slots = arch.num_sms * max(1, tile.blocks_per_sm // 4)
            for splits, penalty in split_k_options(work, tile.block_k, slots):
                time = repack_us + penalty + predict(cost, tile.blocks_per_sm, work, splits, arch)
                if time < search.ceiling_us:
                    yield time, Config(route, tile, splits)

    def work_of(self, problem: ConvProblem, arch: Arch, config: Config) -> Work | None:
        """What a config that was ranked for another problem has to do, if it can run this one."""
        inner = routes.routed(flattened(problem), config.route)
        try:
            choices = self.algorithm.choices(inner, arch, lambda microseconds: True)
            return next((work for tile, _, work in choices if tile == config.tile), None)
        except Unsupported:
            return None

    def build(self, recipe: Recipe, problem: ConvProblem, arch: Arch, config: Config) -> None:
        problem = flattened(problem)
        inner = routes.routed(problem, config.route)
        assert config.tile is not None
        routes.add_before(recipe, problem, config.route, arch)
        self.algorithm.build(Launcher(recipe, inner, arch, config.tile, config.num_splits))
        routes.add_after(recipe, problem, config.route, arch)


class ChannelSum:
    """The solver of the bias gradient."""

    def configs(self, problem: ConvProblem, arch: Arch, search: Search) -> Ranked:
        require(problem.direction == BIAS_GRAD, "it computes only the bias gradient")
        for num_splits in dict.fromkeys((best_num_splits(problem.y, arch), 1)):
            yield channel_sum_us(problem.y, arch, num_splits), Config("", None, num_splits)

    def build(self, recipe: Recipe, problem: ConvProblem, arch: Arch, config: Config) -> None:
        add_channel_sum(recipe, arch, problem.y, problem.w, config.num_splits, PARTIALS)


SPECIALISTS = {each.NAME: Tiled(each, True) for each in (depthwise, band, narrow, head, patch)}
SOLVERS = SPECIALISTS | {each.NAME: Tiled(each, False) for each in (hopper, halo, pointer)}
