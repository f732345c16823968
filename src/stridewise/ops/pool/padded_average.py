"""Keeps channels-last out of stock's gradient of padded average pooling, which gets it wrong."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.core.tensors import looks_channels_last
from stridewise.runtime.dispatch import tracing


def in_channels_first(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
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
