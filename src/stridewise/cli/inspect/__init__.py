"""`stridewise inspect`: the plans and kernels that a card would get, on a machine without it."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, TypedDict

import typer

from stridewise.cli.common import (
    Dtypes,
    Layouts,
    Names,
    Passes,
    benchmark_jobs,
    check_options,
    compile_with_progress,
    fail,
    logged_calls,
)
from stridewise.core.errors import Unsupported, refusal
from stridewise.device import arch as archs

if TYPE_CHECKING:
    from stridewise.ops.common.case import Job


class _Plan(TypedDict, total=False):
    name: str
    solver: str | None  # None if the call is left to stock
    config: object  # only with a solver
    reason: str  # only without one
    kernels: list[dict[str, object]]


def inspect(
    arch: Annotated[str, typer.Option(help="As in gfx950 or sm_89.")],
    names: Annotated[
        Names,
        typer.Argument(help="The benchmark's families or cases, or a log as `replay` takes it."),
    ] = None,
    units: Annotated[
        int | None, typer.Option(min=1, help="Compute units. The default is a typical card's.")
    ] = None,
    layout: Layouts = None,
    passes: Passes = None,
    dtype: Dtypes = None,
    solver: Annotated[str | None, typer.Option(help="Plan with this solver alone.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")] = False,
) -> None:
    """Show each plan, and what its kernels use of the card. Needs no GPU."""
    os.environ.pop("TRITON_INTERPRET", None)  # a process that interprets cannot compile
    from stridewise.cli.bench.operators import needed_kernels
    from stridewise.runtime.jit.triton_api import require_target
    from stridewise.runtime.jit.workers import compiles

    try:
        target = archs.named(arch, units)
    except ValueError as error:
        fail(str(error), 2)
    if why := refusal(require_target, target):
        fail(str(why), 2)
    jobs = _jobs(names or [], layout, passes, dtype, solver)
    variants = needed_kernels([job for _, job in jobs], target, solver)
    if variants and not target.is_known and not compiles(variants[0], target):
        fail(f"this version of Triton cannot compile for {target.name}", 2)
    if len(variants) > 4:
        compile_with_progress(variants, target)
    plans = [plan for name, job in jobs for plan in _plans(name, job, target, solver)]
    typer.echo(json.dumps(plans, indent=1) if as_json else "\n".join(_lines(plans, target)))
    if any("error" in kernel for plan in plans for kernel in plan["kernels"]):
        fail("a kernel does not compile, or does not fit")


def _jobs(
    names: list[str], layouts: Names, passes: Names, dtypes: Names, solver: str | None
) -> list[tuple[str, Job]]:
    """With their names. The options choose among a log's jobs as among the benchmark's."""
    logs = [name for name in names if _is_log(name)]
    cases = [name for name in names if name not in logs]
    check_options(layouts, passes, dtypes, solver)
    jobs = [
        (name, job)
        for log in logs
        for name, job in _logged_jobs(log)
        if all(
            not wanted or value in wanted
            for value, wanted in zip(
                (job.layout, job.which, job.dtype), (layouts, passes, dtypes), strict=True
            )
        )
    ]
    if cases or not logs:
        found = benchmark_jobs(cases, layouts, passes, dtypes, solver)
        jobs += [
            (" ".join([job.case.name, job.layout, job.which, job.dtype]), job) for job in found
        ]
    return jobs or fail("no problem in the log has such a layout, pass and dtype", 2)


def _is_log(name: str) -> bool:
    """A pipe is one, and a folder that is named like a family is not."""
    if os.path.exists(name) and not os.path.isdir(name):
        return True
    return name == "-" or name.endswith((".log", ".txt")) or bool(os.path.dirname(name))


def _logged_jobs(log: str) -> Iterator[tuple[str, Job]]:
    from stridewise.cli.replay.outcomes import jobs_of
    from stridewise.cli.replay.wording import summary

    for command in logged_calls(log):
        for job in jobs_of(command):
            yield summary(command._replace(passes=(job.which,))), job


def _plans(name: str, job: Job, arch: archs.Arch, solver: str | None) -> Iterator[_Plan]:
    from stridewise.cli.bench.operators import Planned, default_plans
    from stridewise.cli.inspect.resources import resources_of
    from stridewise.runtime.identity import plain
    from stridewise.runtime.jit.triton_api import KernelError, compile_variant
    from stridewise.runtime.jit.variant import lower

    planned: list[Planned] = []
    declined: list[_Plan] = []
    try:
        planned += default_plans(job, arch, solver)
    except Unsupported as reason:
        declined = [{"name": name, "solver": None, "reason": str(reason), "kernels": []}]
    for family, problem, best in planned:
        kernels = []
        for launch in family.build(problem, arch, best).launches:
            kernel = {"kernel": launch.kernel.removeprefix("stridewise.ops."), "grid": launch.grid}
            try:
                compiled = compile_variant(lower(launch, arch.platform).variant, arch)
                resources = dataclasses.asdict(resources_of(compiled, arch))
                kernel |= {"options": launch.options, **resources}
            except KernelError as error:
                kernel["error"] = str(error)
            kernels.append(kernel)
        yield {
            "name": name,
            "solver": best.solver,
            "config": plain(best.config),
            "kernels": kernels,
        }
    yield from declined


def _words(config: object) -> str:
    if isinstance(config, dict):
        pairs = [(key, _words(value)) for key, value in config.items() if value]
        return " ".join(text if key[:4] == "tile" else f"{key}={text}" for key, text in pairs)
    return "; ".join(map(_words, config)) if isinstance(config, list) else str(config)


def _lines(plans: list[_Plan], arch: archs.Arch) -> Iterator[str]:
    memory = "LDS" if arch.platform == "hip" else "shared memory"
    card = f"{arch.name}: {arch.num_sms} compute units, waves of {arch.warp_size}"
    yield f"{card}. Compiled, not run."
    for plan in plans:
        yield f"\n{plan['name']}"
        yield (
            f"  {plan['solver']}: {_words(plan['config'])}"
            if plan["solver"]
            else f"  stock: {plan['reason']}"
        )
        for kernel in plan["kernels"]:
            blocks = f"{kernel['grid']} blocks" if kernel["grid"] else "started only at other sizes"
            yield f"  {kernel['kernel']}, {blocks}"
            yield f"    {kernel.get('error') or _usage(kernel, memory)}"


def _usage(kernel: dict[str, object], memory: str) -> str:
    return (
        f"{kernel['matrix_instruction'] or 'no matrix instruction'}, "
        f"loads of {kernel['load_bytes']} bytes, {kernel['registers']} registers, "
        f"{kernel['spills']} spills, {kernel['shared_bytes']} bytes of {memory}, "
        f"occupancy {kernel['occupancy']}"
    )
