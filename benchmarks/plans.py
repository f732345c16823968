"""Prints the plan of every benchmark case on every card. It needs no GPU.

    python benchmarks/plans.py > before.txt

A change that must not alter planning leaves the output as it is. A line has values and no names,
so it also stays the same when fields or kernels are renamed.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stridewise.cli.bench.operators import default_plans
from stridewise.device.arch import TARGETS, Arch
from stridewise.ops.common.case import LAYOUTS, Job, jobs_of
from stridewise.ops.families import benchmark_cases


def _values(config: Any) -> Any:
    return [_values(item) for item in config] if isinstance(config, tuple) else config


def _lines(job: Job, arch: Arch) -> Iterator[str]:
    for family, problem, best in default_plans(job, arch, None):
        taken = family.gains(problem, arch, best.microseconds)
        recipe = family.build(problem, arch, best)
        grids, workspace = [launch.grid for launch in recipe.launches], sum(recipe.scratch.values())
        yield f"{best.solver} {_values(best.config)} auto={taken} grids={grids} bytes={workspace}"


def main() -> None:
    cases = benchmark_cases()
    passes = sorted({which for case in cases for which in case.passes})
    for arch in TARGETS.values():
        for job in jobs_of(cases, LAYOUTS, passes, ("bf16", "fp32")):
            for line in _lines(job, arch):
                print(arch.name, job.case.name, job.layout, job.which, job.dtype, line)


if __name__ == "__main__":
    main()
