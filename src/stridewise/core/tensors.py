"""Converts between tensors and views, and judges a tensor's layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from stridewise.core.dtypes import TABLE
from stridewise.core.errors import Unsupported, require, require_valid
from stridewise.core.view import FLOATS, VECTOR_BYTES, View, dense_strides, make_view

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, t.torch_name) for name, t in TABLE.items()}
DTYPE_NAMES = {DTYPES[name]: name for name in FLOATS}
_ALL_NAMES = {dtype: name for name, dtype in DTYPES.items()}
CHANNELS_LAST_BY_RANK = {4: torch.channels_last, 5: torch.channels_last_3d}


def require_float(tensor: Tensor) -> None:
    known = "only float32, float16 and bfloat16 are"
    require(tensor.dtype in DTYPE_NAMES, f"{tensor.dtype} is not supported: {known}")


def require_alike(x: Tensor, *others: Tensor | None) -> None:
    require_float(x)
    alike = all(t is None or (t.dtype, t.device) == (x.dtype, x.device) for t in others)
    require_valid(alike, "the operands differ in dtype or device")


def view_of(tensor: Tensor, slot: int) -> View:
    aligned = tensor.data_ptr() % VECTOR_BYTES == 0
    return make_view(slot, _ALL_NAMES[tensor.dtype], tensor.shape, tensor.stride(), aligned)


def expanded_view(tensor: Tensor, slot: int, shape: Sequence[int]) -> View:
    """The tensor, broadcast to `shape`."""
    if not fits(tensor, shape, tensor):
        raise Unsupported(f"invalid arguments: {list(tensor.shape)} does not broadcast to {shape}")
    view = view_of(tensor, slot)
    return view._replace(
        shape=tuple(shape), strides=(0,) * (len(shape) - tensor.dim()) + view.strides
    )


def unexpanded(tensor: Tensor) -> Tensor:
    """The tensor with each broadcast (stride 0) dimension cut to size 1."""
    return tensor[tuple([slice(None if stride else 1) for stride in tensor.stride()])]


def compact_copy(tensor: Tensor) -> Tensor:
    """A copy that stays broadcast wherever the tensor is."""
    return unexpanded(tensor).clone().expand(tensor.shape)


def fits(residual: Tensor, shape: Sequence[int], x: Tensor) -> bool:
    """Whether adding the residual changes neither the output's shape nor its dtype."""
    sizes = zip(reversed(residual.shape), reversed(shape), strict=False)
    alike = residual.dtype == x.dtype and residual.device == x.device
    return alike and residual.dim() <= len(shape) and all(n in (1, m) for n, m in sizes)


def random_tensor(view: View, generator: torch.Generator, scale: float = 1.0) -> Tensor:
    """Normal values with the view's strides and alignment, on the generator's device."""
    offset = 0 if view.aligned else 1
    memory = torch.zeros(view.span + offset, dtype=DTYPES[view.dtype], device=generator.device)
    if memory.is_floating_point():
        memory.normal_(0, scale, generator=generator)
    return memory.as_strided(view.shape, view.strides, offset)


def is_channels_last(tensor: Tensor) -> bool:
    """As `looks_channels_last`, for ranks 3 to 5, ignoring the strides of size-1 dimensions."""
    shape, strides = tensor.shape, tensor.stride()
    if not 3 <= len(shape) <= 5:
        return False
    spatial = [stride for size, stride in zip(shape[2:], strides[2:], strict=True) if size > 1]
    if shape[1] > 1 and spatial and 1 in shape:
        return 0 < strides[1] < min(spatial)
    return looks_channels_last(tensor)


def looks_channels_last(tensor: Tensor) -> bool:
    """PyTorch's judgement of [N, C, ...] strides, which reads those of size-1 dimensions too.

    The strides must grow from the channels through the axes, innermost first, to the batch.
    Ambiguous strides count as channels-first.
    """
    shape, strides = tensor.shape, tensor.stride()
    reached = strides[1]
    if reached == 0 or 0 in shape:
        return False
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[dim] < reached or (dim == 0 and reached == strides[1]):
            return False
        reached = strides[dim] * shape[dim]
    return True


class Output:
    """Contiguous, unless it is given strides. Two outputs are never equal, however alike."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        strides: Sequence[int] | None = None,
        fill: Literal["zero", "random"] | None = None,  # what it holds before any launch
    ) -> None:
        self.shape, self.dtype, self.fill = tuple(shape), dtype, fill
        self.strides = dense_strides(shape, False) if strides is None else tuple(strides)

    def view(self, slot: int) -> View:
        return make_view(slot, _ALL_NAMES[self.dtype], self.shape, self.strides)


def optional_view(operand: Tensor | Output | None, slot: int) -> View | None:
    if isinstance(operand, Tensor):
        return view_of(operand, slot)
    return None if operand is None else operand.view(slot)
