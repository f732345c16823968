"""What the runtime asks of an operator family."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from stridewise.runtime.arch import Arch
from stridewise.runtime.recipe import Recipe

if TYPE_CHECKING:
    from torch import Tensor


class Unsupported(Exception):
    """None of our solvers takes the problem. The message is the reason that a trace shows."""


class Candidate(NamedTuple):
    microseconds: float  # predicted
    solver: str
    config: Any  # the family's own, hashable


class Trial(NamedTuple):
    """Seeded operands for a problem, and the answer."""

    operands: list[Tensor | None]  # by slot
    result: Tensor  # the operand that is written
    exact: Tensor
    tf32: bool

    @property
    def addresses(self) -> list[int]:
        return [0 if tensor is None else tensor.data_ptr() for tensor in self.operands]


class Family(Protocol):
    """A module with these names. Both functions are pure: they touch no device."""

    NAME: str

    def candidates(self, problem: Any, arch: Arch) -> list[Candidate]:
        """Every way to solve the problem, the fastest first. Raises `Unsupported` if none."""

    def build(self, problem: Any, arch: Arch, candidate: Candidate) -> Recipe: ...
