"""A plan, which is data, and the executor that runs it. Neither knows any operator.

A plan counts its values in one list: the call's raw arguments, then its outputs, then its
temporaries.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.output import Output
from stridewise.core.view import VECTOR_BYTES
from stridewise.runtime.launch import solution
from stridewise.runtime.launch.solution import Solution

Arguments = Sequence[Any]  # as PyTorch's dispatcher passes them
Outputs = Sequence[Tensor | None]

RUN_TIME = "any run-time scalar"  # the guard of such an argument


class TensorGuard(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: int
    misalignment: int  # in bytes
    requires_grad: bool
    dispatch_keys: int  # these tell a plain tensor from a negated view or a subclass


def guard_of(argument: object) -> Hashable:
    """Equal for the arguments that one plan serves."""
    if isinstance(argument, Tensor):
        return TensorGuard(
            argument.shape,
            argument.stride(),
            argument.dtype,
            argument.get_device(),
            argument.data_ptr() % VECTOR_BYTES,
            argument.requires_grad,
            torch_api.dispatch_keys(argument),
        )
    if isinstance(argument, list):
        return tuple(argument)
    # As text, -0.0 differs from 0.0, and NaN equals itself.
    return repr(argument) if isinstance(argument, float | complex) else argument


class Guards(NamedTuple):
    """All that a plan depends on."""

    entry: Hashable  # the way in
    choice: Hashable
    switches: Hashable  # those of PyTorch's settings that the operator reads
    arguments: tuple[Hashable, ...]


class Fallback(NamedTuple):
    """Leaves a call to stock. In a plan, it leaves the outputs that the plan does not make."""

    reason: str
    changes: Mapping[int, object] = {}  # stock gets these values, by the argument's position


class Step(NamedTuple):
    solution: Solution
    operands: tuple[int | None, ...]  # for each slot, the value whose address fills it


class Plan(NamedTuple):
    device: torch.device
    outputs: tuple[Output, ...]
    temporaries: tuple[Output, ...]  # the last is the steps' workspace, if any step has one
    scalars: Mapping[str, int]  # the position of each run-time scalar among the arguments
    steps: tuple[Step, ...]
    returned: tuple[int | None, ...]  # values
    remainder: Fallback | None
    solver: str  # this and the count of layout copies are for the trace
    copies: int


class NoWorkspace(torch.OutOfMemoryError):
    """Nothing was launched, because a temporary could not be allocated."""


def execute(plan: Plan, arguments: Arguments) -> Outputs:
    device = plan.device
    if device.index is not None and device.index != torch_api.current_device():
        with torch.cuda.device(device.index):
            return execute(plan, arguments)
    outputs = [solution.allocate(o.shape, o.strides, o.dtype, device) for o in plan.outputs]
    try:
        scratch = [solution.allocate(t.shape, t.strides, t.dtype, device) for t in plan.temporaries]
    except torch.OutOfMemoryError:
        raise NoWorkspace from None
    for output, tensor in zip(plan.outputs, outputs, strict=True):
        if output.fill:
            tensor.random_() if output.fill == "random" else tensor.zero_()
    values = [*arguments, *outputs, *scratch]
    scalars = {name: float(arguments[position]) for name, position in plan.scalars.items()}
    for step in plan.steps:
        addresses = [0 if i is None else values[i].data_ptr() for i in step.operands]
        workspace = scratch[-1].data_ptr() if step.solution.workspace_bytes else 0
        step.solution.launch(addresses, workspace, scalars)
    return [None if i is None else values[i] for i in plan.returned]
