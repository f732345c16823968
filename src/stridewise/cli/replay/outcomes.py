"""Checks and times the problems of a log against stock."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from stridewise.cli.bench import operators as bench
from stridewise.cli.replay.commands import Command, elements
from stridewise.core.errors import Unsupported, require
from stridewise.ops.common.case import Job
from stridewise.runtime.handle import Handle
from stridewise.runtime.settings import Settings
from stridewise.runtime.tuning.timing import Stopwatch

# For each element of the operands: themselves, both results, and the reference's wide copies.
_BYTES = {"fp32": 40, "fp16": 24, "bf16": 24}
_INTERPRETER_BYTES = 1 << 28


@dataclass
class Outcome:
    """The times are of one call, in all its passes."""

    solver: str | None = None
    stock_us: float | None = None
    ours_us: float | None = None
    failure: str | None = None
    wrong: bool = False
    stock_wrong: bool = False


def jobs_of(command: Command) -> list[Job]:
    case, layout, passes, dtype = command
    return [Job(case, layout, which, dtype) for which in passes]


def require_memory(command: Command, device: torch.device) -> None:
    needed, free = elements(command.case) * _BYTES[command.dtype], _INTERPRETER_BYTES
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(device)[0]
    require(
        needed <= free,
        f"too large: checking it takes {needed / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free",
    )


def replay(command: Command, handle: Handle, ours: Settings, stopwatch: Stopwatch) -> Outcome:
    try:
        require_memory(command, handle.device)
        rows = [bench.measure(job, handle, ours, stopwatch) for job in jobs_of(command)]
    except (
        Unsupported,
        RuntimeError,
    ) as error:  # out of memory, or a problem that the vendor refuses
        return Outcome(failure=str(error).partition("\n")[0])
    solver = "+".join(dict.fromkeys(name for row in rows for name in row.solver.split("+")))
    if any(row.ours_us is None for row in rows):
        return Outcome(solver, failure="the results differ", wrong=True)
    times = sum(r.stock_us for r in rows), sum(r.ours_us or 0 for r in rows)
    return Outcome(solver, *times, stock_wrong=any(row.stock_wrong for row in rows))
