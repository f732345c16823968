"""The strides that stock gives an elementwise op's result."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stridewise.core.view import dense_strides


def is_without_overlap(tensor: Tensor, dense: bool = False) -> bool:
    """Whether no two elements can share an address; with `dense`, also that there are no gaps."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride != reach if dense else stride < reach:
                return False
            reach += stride * (size - 1)
    return True


def result_strides(inputs: Sequence[Tensor], shape: Sequence[int]) -> tuple[int, ...]:
    """As `TensorIterator` decides: the first input that orders two dimensions has its way."""
    if all(tuple(x.shape) == tuple(shape) for x in inputs):
        if all(x.is_contiguous() for x in inputs):
            return dense_strides(shape, False)
        if all(x.is_contiguous(memory_format=torch.channels_last) for x in inputs):
            return dense_strides(shape, True)
        if all(x.stride() == inputs[0].stride() and is_without_overlap(x, True) for x in inputs):
            return inputs[0].stride()
    broadcast = [_broadcast_strides(x, shape) for x in inputs]

    def is_outside(dim: int, other: int) -> bool | None:
        for strides in broadcast:
            if strides[dim] and strides[other]:
                if strides[dim] != strides[other]:
                    return strides[dim] > strides[other]
                if shape[dim] > shape[other]:
                    return True
        return None

    order = list(range(len(shape)))[::-1]  # innermost first
    for moving in range(1, len(order)):
        for earlier in reversed(range(moving)):
            if outside := is_outside(order[earlier], order[moving]):
                order[earlier], order[moving], moving = order[moving], order[earlier], earlier
            elif outside is not None:
                break
    strides, reach = [0] * len(shape), 1
    for dim in order:
        strides[dim], reach = reach, reach * shape[dim]
    return tuple(strides)


def _broadcast_strides(x: Tensor, shape: Sequence[int]) -> list[int]:
    added = len(shape) - x.dim()
    each = zip(x.shape, x.stride(), shape[added:], strict=True)
    return [0] * added + [stride if size == wanted else 0 for size, stride, wanted in each]
