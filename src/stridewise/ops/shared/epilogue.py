"""What is fused after a sum: activation(sum + bias + alpha * residual)."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.runtime.view import View

ACTIVATIONS = ("relu", "leaky_relu", "silu", "gelu")
LEAKY_SLOPE = 0.01  # PyTorch's default


class Fused(NamedTuple):
    """The part of an epilogue that a kernel takes beside the two pointers."""

    alpha: float
    bias_stride: int
    ACTIVATION: str | None


class Epilogue(NamedTuple):
    bias: View | None = None  # one value a channel
    residual: View | None = None  # shaped as the output
    alpha: float = 1.0
    activation: str | None = None

    @property
    def fused(self) -> Fused:
        return Fused(self.alpha, self.bias.strides[0] if self.bias else 0, self.activation)


PLAIN = Epilogue()
