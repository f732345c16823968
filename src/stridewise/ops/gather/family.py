"""Makes a family of the engine. It has no vendor call to time, since coalescing has lost the
dimensions of PyTorch's op."""

from __future__ import annotations

from math import prod

import torch

from stridewise.core.family import Family
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import require_large
from stridewise.ops.gather import problem as problems
from stridewise.ops.gather import proxy, reference, solver
from stridewise.ops.gather.problem import Problem


def _require_gain(problem: Problem, arch: Arch, microseconds: float) -> None:
    """Many of stock's gradients add atomically, in their own dtype. That loses accuracy in 16 bits,
    and raises in a deterministic run."""
    is_half = problem.source.precision == "half"
    if not (problem.backward and (is_half or torch.are_deterministic_algorithms_enabled())):
        require_large(max(prod(problem.source.shape), prod(problem.result.shape)), arch)


def gather_family(name: str) -> Family[Problem]:
    return Family(
        name=name,
        packages=(name, "gather", "common"),
        solvers={"gather": solver},
        describe=problems.describe,
        proxies=proxy.proxies,
        make_trial=reference.make_trial,
        require_gain=_require_gain,
    )
