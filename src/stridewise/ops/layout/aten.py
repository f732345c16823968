"""The ATen entry points of padding and upsampling."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from stridewise.core.errors import require_valid
from stridewise.core.tensors import require_alike
from stridewise.ops.common.kept import is_kept, run_kept, scaled_sizes
from stridewise.ops.layout.operator import (
    PAD,
    PADDINGS,
    UPSAMPLE,
    UPSAMPLINGS,
    Ints,
    PadArgs,
    UpsampleArgs,
)
from stridewise.runtime.dispatch import hooks
from stridewise.runtime.settings import Settings


@PAD.aten("constant_pad_nd", op="constant_pad")
def _constant(x: Tensor, pads: Ints, value: float) -> PadArgs:
    return PadArgs(x, pads, "constant", value)


def _edge(mode: str, rank: int, x: Tensor, pads: Ints) -> PadArgs:
    require_valid(len(pads) == 2 * rank, "the padding has the wrong length")
    return PadArgs(x, pads, mode)


def _edge_backward(mode: str, rank: int, grad: Tensor, x: Tensor, pads: Ints) -> PadArgs:
    require_alike(grad, x)
    return _edge(mode, rank, grad, pads)._replace(input_shape=x.shape)


def _nearest(exact: bool, x: Tensor, sizes: Ints, *scales: float | None) -> UpsampleArgs:
    return UpsampleArgs(x, sizes, scales, exact)


def _nearest_backward(
    exact: bool, grad: Tensor, sizes: Ints, shape: Ints, *scales: float | None
) -> UpsampleArgs:
    return UpsampleArgs(grad, sizes, scales, exact, shape)


for rank in (1, 2, 3):
    for mode in ("reflect", "replicate"):
        op = PADDINGS[mode]
        PAD.aten(f"{op}{rank}d", op=op)(partial(_edge, mode, rank))
        PAD.aten(f"{op}{rank}d_backward", op=f"{op}_backward")(partial(_edge_backward, mode, rank))
    for exact, name in UPSAMPLINGS.items():
        op = UPSAMPLINGS[False]
        UPSAMPLE.aten(f"{name}{rank}d", op=op)(partial(_nearest, exact))
        UPSAMPLE.aten(f"{name}{rank}d_backward", op=f"{op}_backward")(
            partial(_nearest_backward, exact)
        )


def _pad(
    x: Tensor, pads: Ints, mode: str = "constant", value: float | None = None
) -> Tensor | None:
    rank, constant = len(pads) // 2, mode == "constant"
    if not (is_kept(x) and mode in PADDINGS and (constant or (not value and rank == x.dim() - 2))):
        return None
    op, args = PADDINGS[mode], PadArgs(x, tuple(pads), mode, 0.0 if value is None else value)
    return run_kept(PAD, op, f"{op}_nd" if constant else f"{op}{rank}d", args)


def _upsample(
    exact: bool, rank: int, x: Tensor, sizes: Ints | None, scales: Sequence[float] | None
) -> Tensor | None:
    if not (is_kept(x) and (sizes := scaled_sizes(x, rank, sizes, scales))):
        return None
    args = UpsampleArgs(x, sizes, tuple(scales or [None] * rank), exact)
    return run_kept(UPSAMPLE, UPSAMPLINGS[False], f"{UPSAMPLINGS[exact]}{rank}d", args)


def _install_composites() -> None:
    hooks.override_composite("pad", "layout", _pad)
    for exact, name in UPSAMPLINGS.items():
        for rank in (1, 2, 3):
            hooks.override_composite(
                f"{name}{rank}d.vec", "layout", functools.partial(_upsample, exact, rank)
            )


def install(active: Settings, ours: bool) -> None:
    if ours:
        hooks.install(PAD, UPSAMPLE)
        if active.keep_channels_last:
            _install_composites()
