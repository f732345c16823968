"""The epilogue in PyTorch's own ops: for calls that we do not fuse, and for the backward pass."""

from __future__ import annotations

import torch
from torch import Tensor

from stridewise.ops.shared.epilogue import ACTIVATIONS, LEAKY_SLOPE

# The activations whose derivative can be read from their output.
FUSED_IN_TRAINING = (None, "relu", "leaky_relu")


def check_activation(activation: str | None) -> None:
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(
            f"unknown activation {activation!r}: choose one of {', '.join(ACTIVATIONS)}"
        )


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
