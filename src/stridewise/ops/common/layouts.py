"""The rules by which a call lays out an output."""

from __future__ import annotations

from torch import Tensor

from stridewise.core.tensors import looks_channels_last
from stridewise.core.view import dense_strides
from stridewise.runtime.dispatch import tracing

STOCK = "stock"  # as stock's convolution would, under PyTorch's present settings
AS_VENDOR = "as_vendor"  # as it would if the vendor's library were switched on
CONTIGUOUS = "contiguous"
PRESERVED = "preserved"  # as the input
SUGGESTED = "suggested"  # channels-last if PyTorch would suggest that for the input
KEPT = "kept"  # channels-last if the input is, at rank 3 too
CHANNELS_LAST = "channels_last"  # whatever the input, as in a compiled graph
MAPS_LAST = "maps_last"  # the same, but a weight's gradient is laid out as the weight


def suggests_channels_last(x: Tensor) -> bool:
    return x.dim() in (4, 5) and looks_channels_last(x)


def plainly_last(x: Tensor) -> Tensor:
    """A channels-last tensor, restrided in its dimensions of size 1 so that PyTorch agrees."""
    if looks_channels_last(x):
        return x
    strides, reach = list(x.stride()), x.stride(1) * x.shape[1]
    for dim in (*range(x.dim() - 1, 1, -1), 0):
        strides[dim] = reach if x.shape[dim] == 1 else strides[dim]
        reach = strides[dim] * x.shape[dim]
    return x.as_strided(x.shape, strides)


def in_layout_of(x: Tensor, y: Tensor) -> Tensor:
    """`y`, copied if `x` is channels-last and it is not."""
    if y.dim() == x.dim() > 2 and looks_channels_last(x) and y.stride(1) != 1 and y.shape[1] > 1:
        count_copy()
        return y.new_empty_strided(y.shape, dense_strides(y.shape, True)).copy_(y)
    return y


def count_copy() -> None:
    tracing.count_copy("stock's result was not in the input's layout")
