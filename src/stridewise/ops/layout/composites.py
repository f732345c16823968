"""Padding and upsampling under `keep_channels_last=True`.

Only an op that is made of others may change its layout, so these are replaced above autograd.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.errors import Unsupported
from stridewise.core.tensors import is_channels_last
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
from stridewise.runtime.settings import choice_here, keeping_here


def _kept(x: Tensor) -> bool:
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
        args = args._replace(x=x.float())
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


def install() -> None:
    hooks.override_composite("pad", "layout", _pad)
    for exact, name in UPSAMPLINGS.items():
        for rank in (1, 2, 3):
            hooks.override_composite(
                f"{name}{rank}d.vec", "layout", functools.partial(_upsample, exact, rank)
            )
