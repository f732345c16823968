"""The ATen entry points of padding and upsampling."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from stridewise.core.errors import require
from stridewise.ops.layout import composites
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
    require(len(pads) == 2 * rank, "invalid arguments: the padding has the wrong length")
    return PadArgs(x, pads, mode)


def _edge_backward(mode: str, rank: int, grad: Tensor, x: Tensor, pads: Ints) -> PadArgs:
    require(
        (grad.dtype, grad.device) == (x.dtype, x.device), "the operands differ in dtype or device"
    )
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


def install(active: Settings, ours: bool) -> None:
    if ours:
        hooks.install(PAD, UPSAMPLE)
        if active.keep_channels_last:
            composites.install()
