"""Restates a norm's tensors as the operands of a problem for the reduction engine."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from stridewise.core.errors import require, require_valid
from stridewise.core.tensors import DTYPE_NAMES, Output, is_channels_last, require_float
from stridewise.core.view import VECTOR_BYTES, View, dense_strides, make_view
from stridewise.ops.common.layouts import (
    CHANNELS_LAST,
    KEPT,
    PRESERVED,
    SUGGESTED,
    suggests_channels_last,
)
from stridewise.ops.norm import arguments as slots
from stridewise.ops.norm.arguments import Options
from stridewise.ops.norm.family import family
from stridewise.ops.norm.signature import Norm, NormArgs, NormGradArgs
from stridewise.ops.reduce.engine.problem import Problem, broadcast_strides, simplified
from stridewise.runtime.dispatch.operator import Task


class NormOperands:
    """A norm's dimensions, with the channels cut into groups, and its tensors seen in them."""

    def __init__(self, args: NormArgs | NormGradArgs) -> None:
        x, norm = self.x, self.norm = args.x, args.norm
        require_float(x)
        require(x.numel(), "the tensor is empty")
        self.views: list[View | None] = [None] * slots.SLOTS
        self.tensors: dict[int, Tensor | Output] = {}
        self._cut(x, norm)
        self.activation(slots.X, x)
        self.activation(slots.RESIDUAL, args.residual)
        dtypes = [x.dtype, torch.float32]
        for slot, tensor in ((slots.WEIGHT, args.weight), (slots.BIAS, args.bias)):
            if tensor is not None:
                self._require(tensor, tensor.shape == self.parameter_shape, dtypes)
                self._set(slot, tensor, self._as_parameter(tensor.stride()), tensor.data_ptr())
                dtypes = [tensor.dtype]

    def _cut(self, x: Tensor, norm: Norm) -> None:
        rank, groups, self.shape = x.dim(), norm.groups, tuple(x.shape)
        if norm.sizes is not None:
            dims, self.parameter_shape = norm.dims_of(x), tuple(norm.sizes)
            fits = (
                dims and dims.start >= 0 and x.shape[dims.start : dims.stop] == self.parameter_shape
            )
            require_valid(fits, "the normalised shape is not the input's")
            self.reduced = self.channels = tuple([dim in dims for dim in range(rank)])
            self.stats_shape = tuple([1 if d in dims else n for d, n in enumerate(self.shape)])
            return
        fits = rank > 1 and (groups is None or (groups > 0 and x.shape[1] % groups == 0))
        require_valid(fits, "the channels do not fall into these groups")
        (batch, channels), pixels = self.shape[:2], (True,) * (rank - 2)
        self.parameter_shape = (channels,)
        self.shape = (batch, groups or channels, channels // (groups or channels), *x.shape[2:])
        self.reduced = (groups is None, False, True, *pixels)
        self.channels = (False, True, True, *[False] * (rank - 2))
        self.stats_shape = (channels,) if groups is None else (batch, groups)

    def _set(
        self, slot: int, operand: Tensor | Output, strides: Sequence[int], address: int = 0
    ) -> None:
        dtype, aligned = DTYPE_NAMES[operand.dtype], address % VECTOR_BYTES == 0
        self.views += [None] * (slot + 1 - len(self.views))
        self.views[slot] = make_view(slot, dtype, self.shape, strides, aligned)
        self.tensors[slot] = operand

    def _grouped(self, strides: Sequence[int]) -> Sequence[int]:
        if self.norm.sizes is not None:
            return strides
        return (strides[0], strides[1] * self.shape[2], *strides[1:])

    def _as_parameter(self, strides: Sequence[int]) -> Sequence[int]:
        if self.norm.sizes is None:
            return broadcast_strides(self.shape, self.channels, strides[0])
        own = iter(strides)
        return [next(own) if varies else 0 for varies in self.channels]

    def _as_statistic(self, stride: int = 1) -> Sequence[int]:
        return broadcast_strides(self.shape, [not reduced for reduced in self.reduced], stride)

    def _require(self, tensor: Tensor, fits: bool, dtypes: Sequence[torch.dtype]) -> None:
        fits = fits and tensor.dtype in dtypes and tensor.device == self.x.device
        require_valid(fits, "an operand's shape, dtype or device is off")

    def activation(self, slot: int, tensor: Tensor | None) -> None:
        if tensor is not None:
            self._require(tensor, tensor.shape == self.x.shape, [self.x.dtype])
            self._set(slot, tensor, self._grouped(tensor.stride()), tensor.data_ptr())

    def statistic(self, slot: int, tensor: Tensor | None) -> None:
        if tensor is not None:
            flat = tensor.dim() == 1
            fits = tensor.numel() == prod(self.stats_shape) and (flat or tensor.is_contiguous())
            self._require(tensor, fits, [self.x.dtype, torch.float32])
            self._set(slot, tensor, self._as_statistic(tensor.stride(0) if flat else 1))

    def new_activation(self, slot: int) -> Output:
        x, layout = self.x, self.norm.layout
        is_last = {SUGGESTED: suggests_channels_last(x), KEPT: is_channels_last(x)}
        strides = dense_strides(x.shape, is_last.get(layout, layout == CHANNELS_LAST))
        if layout == PRESERVED:
            strides = torch.empty_like(x, device="meta").stride()
        self._set(slot, output := Output(x.shape, x.dtype, strides), self._grouped(strides))
        return output

    def new_parameter(self, slot: int, dtype: torch.dtype) -> Output:
        output = Output(self.parameter_shape, dtype)
        self._set(slot, output, self._as_parameter(output.strides))
        return output

    def new_statistic(self, slot: int) -> Output:
        self._set(slot, output := Output(self.stats_shape, torch.float32), self._as_statistic())
        return output

    def new_scalar(self, slot: int) -> Output:
        self._set(slot, output := Output((), torch.float32), [0] * len(self.shape))
        return output

    def task(self, op: str, options: Options) -> Task:
        problem = simplified(Problem(op, self.reduced, tuple(self.views), options))
        return Task(family, problem, self.tensors)
