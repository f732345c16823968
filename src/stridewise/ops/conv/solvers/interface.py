"""What a convolution solver's module provides. `ranking.py` makes a `Solver` of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import prod
from typing import Protocol

from stridewise.core.errors import require
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Cost, Work
from stridewise.ops.conv.common.launcher import Launcher
from stridewise.ops.conv.configs import Tile
from stridewise.ops.conv.problem import ConvProblem

Choices = Iterable[tuple[Tile, Cost, Work]]
MayWin = Callable[[float], bool]  # given a lower bound in microseconds: can such a choice win?


class Algorithm(Protocol):
    """A module with these names. Each check raises `Unsupported`, with the reason."""

    NAME: str

    def require_class(self, problem: ConvProblem, arch: Arch) -> None:
        """Checks the problem before any operand is repacked. Every problem comes here, so the
        check must be quick."""

    def choices(self, problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices:
        """What each tile would have to do. `may_win` gets stricter as the choices are taken, so
        the likeliest should come first."""

    def build(self, launcher: Launcher) -> None: ...


def require_limits(problem: ConvProblem, tensor_cores: bool = True) -> None:
    """Checks what no specialist can take."""
    readable = not tensor_cores or problem.precision != "fp32"
    require(readable, "the tensor cores cannot read these fp32 operands")
    residual, w = problem.epilogue.residual, problem.w
    alike = not residual or residual.strides == problem.result.strides
    require(alike, "the residual's layout is not the output's")
    fits = w.span < 1 << 28 and prod(problem.stride) < 1 << 16
    require(fits, "the filter or its stride is too large")
    reach = max(map(abs, problem.dilation)) * max(w.shape[2:])
    require(reach < 1 << 24, "the dilation is too large")


def fits_on_sm(arch: Arch, tile: Tile, shared_bytes: int, registers: int) -> bool:
    """Whether a block's tiles fit, and leave each thread some registers for its addresses."""
    fits = shared_bytes <= arch.shared_bytes and registers <= 168 * tile.num_warps * arch.warp_size
    return fits or arch.platform == "interpreter"
