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
    """The call falls back to stock. The message is the reason that a trace shows."""


class NotNow(Unsupported):
    """A fallback for this call only: it is not cached, so the next call is planned again."""


class Candidate(NamedTuple):
    microseconds: float  # predicted
    solver: str
    config: Any  # hashable; each family defines its own type


class Answer(NamedTuple):
    """The reference value of one result."""

    slot: int  # the result's
    exact: Tensor
    typical: float = 0.0  # a result's expected magnitude, in case the reference cancels by chance
    slack: Tensor | float = 0.0  # extra error allowed to each element for intermediate rounding


class Trial(NamedTuple):
    """Seeded test operands for a problem, and the reference's results."""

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
    """A module with these names. Only `make_trial` and `vendor_call` touch a device. Optional:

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
    KERNEL_PACKAGES: tuple[str, ...]  # the packages that hold the kernels that it launches

    def candidates(self, problem: Any, arch: Arch, only_best: bool = False) -> list[Candidate]:
        """Every way to solve the problem, the fastest first. Raises `Unsupported` if none."""

    def build(self, problem: Any, arch: Arch, candidate: Candidate) -> Recipe: ...

    def leave_to_vendor(self, problem: Any, arch: Arch, microseconds: float) -> str | None:
        """Why `auto` should fall back, given our predicted time; None if it should not."""

    def describe(self, problem: Any) -> str: ...

    def proxies(
        self, problem: Any, arch: Arch, candidate: Candidate
    ) -> Iterator[tuple[Any, Candidate]]:
        """Small problems that are likely to use the same kernels, the most thorough first."""

    def make_trial(self, problem: Any, device: torch.device, on_host: bool = False) -> Trial:
        """With `on_host`, the reference is computed on the CPU in float64."""

    def vendor_call(self, problem: Any, trial: Trial) -> Callable[[], object] | None:
        """A function that runs the trial on stock PyTorch, for timing; None if there is none."""
