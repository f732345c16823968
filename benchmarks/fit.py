"""Fits a generation's cost tables to the output of `sweep.py`. Needs SciPy.

python benchmarks/fit.py sm_90 times.jsonl ...          # rewrites the tables
python benchmarks/fit.py sm_90 times.jsonl --check      # only scores them
python benchmarks/fit.py sm_90 times.jsonl --specialists  # leaves the vendor's rates
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import typer

from stridewise.device.arch import TARGETS, Arch
from stridewise.ops.common.costs import Cost, predict
from stridewise.ops.conv import configs, ranking
from stridewise.ops.conv.common import routes
from stridewise.ops.conv.configs import Tile
from stridewise.ops.conv.policy import Rates, kind_of, vendor_time
from stridewise.ops.conv.problem import ConvProblem, flattened
from stridewise.ops.conv.solvers.interface import everything
from stridewise.tools.cases import ConvCase

_MIN_SAMPLES = 2
_VENDOR_GUESS = Rates(5.0, 5.5e6, 50e3, 21e3)
_OPTIMISM = 3.0  # overrating the vendor's time costs this many times as much as underrating it


class Swept(NamedTuple):
    problem: ConvProblem
    layout: str
    stock: float
    times: dict[tuple[str, ranking.Config], float]


def read(paths: Sequence[Path]) -> list[Swept]:
    sweeps = []
    for line in (line for path in paths for line in path.read_text().splitlines()):
        record = json.loads(line)
        times = {
            (solver, ranking.Config(route, Tile(*tile), num_splits)): time
            for solver, (route, tile, num_splits), time, _ in record["times"]
            if time is not None
        }
        problem = ConvCase.from_json(record["case"]).problem(*record["setting"])
        sweeps.append(Swept(problem, record["setting"][0], record["stock"], times))
    return sweeps


def _least_squares(
    errors: Callable[[Any], Any], guess: Sequence[float], trust: Sequence[float]
) -> list[float]:
    """Positive parameters, each held to its guess by its `trust`. Outliers count little."""
    from scipy.optimize import least_squares

    def residuals(logs: Any) -> Any:
        return np.concatenate([errors(np.exp(logs) * guess), logs * trust])

    logs = least_squares(residuals, np.zeros(len(guess)), loss="soft_l1", f_scale=0.05).x
    return [float(f"{value:.4g}") for value in np.exp(logs) * guess]


def fit_tiles(sweeps: Sequence[Swept], arch: Arch) -> dict[tuple[str, Tile], list[float]]:
    samples: dict[tuple[str, Tile], list[tuple[Any, ...]]] = defaultdict(list)
    for problem, _, _, times in sweeps:
        problem = flattened(problem)
        repack_times = dict(
            routes.routes(problem, arch.num_sms) + routes.routes(problem, arch.num_sms, False)
        )
        for (solver, (route, tile, num_splits)), time in times.items():
            inner = routes.routed(problem, route)
            choices = ranking.SOLVERS[solver].choices(inner, arch, everything)
            for known, _, work in () if isinstance(choices, str) else choices:
                special = solver in ranking.SPECIALISTS
                if known == tile and route in repack_times and (special or work.slowdown == 1):
                    key = (
                        f"{solver}.{problem.kernel}.{configs.ANY if special else problem.precision}"
                    )
                    samples[key, known].append((work, num_splits, repack_times[route], time))

    def fitted(key: str, tile: Tile) -> list[float]:
        def errors(values: Any) -> Any:
            cost, num_sms = Cost(*map(float, values)), arch.num_sms
            ratios = [
                (repack_us + predict(cost, tile.blocks_per_sm, work, num_splits, num_sms)) / time
                for work, num_splits, repack_us, time in samples[key, tile]
            ]
            if key.endswith(configs.ANY):  # few sweeps leave an SM short of blocks
                tie = cost.lone_step / (cost.step * configs.lone_share(tile))
                ratios += [tie ** (0.05 * len(ratios) ** 0.5)] * 4
            return np.log(ratios)

        return _least_squares(errors, configs.estimate(tile, key), (1.0, 0.1, 0.02, 0.05, 0.03))

    return {key: fitted(*key) for key, timed in samples.items() if len(timed) >= _MIN_SAMPLES}


def fit_vendor(sweeps: Sequence[Swept], arch: Arch) -> dict[str, dict[str, float]]:
    samples: dict[str, list[Swept]] = defaultdict(list)
    for swept in sweeps:
        # Only in these cases does stock's time include no layout copies.
        if swept.stock and swept.layout == "last" and len(swept.problem.stride) > 1:
            samples[kind_of(swept.problem)].append(swept)

    def fitted(timed: list[Swept]) -> list[float]:
        def errors(values: Any) -> Any:
            logs = np.log(
                [vendor_time(s.problem, Rates(*values), arch.num_sms) / s.stock for s in timed]
            )
            return np.where(logs > 0, _OPTIMISM * logs, logs)

        slower = 2 if timed[0].problem.tf32 else 1
        return _least_squares(
            errors,
            _VENDOR_GUESS._replace(flops=_VENDOR_GUESS.flops / slower),
            (0.3, 0.05, 0.1, 0.1),
        )

    return {kind: Rates(*fitted(timed))._asdict() for kind, timed in sorted(samples.items())}


def write(table: dict[str, Any], path: Path) -> None:
    def text(rows: list[Any] | dict[str, float]) -> str:
        if isinstance(rows, dict):
            return json.dumps(rows)
        return "[\n" + ",\n".join(f"    {json.dumps(row)}" for row in rows) + "\n  ]"

    path.write_text("{\n" + ",\n".join(f'  "{k}": {text(v)}' for k, v in table.items()) + "\n}\n")


def regrets(sweeps: Sequence[Swept], arch: Arch) -> list[float]:
    """For each problem, the time of the best-ranked candidate that was timed, over the least."""
    ratios = []
    for problem, _, _, times in sweeps:
        ranked = [times[c[1:]] for c in ranking.candidates(problem, arch) if c[1:] in times]
        if ranked:
            ratios.append(ranked[0] / min(times.values()))
    return ratios


def main(target: str, paths: list[Path], check: bool = False, specialists: bool = False) -> None:
    arch, sweeps = TARGETS[target], read(paths)
    if not check:
        costs = fit_tiles(sweeps, arch)
        table = configs.table(arch.generation)
        for key, rows in table.items():
            for row in () if key.startswith("vendor") else rows:
                if cost := costs.get((key, configs.tile_of(row))):
                    row["cost"] = Cost(*cost)._asdict()
        table.update({} if specialists else fit_vendor(sweeps, arch))
        write(table, configs.FOLDER / f"{arch.generation}.json")
        configs.tiles_for.cache_clear()
    ratios = regrets(sweeps, arch)
    mean = geometric_mean(ratios)
    print(f"{len(ratios)} problems: the default plan takes {mean:.3f} times the best")
    print(f"90th percentile {np.percentile(ratios, 90):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    typer.run(main)
