"""The fused epilogue: activation(accumulator * scale + bias + alpha * residual).

The scale comes from a folded batch norm. It stays in fp32: in a 16-bit filter it could underflow.
"""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.recipe import Number
from stridewise.core.view import View

LEAKY_SLOPE = 0.01  # PyTorch's default


def kernel_slope(activation: str | None, slope: float) -> float | None:
    """The slope as a kernel's argument: fp32 at run time, so that one variant serves every slope.
    The kernels of the other activations have no such argument."""
    return float(slope) if activation == "leaky_relu" else None


class Fused(NamedTuple):
    """The part of an epilogue that a kernel takes beside the two pointers."""

    alpha: Number
    slope: float | None
    bias_stride: int
    ACTIVATION: str | None
    SCALED: bool  # each bias is followed in memory by its channel's scale


class Epilogue(NamedTuple):
    bias: View | None = None  # one value a channel, or a row of two: the bias and the scale
    residual: View | None = None  # shaped as the output
    alpha: Number = 1.0
    activation: str | None = None  # a key of `ACTIVATIONS`
    slope: float = LEAKY_SLOPE  # of a leaky ReLU

    @property
    def fused(self) -> Fused:
        stride, scaled = (
            (self.bias.strides[0], len(self.bias.shape) > 1) if self.bias else (0, False)
        )
        slope = kernel_slope(self.activation, self.slope)
        return Fused(self.alpha, slope, stride, self.activation, scaled)


PLAIN = Epilogue()
