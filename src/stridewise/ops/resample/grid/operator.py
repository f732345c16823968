"""`grid_sample`. The input's gradient is a scatter, and stays with stock, whose kernel then gives
the grid's as well."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from stridewise.core.errors import require, require_valid
from stridewise.core.tensors import Output, optional_view, require_alike, view_of
from stridewise.device.arch import Arch
from stridewise.ops.common.walks import INDEX_LIMIT
from stridewise.ops.gather.calls import require_image, result_like
from stridewise.ops.resample.grid.family import family
from stridewise.ops.resample.grid.problem import GRID, GRID_GRAD, MODES, PADDINGS, GridProblem, X, Y
from stridewise.runtime.dispatch.autograd import Differentiable, Run
from stridewise.runtime.dispatch.operator import Call, Task
from stridewise.runtime.launch.plan import Outputs

_LONGEST = 1 << 22  # positions that fp32 still tells apart, halves included


class GridArgs(NamedTuple):
    x: Tensor
    grid: Tensor
    mode: int
    padding: int
    align_corners: bool
    channels_last: bool = False  # the output's layout
    grad: Tensor | None = None  # of the output, in the backward pass
    of_input: bool = False  # whether that pass wants the input's gradient


class GridSample(Differentiable[GridArgs, GridArgs]):
    """Its backward pass gives the gradients of the input and of the grid."""

    family = family
    inputs = ("x", "grid")
    switches = staticmethod(torch.are_deterministic_algorithms_enabled)

    def describe(self, args: GridArgs, arch: Arch) -> Call:
        x, grid, grad = args.x, args.grid, args.grad
        require(not args.of_input, "the input's gradient is stock's")
        require_alike(x, grid, grad)
        require_image(grid, x.shape, (4, 5))
        fits = (len(grid), grid.shape[-1]) == (len(x), x.dim() - 2)
        require_valid(fits, "the grid does not fit the input")
        modes = MODES if x.dim() == 4 else MODES[:2]
        require(args.mode in range(len(modes)) and args.padding in range(3), "the mode is not ours")
        require(max(x.shape[2:]) < _LONGEST, "fp32 cannot tell the positions apart")
        require(prod(grid.shape[:-1]) < INDEX_LIMIT, "the positions do not fit in 32 bits")
        y = result_like(x, (*x.shape[:2], *grid.shape[1:-1]), args.channels_last)
        require_valid(grad is None or grad.shape == y.shape, "the gradient has the wrong shape")
        grid_grad = None if grad is None else Output(grid.shape, grid.dtype)
        problem = GridProblem(
            view_of(x, X),
            view_of(grid, GRID),
            y.view(Y) if grad is None else view_of(grad, Y),
            optional_view(grid_grad, GRID_GRAD),
            MODES[args.mode],
            PADDINGS[args.padding],
            args.align_corners,
        )
        operands = {X: x, GRID: grid, Y: y if grad is None else grad, GRID_GRAD: grid_grad}
        return Call([None, grid_grad] if grid_grad else [y], [Task(family, problem, operands)])

    def save(self, args: GridArgs, outputs: Outputs) -> GridArgs:
        return args

    def backward(self, saved: GridArgs, grad: Tensor, wanted: Sequence[bool], run: Run) -> Outputs:
        return run(self, saved._replace(grad=grad, of_input=wanted[0]))

    def fallback(self, args: GridArgs) -> Outputs:
        backward = getattr(torch.ops.aten, f"grid_sampler_{args.x.dim() - 2}d_backward")
        settings = (args.mode, args.padding, args.align_corners)
        return backward(args.grad, args.x, args.grid, *settings, [args.of_input, True])  # type: ignore[no-any-return]


GRID_SAMPLE = GridSample(GridArgs)
