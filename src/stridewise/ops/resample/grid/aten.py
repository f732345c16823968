"""The ATen entry points of `grid_sample`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from stridewise.core.errors import require_valid
from stridewise.ops.common.kept import is_kept, run_kept
from stridewise.ops.resample.grid.operator import GRID_SAMPLE, GridArgs
from stridewise.runtime.dispatch import hooks
from stridewise.runtime.settings import Settings

_OP = "grid_sample"


def _forward(
    rank: int, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool
) -> GridArgs:
    require_valid(x.dim() == rank + 2, "the input has the wrong rank")
    return GridArgs(x, grid, mode, padding, corners)


def _backward(
    rank: int,
    grad: Tensor,
    x: Tensor,
    grid: Tensor,
    mode: int,
    padding: int,
    corners: bool,
    output_mask: Sequence[bool],
) -> GridArgs:
    args = _forward(rank, x, grid, mode, padding, corners)
    return args._replace(grad=grad, of_input=output_mask[0])


for rank in (2, 3):
    GRID_SAMPLE.aten(f"grid_sampler_{rank}d", op=_OP)(partial(_forward, rank))
    GRID_SAMPLE.aten(f"grid_sampler_{rank}d_backward", op=f"{_OP}_backward")(
        partial(_backward, rank)
    )


@GRID_SAMPLE.aten("cudnn_grid_sampler", op=_OP, on_cpu=False)
def _cudnns(x: Tensor, grid: Tensor) -> GridArgs:
    """PyTorch calls this for bilinear sampling with zeros and aligned corners."""
    return _forward(2, x, grid, 0, 0, True)


def _kept(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor | None:
    """Autocast has already promoted the operands. A deterministic run needs stock's own choice of a
    kernel for the input's gradient, since only cuDNN's does not raise."""
    if x.requires_grad and torch.are_deterministic_algorithms_enabled():
        return None
    args = GridArgs(x, grid, mode, padding, corners)
    return run_kept(GRID_SAMPLE, _OP, "grid_sampler_2d", args) if is_kept(x) else None


def install(active: Settings) -> None:
    hooks.install(GRID_SAMPLE)
    if active.keep_channels_last:
        hooks.override_composite("grid_sampler", "resample", _kept)
