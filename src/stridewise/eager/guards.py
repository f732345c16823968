"""Keeps the layouts that we make out of the kernels of PyTorch's that get them wrong, or raise.

A converted model has those layouts while Stridewise is disabled too, so a guard has no switch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.core.tensors import looks_channels_last
from stridewise.runtime.dispatch import tracing
from stridewise.runtime.dispatch.hooks import override_backend


def _avg_pool2d_backward(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The channels-last kernel ignores the padding when it looks for a pixel's windows:
    github.com/pytorch/pytorch/issues/107201. The channels-first one is right."""

    def kernel(
        grad: Tensor,
        x: Tensor,
        window: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        *options: Any,
    ) -> Tensor:
        if not (any(padding) and x.dim() == 4 and looks_channels_last(x)):
            return stock(grad, x, window, stride, padding, *options)
        copies = 1 if grad.is_contiguous() else 2
        tracing.count_copy("padded average pooling needs channels-first", copies)
        # The kernel reads only the shape and the layout of its input.
        dx = stock(grad.contiguous(), x.new_empty(x.shape), window, stride, padding, *options)
        return torch.empty_like(dx, memory_format=torch.channels_last).copy_(dx)

    return kernel


def _nll_loss2d_backward(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """It lays out its result like the input, and then refuses it unless that is contiguous. Stock's
    `log_softmax` always is, and ours keeps channels-last. The input's values are not read."""

    def kernel(grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
        return stock(grad, x if x.is_contiguous() else x.new_empty(x.shape), *rest)

    return kernel


def install() -> None:
    override_backend("nll_loss2d_backward", _nll_loss2d_backward)
    override_backend("avg_pool2d_backward", _avg_pool2d_backward)
