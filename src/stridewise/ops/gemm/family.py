"""The GEMM family, and how its solvers rank their tiles and split-K factors."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from stridewise.core.errors import require
from stridewise.core.family import Family
from stridewise.core.recipe import Recipe
from stridewise.core.solver import Search
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Cost, Work, predict, split_k_options
from stridewise.ops.gemm import hopper, pointer, policy, reference
from stridewise.ops.gemm.configs import Config, Tile
from stridewise.ops.gemm.problem import GemmProblem, describe


class Tiled(NamedTuple):
    """A solver, made from what each of its tiles would have to do, and from its launches."""

    choices: Callable[[GemmProblem, Arch], Iterable[tuple[Tile, Cost, Work]]]
    add_launches: Callable[[Recipe, GemmProblem, Arch, Tile, int], None]

    def configs(self, problem: GemmProblem, arch: Arch, _: Search) -> list[tuple[float, Config]]:
        options = []
        for tile, cost, work in self.choices(problem, arch):
            slots = arch.num_sms * tile.blocks_per_sm
            for splits, penalty in split_k_options(work, tile.block_k, slots):
                if work.blocks * splits < 1 << 31 and work.steps < 1 << 30:
                    time = penalty + predict(cost, tile.blocks_per_sm, work, splits, arch)
                    options.append((time, Config(tile, splits)))
        require(options, "the product has too many tiles")
        return sorted(options)  # the smaller tile wins a tie

    def build(self, recipe: Recipe, problem: GemmProblem, arch: Arch, config: Config) -> None:
        self.add_launches(recipe, problem, arch, config.tile, config.num_splits)


family = Family(
    name="gemm",
    packages=("gemm", "layout", "common"),
    solvers={each.NAME: Tiled(each.choices, each.build) for each in (hopper, pointer)},
    describe=describe,
    proxies=reference.proxies,
    make_trial=reference.make_trial,
    require_gain=policy.require_gain,
    vendor_is_on=policy.vendor_is_trusted,
    vendor_call=reference.vendor_call,
)
