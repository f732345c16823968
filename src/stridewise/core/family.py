"""What the runtime asks of an operator family."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from stridewise.core.recipe import Recipe
from stridewise.device.arch import Arch

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Unsupported(Exception):
    """The problem is left to the vendor. The message is the reason that a trace shows."""


class NotNow(Unsupported):
    """As `Unsupported`, for this call only."""


class Candidate(NamedTuple):
    microseconds: float  # predicted
    solver: str
    config: Any  # the family's own, hashable


class Answer(NamedTuple):
    slot: int  # of an operand that is written
    exact: Tensor
    typical: float = 0.0  # the size of a sum of these operands, had nothing cancelled by chance
    slack: Tensor | float = 0.0  # the error that each element may have from rounding on the way


class Trial(NamedTuple):
    """Seeded operands for a problem, and its answers."""

    operands: list[Tensor | None]  # by slot
    answers: list[Answer]
    tf32: bool = False

    @property
    def results(self) -> list[Tensor]:
        return [cast("Tensor", self.operands[answer.slot]) for answer in self.answers]

    @property
    def addresses(self) -> list[int]:
        return [0 if tensor is None else tensor.data_ptr() for tensor in self.operands]


class Family(Protocol):
    """A module with these names. All up to `proxies` touch no device. It may also have:

    vendor_is_on()                  whether the library that we compare with is switched on, and
                                    can be trusted
    vendor_fault(problem, arch)     what the vendor is known to get wrong in it, if anything
    likely_next(problem, training)  problems whose kernels are worth compiling ahead, the most
                                    urgent first
    branches(candidate)             candidates that together run all of this one's kernels, down
                                    each branch that a config decides at run time

    A problem is a named tuple. A spot check sizes it by the views in it, and by its `flops` and
    `taps` if it has them.
    """

    NAME: str
    KERNEL_PACKAGES: tuple[str, ...]  # where the device code that it launches stands

    def candidates(self, problem: Any, arch: Arch, only_best: bool = False) -> list[Candidate]:
        """Every way to solve the problem, the fastest first. Raises `Unsupported` if none."""

    def build(self, problem: Any, arch: Arch, candidate: Candidate) -> Recipe: ...

    def leave_to_vendor(self, problem: Any, arch: Arch, microseconds: float) -> str | None:
        """Why `auto` should not take a problem for which we predict that time, if so."""

    def describe(self, problem: Any) -> str: ...

    def proxies(
        self, problem: Any, arch: Arch, candidate: Candidate
    ) -> Iterator[tuple[Any, Candidate]]:
        """Problems of a modest size that may well run on the same kernels, most searching first."""

    def make_trial(self, problem: Any, device: torch.device, on_host: bool = False) -> Trial:
        """With `on_host`, the answer is worked out on the CPU in float64."""

    def vendor_call(self, problem: Any, trial: Trial) -> Callable[[], object] | None:
        """What stock PyTorch would run."""
