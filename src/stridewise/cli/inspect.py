"""`stridewise inspect`: the plans and kernels that a card would get, on a machine without it."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

from stridewise.cli.common import benchmark_jobs, fail, logged_calls
from stridewise.runtime import arch as archs

if TYPE_CHECKING:
    from stridewise.tools.bench import Job

Names = list[str] | None


def inspect(
    arch: Annotated[str, typer.Option(help="As in gfx950 or sm_89.")],
    names: Annotated[
        Names,
        typer.Argument(help="The benchmark's families or cases, or a log as `replay` takes it."),
    ] = None,
    units: Annotated[
        int | None, typer.Option(min=1, help="Compute units. The default is a typical card's.")
    ] = None,
    layout: Annotated[Names, typer.Option(help="last or first. The default is both.")] = None,
    passes: Annotated[
        Names, typer.Option("--pass", help="fwd, dgrad, wgrad or train. The default is all.")
    ] = None,
    dtype: Annotated[Names, typer.Option(help="bf16 (the default), fp16 or fp32.")] = None,
    solver: Annotated[str | None, typer.Option(help="Plan with this solver alone.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")] = False,
) -> None:
    """Show each plan, and what its kernels use of the card. Needs no GPU."""
    os.environ.pop("TRITON_INTERPRET", None)  # a process that interprets cannot compile
    from stridewise.runtime.workers import compile_on_every_core
    from stridewise.tools.bench import needed_kernels

    try:
        target = archs.named(arch, units)
    except ValueError as error:
        fail(str(error), 2)
    logs = [name for name in names or () if name == "-" or os.path.isfile(name)]
    cases = [name for name in names or () if name not in logs]
    jobs = [named for log in logs for named in _logged_jobs(log)]
    if cases or not logs:
        found = benchmark_jobs(cases, layout, passes, dtype, solver)
        jobs += [(" ".join([job.case.name, *job[1:]]), job) for job in found]
    variants = needed_kernels([job for _, job in jobs], target, solver)
    if len(variants) > 4:
        compiling, progress = compile_on_every_core(variants, target), Console(stderr=True)
        list(track(compiling, "Compiling", len(variants), console=progress, transient=True))
    plans = [plan for name, job in jobs for plan in _plans(name, job, target, solver)]
    typer.echo(json.dumps(plans, indent=1) if as_json else "\n".join(_lines(plans, target)))
    if any("error" in kernel for plan in plans for kernel in plan["kernels"]):
        fail("a kernel does not compile, or does not fit")


def _logged_jobs(log: str) -> Iterator[tuple[str, Job]]:
    from stridewise.tools.miopen.wording import summary
    from stridewise.tools.replay import jobs_of

    for command in logged_calls(log):
        for job in jobs_of(command):
            yield summary(command._replace(passes=(job.which,))), job


def _plans(name: str, job: Job, arch: archs.Arch, solver: str | None) -> Iterator[dict[str, Any]]:
    from stridewise.runtime.identity import plain
    from stridewise.runtime.triton_api import KernelError, compile_variant
    from stridewise.runtime.variant import lower
    from stridewise.tools.bench import default_plans
    from stridewise.tools.resources import resources_of

    for family, problem, best in default_plans(job, arch, solver):
        if isinstance(best, str):
            yield {"name": name, "solver": None, "reason": best, "kernels": []}
            continue
        kernels = []
        for launch in family.build(problem, arch, best).launches:
            kernel = {"kernel": launch.kernel.removeprefix("stridewise.ops."), "grid": launch.grid}
            try:
                compiled = compile_variant(lower(launch, arch.platform).variant, arch)
                kernel |= {"options": launch.options} | dataclasses.asdict(
                    resources_of(compiled, arch)
                )
            except KernelError as error:
                kernel["error"] = str(error)
            kernels.append(kernel)
        yield {
            "name": name,
            "solver": best.solver,
            "config": plain(best.config),
            "kernels": kernels,
        }


def _words(config: Any) -> str:
    if isinstance(config, dict):
        pairs = [(key, _words(value)) for key, value in config.items() if value]
        return " ".join(text if key[:4] == "tile" else f"{key}={text}" for key, text in pairs)
    return "; ".join(map(_words, config)) if isinstance(config, list) else str(config)


def _lines(plans: list[dict[str, Any]], arch: archs.Arch) -> Iterator[str]:
    memory = "LDS" if arch.platform == "hip" else "shared memory"
    yield f"{arch.name}: {arch.units} compute units, waves of {arch.wave}. Compiled, not run."
    for plan in plans:
        yield f"\n{plan['name']}"
        yield (
            f"  {plan['solver']}: {_words(plan['config'])}"
            if plan["solver"]
            else f"  stock: {plan['reason']}"
        )
        for kernel in plan["kernels"]:
            yield f"  {kernel['kernel']}, {kernel['grid']} blocks"
            yield f"    {kernel.get('error') or _usage(kernel, memory)}"


def _usage(kernel: dict[str, Any], memory: str) -> str:
    return (
        f"{kernel['matrix_instruction'] or 'no matrix instruction'}, "
        f"loads of {kernel['load_bytes']} bytes, {kernel['registers']} registers, "
        f"{kernel['spills']} spills, {kernel['shared_bytes']} bytes of {memory}, "
        f"occupancy {kernel['occupancy']}"
    )
