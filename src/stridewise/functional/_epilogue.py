"""The epilogue in PyTorch's own ops: for calls that we do not fuse, and for the backward pass."""

from __future__ import annotations

import torch
from torch import Tensor

from stridewise.core.tensors import looks_channels_last
from stridewise.core.view import dense_strides
from stridewise.ops.common.activations import ACTIVATIONS
from stridewise.ops.common.epilogue import LEAKY_SLOPE
from stridewise.runtime.dispatch import tracing

# The activations whose derivative can be read from their output.
FUSED_IN_TRAINING = (None, "relu", "leaky_relu")


def check_epilogue(alpha: object, activation: str | None) -> None:
    if not isinstance(alpha, (int, float, Tensor)):
        raise TypeError(f"alpha must be a number or a tensor, not {type(alpha).__name__}")
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(
            f"unknown activation {activation!r}: choose one of {', '.join(ACTIVATIONS)}"
        )


def in_layout_of(x: Tensor, y: Tensor) -> Tensor:
    """`y`, copied if `x` is channels-last and it is not."""
    if y.dim() == x.dim() > 2 and looks_channels_last(x) and y.stride(1) != 1 and y.shape[1] > 1:
        count_copy()
        return y.new_empty_strided(y.shape, dense_strides(y.shape, True)).copy_(y)
    return y


def count_copy() -> None:
    if not torch.compiler.is_compiling():
        tracing.decline("copy", "layout", "stock's result was not in the input's layout", copies=1)


def finish(
    y: Tensor, residual: Tensor | None, alpha: float | Tensor, activation: str | None
) -> Tensor:
    if residual is not None:
        y = (
            y + alpha * residual
            if isinstance(alpha, Tensor)
            else torch.add(y, residual, alpha=alpha)
        )
    return getattr(torch.nn.functional, activation)(y) if activation else y


def activation_backward(grad: Tensor, output: Tensor, activation: str) -> Tensor:
    if activation == "relu":
        return torch.ops.aten.threshold_backward(grad, output, 0)  # type: ignore[no-any-return]
    return torch.ops.aten.leaky_relu_backward(grad, output, LEAKY_SLOPE, True)  # type: ignore[no-any-return]
