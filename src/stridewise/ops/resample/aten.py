"""The ATen entry points of interpolation."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from stridewise.ops.common.kept import is_kept, run_kept, scaled_sizes
from stridewise.ops.common.layouts import suggests_channels_last
from stridewise.ops.resample.grid import aten as grid
from stridewise.ops.resample.operator import INTERPOLATE, RANKS, InterpolateArgs, aten_name
from stridewise.runtime.dispatch import hooks
from stridewise.runtime.settings import Settings

Ints = Sequence[int]


def _forward(
    mode: str, x: Tensor, sizes: Ints, align_corners: bool, *scales: float | None
) -> InterpolateArgs:
    return InterpolateArgs(
        x, mode, sizes, align_corners, [s or 0.0 for s in scales], suggests_channels_last(x)
    )


def _backward(
    mode: str, grad: Tensor, sizes: Ints, shape: Ints, align_corners: bool, *scales: float | None
) -> InterpolateArgs:
    last = mode != "bicubic" and suggests_channels_last(grad)
    return InterpolateArgs(
        grad, mode, sizes, align_corners, [s or 0.0 for s in scales], last, shape
    )


for mode in RANKS:
    name, op = aten_name(mode), f"upsample_{mode}"
    INTERPOLATE.aten(name, op=op)(partial(_forward, mode))
    INTERPOLATE.aten(f"{name}_backward", op=f"{op}_backward")(partial(_backward, mode))


def _kept(
    mode: str, x: Tensor, sizes: Ints | None, align_corners: bool, scales: Sequence[float] | None
) -> Tensor | None:
    rank = RANKS[mode]
    if not (is_kept(x) and (sizes := scaled_sizes(x, rank, sizes, scales))):
        return None
    args = InterpolateArgs(x, mode, sizes, align_corners, tuple(scales or [0.0] * rank))
    return run_kept(INTERPOLATE, f"upsample_{mode}", aten_name(mode), args)


def install(active: Settings, ours: bool) -> None:
    if ours:
        hooks.install(INTERPOLATE)
        grid.install(active)
        for mode in RANKS if active.keep_channels_last else ():
            hooks.override_composite(f"{aten_name(mode)}.vec", "resample", partial(_kept, mode))
