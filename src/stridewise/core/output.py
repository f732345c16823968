"""A tensor that a call allocates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch

from stridewise.core.tensors import DTYPES
from stridewise.core.view import View, dense_strides, make_view

_NAMES = {dtype: name for name, dtype in DTYPES.items()}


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
        return make_view(slot, _NAMES[self.dtype], self.shape, self.strides)
