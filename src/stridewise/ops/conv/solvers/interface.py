"""What a convolution solver's module provides, and the checks and launch code that they share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from math import gcd, prod
from typing import NamedTuple, Protocol

from stridewise.core.errors import require
from stridewise.core.recipe import Const, Int, Recipe
from stridewise.core.view import View, cdiv
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Cost, Work
from stridewise.ops.common.epilogue import PLAIN
from stridewise.ops.common.options import launch_options
from stridewise.ops.common.walks import divisor
from stridewise.ops.conv.configs import Tile
from stridewise.ops.conv.problem import PARTIALS, ConvProblem
from stridewise.ops.layout.repack import add_repack, partial_sums, stacked

Choices = Iterable[tuple[Tile, Cost, Work]]
MayWin = Callable[[float], bool]  # given a lower bound in microseconds: can such a choice win?


class Algorithm(Protocol):
    """A module with these names, of which `ranking.py` makes a `Solver`. Each check raises
    `Unsupported`, with the reason."""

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


def one_split(problem: ConvProblem, num_splits: int) -> ConvProblem:
    """The problem that the first split computes."""
    if num_splits == 1:
        return problem
    result, partial = problem.result, partial_sums(problem.result, PARTIALS)
    x, w, y = (partial if view is result else view for view in (problem.x, problem.w, problem.y))
    return problem._replace(x=x, w=w, y=y, epilogue=PLAIN)


def is_dense_filter(w: View) -> bool:
    """Whether a filter lies as [out, tap, channel], which is how Hopper's wgrad kernels write."""
    return w.aligned and w.strides == partial_sums(w, PARTIALS).strides


class Launcher(NamedTuple):
    """Adds to a recipe the launches of one tile. Arguments go in the kernel's order."""

    recipe: Recipe
    problem: ConvProblem
    arch: Arch
    tile: Tile
    num_splits: int

    def launch(self, kernel: str, grid: int, /, **arguments: object) -> None:
        options, num_xcds = launch_options(self.arch, self.tile), Const(self.arch.num_xcds)
        self.recipe.launch(kernel, grid, options, **arguments, NUM_XCDS=num_xcds)

    def fprop_dgrad(
        self, kernel: str, grid: int, weights: dict[str, View], /, **arguments: object
    ) -> None:
        """Fills in the leading pointers around that of the `weights`, unless they are given."""
        problem, epilogue = self.problem, self.problem.epilogue
        pointers = {"p_source": problem.source, **weights, "p_result": problem.result}
        fused = {"p_bias": epilogue.bias, "p_residual": epilogue.residual}
        self.launch(kernel, grid, **{**pointers, **fused, **arguments})

    def wgrad(
        self,
        kernel: str,
        order: tuple[int, ...],
        steps: int,
        parts: int = 1,
        /,
        **arguments: object,
    ) -> None:
        """A specialist's wgrad and its reduction. `order` counts the blocks of one split, which
        writes `parts` partial sums. The counts of steps go before the upper-case constants."""
        p_w, split_stride = self.reserve_splits(self.num_splits * parts)
        constants = {name: arguments.pop(name) for name in list(arguments) if name.isupper()}
        self.launch(
            kernel,
            prod(order) * self.num_splits,
            p_x=self.problem.x,
            p_y=self.problem.y,
            p_w=p_w._replace(aligned=False),
            order=tuple(map(divisor, order)),
            **arguments,
            steps=steps,
            split_steps=cdiv(steps, self.num_splits),
            split_stride=split_stride.value,
            **constants,
        )
        self.reduce_splits(self.num_splits * parts)

    def repack(self, source: View, copy: View) -> View:
        self.recipe.reserve(copy)
        add_repack(self.recipe, self.arch, source, copy)
        return copy

    @contextlib.contextmanager
    def dense_filter(self) -> Iterator[View]:
        """Gives the launch within its result as [split, out, tap, channel]. If that is not w
        itself, a launch follows that makes w of it."""
        w, count = self.problem.w, self.num_splits
        if count == 1 and is_dense_filter(w):
            yield w
            return
        partial = partial_sums(w, PARTIALS)._replace(dtype="fp32" if count > 1 else w.dtype)
        self.recipe.reserve(partial, count)
        yield stacked(partial, count)
        add_repack(self.recipe, self.arch, partial, w, num_splits=count)

    def reserve_splits(self, count: int) -> tuple[View, Int]:
        """Returns the memory for the splits' fp32 partial sums, and the stride between them."""
        if count == 1:
            return self.problem.result, Int(0, "i32", 16)
        partial = partial_sums(self.problem.result, PARTIALS)
        self.recipe.reserve(partial, count)
        return stacked(partial, count), Int(partial.span, "i32", gcd(partial.span, 4))

    def reduce_splits(self, count: int) -> None:
        result, epilogue = self.problem.result, self.problem.epilogue
        if count > 1:
            partial = partial_sums(result, PARTIALS)
            add_repack(self.recipe, self.arch, partial, result, epilogue, count)
