"""The convolutions that drop channels-last on stock, under `keep_channels_last=True`.

Those are the 1-D ones, and all of them while the vendor's library is switched off. A backend op
must give stock's strides to a compiled graph, so the layout is decided above autograd.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from stridewise.core.tensors import is_channels_last
from stridewise.core.torch_api import backward_node_name, reshaped_result
from stridewise.core.torch_switches import cudnn_enabled
from stridewise.ops.common.layouts import AS_VENDOR, STOCK, plainly_last
from stridewise.runtime import settings
from stridewise.runtime.dispatch import hooks
from stridewise.runtime.native import memos

_keeping: set[int] = set()  # the threads that are inside `_without_vendor`


def _through_2d(
    function: Callable[..., Tensor], fillers: tuple[int | None, ...]
) -> Callable[..., Tensor | None]:
    """Stock's 1-D convolutions drop channels-last, and its 2-D ones keep it.

    `fillers` has, for each argument after the bias, its value along the added axis.
    """

    def ours(x: Tensor, w: Tensor, bias: Tensor | None = None, *args: object) -> Tensor | None:
        if not (settings.keeping_here() and x.dim() == w.dim() == 3 and is_channels_last(x)):
            return None
        if any(isinstance(a, list) and len(a) != 1 for a in args):
            return None
        widened = [
            [f, *a] if isinstance(a, list) else a for f, a in zip(fillers, args, strict=False)
        ]
        try:
            y = function(plainly_last(x.unsqueeze(2)), w.unsqueeze(2), bias, *widened)
        except RuntimeError:
            return None  # stock words the error for the shapes that the caller gave
        batch, channels, _, length = y.shape
        return reshaped_result(y, (batch, channels, length))  # type: ignore[no-any-return]

    return ours


def _keeps_without_vendor() -> bool:
    """Then a call's layout depends on who makes it, which no guard of the core's tells."""
    if cudnn_enabled() or not settings.keeping_here():
        return False
    memos.abandon()
    return True


def _without_vendor(op: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    def ours(*args: object) -> Tensor | None:
        thread = threading.get_ident()
        if not _keeps_without_vendor() or thread in _keeping:
            return None
        _keeping.add(thread)
        try:
            return op(*args)
        finally:
            _keeping.remove(thread)

    return ours


def forward_layout() -> str:
    """The layout rule of a call of the backend op."""
    if not _keeps_without_vendor():
        return STOCK
    if threading.get_ident() in _keeping:
        return AS_VENDOR
    _install_for_no_vendor()  # the vendor's library may have been switched off after `enable`
    return STOCK


def backward_layout() -> str:
    """The same for the backward op, which only an eager program reaches through this node."""
    if not _keeps_without_vendor():
        return STOCK
    return AS_VENDOR if backward_node_name() == "ConvolutionBackward0" else STOCK


def _install_for_no_vendor() -> None:
    for rank in (2, 3):
        plain, transposed = getattr(torch, f"conv{rank}d"), getattr(torch, f"conv_transpose{rank}d")
        hooks.override_composite(f"conv{rank}d", "conv", _without_vendor(plain))
        hooks.override_composite(f"conv{rank}d.padding", "conv", _without_vendor(plain))
        hooks.override_composite(
            f"conv_transpose{rank}d.input", "conv", _without_vendor(transposed)
        )


def install() -> None:
    hooks.override_composite("conv1d", "conv", _through_2d(torch.conv2d, (1, 0, 1, None)))
    hooks.override_composite(
        "conv1d.padding", "conv", _through_2d(torch.conv2d, (1, None, 1, None))
    )
    hooks.override_composite(
        "conv_transpose1d", "conv", _through_2d(torch.conv_transpose2d, (1, 0, 0, None, 1))
    )
    # These hooks cost every convolution host time, and switching cuDNN off is rare. Programs often
    # switch MIOpen off.
    if torch.version.hip or not cudnn_enabled():
        _install_for_no_vendor()
