"""Fits a card's convolution costs to the output of `sweep.py`. Needs SciPy.

python benchmarks/fit.py h100 times.jsonl ...          # rewrites the card's profile
python benchmarks/fit.py h100 times.jsonl --check      # only scores it

The reference card's tile costs go to `ops/conv/configs.json`, and any other card's to its profile.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple, cast

import numpy as np
import typer
from json_text import write_json

from stridewise.device import profile as profiles
from stridewise.device.arch import Arch, named
from stridewise.ops.common import tiles
from stridewise.ops.common.costs import Cost, Work, predict
from stridewise.ops.conv import configs, ranking
from stridewise.ops.conv.cases import ConvCase
from stridewise.ops.conv.common import routes
from stridewise.ops.conv.configs import Tile
from stridewise.ops.conv.family import family
from stridewise.ops.conv.problem import ConvProblem, flattened

_MIN_SAMPLES = 6
# The factor by which one fit may move a parameter. A sweep that cannot tell two parameters apart
# would otherwise trade one for the other, and make a tile look cheap on every other problem.
_FURTHEST = 2.0
_ROUNDS, _SHARED_ERROR = 3, 0.8


class Swept(NamedTuple):
    problem: ConvProblem
    times: dict[tuple[str, ranking.Config], float]


class _Sample(NamedTuple):
    work: Work
    num_splits: int
    repack_us: float
    time: float
    problem: int

    def ratio(self, cost: Cost, tile: Tile, arch: Arch) -> float:
        kernel_us = predict(cost, tile.blocks_per_sm, self.work, self.num_splits, arch)
        return (self.repack_us + kernel_us) / self.time


def read(paths: Sequence[Path], arch: Arch) -> list[Swept]:
    sweeps = []
    for line in (line for path in paths for line in path.read_text().splitlines()):
        record = json.loads(line)
        times = {
            (solver, ranking.Config(route, Tile(*tile), num_splits)): time
            for solver, (route, tile, num_splits), time, _ in record["times"]
            if time is not None
        }
        problem = ConvCase.from_json(record["case"]).problem_on(arch, *record["setting"])
        sweeps.append(Swept(problem, times))
    return sweeps


def fit_positive(
    errors: Callable[[Any], Any], guess: Sequence[float], trust: Sequence[float]
) -> list[float]:
    """Positive parameters, each held to its guess by its `trust`. Outliers count little."""
    from scipy.optimize import least_squares

    def residuals(logs: Any) -> Any:
        return np.concatenate([errors(np.exp(logs) * guess), logs * trust])

    start, bounds = np.zeros(len(guess)), (-np.log(_FURTHEST), np.log(_FURTHEST))
    logs = least_squares(residuals, start, bounds=bounds, loss="soft_l1", f_scale=0.05).x
    return [float(f"{value:.4g}") for value in np.exp(logs) * guess]


def fit_tiles(sweeps: Sequence[Swept], arch: Arch) -> dict[tuple[str, Tile], list[float]]:
    """Each cost starts from its present value, so a sweep of a few shapes moves it little.

    An error that all of a problem's candidates share changes no ranking. So after each round, most
    of it is taken out of that problem's times.
    """
    samples: dict[tuple[str, Tile], list[_Sample]] = defaultdict(list)
    for index, swept in enumerate(sweeps):
        problem = flattened(swept.problem)
        repack_times = dict(routes.routes(problem, arch) + routes.routes(problem, arch, False))
        for (name, config), time in swept.times.items():
            solver = ranking.SOLVERS[name]
            work = solver.work_of(problem, arch, config) if config.route in repack_times else None
            if work and config.tile and (name != "pointer" or work.slowdown == 1):
                precision = tiles.ANY if solver.is_specialist else problem.precision
                sample = _Sample(work, config.num_splits, repack_times[config.route], time, index)
                samples[f"{name}.{problem.kernel}.{precision}", config.tile].append(sample)

    def fitted(key: str, tile: Tile) -> list[float]:
        solver, kernel, precision = key.split(".")

        def errors(values: Any) -> Any:
            cost = Cost(*map(float, values))
            ratios = [s.ratio(cost, tile, arch) / shared[s.problem] for s in samples[key, tile]]
            if precision == tiles.ANY:  # few sweeps leave an SM short of blocks
                tie = cost.lone_step / (cost.step * configs.lone_share(tile))
                ratios += [tie ** (0.05 * len(ratios) ** 0.5)] * 4
            return np.log(ratios)

        guess = dict(configs.tiles_for(arch, solver, kernel, precision))[tile]
        return fit_positive(errors, guess, (0.5, 0.1, 0.3, 0.1, 0.06))

    shared = [1.0] * len(sweeps)
    for _ in range(_ROUNDS):
        costs = {key: fitted(*key) for key, timed in samples.items() if len(timed) >= _MIN_SAMPLES}
        ratios: list[list[float]] = [[] for _ in sweeps]
        for (key, tile), cost in costs.items():
            for sample in samples[key, tile]:
                ratios[sample.problem].append(sample.ratio(Cost(*cost), tile, arch))
        shared = [geometric_mean(each or [1]) ** _SHARED_ERROR for each in ratios]
    return costs


def with_costs(arch: Arch, costs: dict[tuple[str, Tile], list[float]]) -> profiles.Table:
    """The card's lists of tiles that have a new cost, with those costs."""
    table: profiles.Table = {}
    for key in dict.fromkeys(key for key, _ in costs):
        rows = next(each[key] for each in tiles.search_order("conv", arch) if key in each)
        table[key] = [dict(row) for row in rows]
        for row in table[key]:
            tile = configs.tile_of(**{name: cast(int, row[name]) for name in row if name != "cost"})
            if cost := costs.get((key, tile)):
                row["cost"] = Cost(*cost)._asdict()
    return table


def regrets(sweeps: Sequence[Swept], arch: Arch) -> list[float]:
    """For each problem, the time of the best-ranked candidate that was timed, over the least."""
    ratios = []
    for swept in sweeps:
        ranked = [(c.solver, c.config) for c in family.candidates(swept.problem, arch)]
        if timed := [swept.times[key] for key in ranked if key in swept.times]:
            ratios.append(timed[0] / min(swept.times.values()))
    return ratios


def main(card: str, paths: list[Path], check: bool = False) -> None:
    """`card` names a file of `device/profiles/`."""
    path = profiles.FOLDER / f"{card}.json"
    figures = json.loads(path.read_bytes())
    profile = profiles.profile_for(figures["architecture"], figures["device_name"])
    arch = named(profile.architecture)._replace(profile=profile)
    sweeps = read(paths, arch)
    if not check:
        table = profile.tiles.get("conv", {}) | with_costs(arch, fit_tiles(sweeps, arch))
        if card == profiles.REFERENCE:
            tables = tiles.tables_of("conv")
            tables[arch.generation] |= table
            write_json(Path(configs.__file__).with_suffix(".json"), tables)
        else:
            figures["tiles"] = profile.tiles | {"conv": table}
        write_json(path, figures)
        arch = arch._replace(profile=replace(profile, tiles={"conv": table}))
    ratios = regrets(sweeps, arch)
    mean = geometric_mean(ratios)
    print(f"{len(ratios)} problems: the default plan takes {mean:.3f} times the best")
    print(f"90th percentile {np.percentile(ratios, 90):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    typer.run(main)
