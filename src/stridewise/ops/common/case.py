"""A case is one call of an operator, which the benchmark times and the self-test checks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from stridewise.core.family import Trial
from stridewise.core.tensors import DTYPES
from stridewise.core.view import dense_strides
from stridewise.device.arch import INTERPRETER, Arch
from stridewise.runtime import settings
from stridewise.runtime.dispatch.operator import Task
from stridewise.runtime.handle import Handle

Device = torch.device | str
Step = Callable[[], Sequence[Tensor]]
Forward = Callable[..., Tensor]

LAYOUTS = ("last", "first")


class TimedPass(NamedTuple):
    """A pass through PyTorch's own functions, on whichever kernels are switched on."""

    step: Step
    # The floor follows from these two, or else from the time of a copy.
    flops: float = 0
    nbytes: float = 0
    copy: Callable[[], object] | None = None
    trial: Trial | None = None  # with our own reference's answer
    exact: Step | None = None  # the step in float64
    compiled: Callable[[Callable[[Forward], Forward]], Step] | None = None  # takes the compiler


class Case(Protocol):
    @property
    def family(self) -> str:
        """As `stridewise bench` takes it. Convolutions have several."""

    @property
    def name(self) -> str: ...

    @property
    def layouts(self) -> Sequence[str]: ...

    @property
    def passes(self) -> Sequence[str]: ...

    def tasks(
        self, layout: str, which: str, dtype: str = "bf16", arch: Arch = INTERPRETER
    ) -> Sequence[Task]:
        """What the operators make of a pass. This needs no device."""

    def timed_pass(self, layout: str, which: str, dtype: str, on: Handle) -> TimedPass: ...


class Job(NamedTuple):
    case: Case
    layout: str
    which: str
    dtype: str = "bf16"

    def tasks(self, arch: Arch) -> Sequence[Task]:
        return self.case.tasks(self.layout, self.which, self.dtype, arch)


class Probe(NamedTuple):
    """A call for the self-test alone, of a solver that no benchmark case reaches."""

    tasks: Callable[[Arch], Sequence[Task]]


def jobs_of(cases: Iterable[Case], *wanted: Sequence[str]) -> list[Job]:
    """Of the `wanted` layouts, passes and dtypes, those that each case has."""
    return [
        Job(case, layout, which, dtype)
        for case in cases
        for layout, which, dtype in product(*wanted)
        if layout in case.layouts and which in case.passes
    ]


def operand(shape: Sequence[int], layout: str, dtype: str, device: Device) -> Tensor:
    strides = dense_strides(shape, layout == "last")
    tensor = torch.empty_strided(shape, strides, dtype=DTYPES[dtype], device=device)
    return tensor if tensor.is_meta else tensor.normal_()


def backward_step(forward: Callable[[], Tensor], leaves: Sequence[Tensor], grad: Tensor) -> Step:
    """A backward pass alone. Stock and we each record a graph of our own, once."""
    outputs: dict[object, Tensor] = {}

    def backward() -> Sequence[Tensor]:
        if settings.active not in outputs:
            outputs[settings.active] = forward()
        return torch.autograd.grad(outputs[settings.active], leaves, grad, retain_graph=True)

    return backward
