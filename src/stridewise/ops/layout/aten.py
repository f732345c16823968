"""The ATen entry points of padding and upsampling."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.errors import Unsupported, require_valid
from stridewise.core.tensors import is_channels_last, require_alike
from stridewise.ops.layout.operator import (
    PAD,
    PADDINGS,
    UPSAMPLE,
    UPSAMPLINGS,
    Ints,
    PadArgs,
    UpsampleArgs,
)
from stridewise.runtime.dispatch import autograd, hooks
from stridewise.runtime.dispatch.autograd import Differentiable
from stridewise.runtime.native import memos
from stridewise.runtime.settings import Settings, choice_here, keeping_here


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


def _kept(x: Tensor) -> bool:
    """Only an op above autograd may change its layout, so the next ones are replaced there."""
    return keeping_here() and is_channels_last(x)


def _remap(
    operator: Differentiable[Any, Any], op: str, backend_op: str, args: PadArgs | UpsampleArgs
) -> Tensor | None:
    choice, x = choice_here("layout"), args.x
    if choice is None or choice.backend == "vendor":
        return None
    if x.dtype in (torch.float16, torch.bfloat16) and torch_api.autocasts_to_fp32(
        backend_op, x.device.type
    ):
        args = args._replace(x=memos.copy_of(x, torch.float32))
    choice = choice._replace(backend="triton")  # however small the tensor: stock loses its layout
    with contextlib.suppress(Unsupported):  # the backend op traces the call
        return autograd.attempt(operator, op, args._replace(keep=True), choice)
    return None


def _pad(
    x: Tensor, pads: Ints, mode: str = "constant", value: float | None = None
) -> Tensor | None:
    rank, constant = len(pads) // 2, mode == "constant"
    if not (_kept(x) and mode in PADDINGS and (constant or (not value and rank == x.dim() - 2))):
        return None
    op, args = PADDINGS[mode], PadArgs(x, tuple(pads), mode, 0.0 if value is None else value)
    return _remap(PAD, op, f"{op}_nd" if constant else f"{op}{rank}d", args)


def _upsample(
    exact: bool, rank: int, x: Tensor, sizes: Ints | None, scales: Sequence[float] | None
) -> Tensor | None:
    given = [values for values in (sizes, scales) if values is not None]
    if not (_kept(x) and len(given) == 1 and len(given[0]) == rank == x.dim() - 2):
        return None
    if scales and not all(0 < scale < 1 << 30 for scale in scales):
        return None
    sizes = sizes or [int(n * scale) for n, scale in zip(x.shape[2:], scales or (), strict=True)]
    args = UpsampleArgs(x, tuple(sizes), tuple(scales or [None] * rank), exact)
    return _remap(UPSAMPLE, UPSAMPLINGS[False], f"{UPSAMPLINGS[exact]}{rank}d", args)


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
