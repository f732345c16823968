"""Checks a norm's tensors and lays out its results. Done once for each kind of call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stridewise.core.errors import Unsupported
from stridewise.core.tensors import (
    DTYPE_NAMES,
    is_channels_last,
    looks_channels_last,
    require_float,
)
from stridewise.core.view import VECTOR_BYTES, View, dense_strides, make_view
from stridewise.ops.norm import arguments as slots
from stridewise.ops.norm.arguments import BACKWARD, FORWARD, Options
from stridewise.ops.norm.family import family
from stridewise.ops.reduce.engine.problem import Problem, broadcast_strides, simplified
from stridewise.runtime.dispatch.calls import Call, in_order
from stridewise.runtime.launch.plan import Result

# The layout of a result. PRESERVED is the input's own. SUGGESTED is channels-last if PyTorch would
# suggest that for the input. KEPT is channels-last if the input is, at rank 3 too.
CONTIGUOUS, PRESERVED, SUGGESTED, KEPT = "contiguous", "preserved", "suggested", "kept"


class Norm(NamedTuple):
    """What a norm reduces over. With neither `groups` nor `sizes` it is a batch norm."""

    layout: str
    groups: int | None = None
    sizes: tuple[int, ...] | None = None  # of a layer or RMS norm's dimensions,
    first: int | None = None  # and where they start, if they are not the last


class _Frame:
    """A norm's dimensions, with the channels cut into groups, and its tensors seen in them."""

    def __init__(self, x: Tensor, norm: Norm) -> None:
        require_float(x)
        if x.numel() == 0:
            raise Unsupported("the tensor is empty")
        self.x, self.norm, rank = x, norm, x.dim()
        self.views: list[View | None] = [None] * slots.SLOTS
        self.results: list[Result] = []
        self.shape = tuple(x.shape)
        if norm.sizes is not None:
            first = rank - len(norm.sizes) if norm.first is None else norm.first
            first += rank * (norm.first is not None and first < 0)
            dims = range(first, first + len(norm.sizes))
            if first < 0 or not norm.sizes or self.shape[first : dims.stop] != norm.sizes:
                raise Unsupported("invalid arguments: the normalised shape is not the input's")
            self.reduced = self.channels = tuple([dim in dims for dim in range(rank)])
            self.parameter_shape = norm.sizes
            self.stats_shape = tuple([1 if d in dims else n for d, n in enumerate(self.shape)])
            return
        groups = norm.groups
        if rank < 2 or (groups is not None and (groups < 1 or x.shape[1] % groups)):
            raise Unsupported("invalid arguments: the channels do not fall into these groups")
        (batch, channels), pixels = self.shape[:2], (True,) * (rank - 2)
        self.parameter_shape = (channels,)
        self.shape = (batch, groups or channels, channels // (groups or channels), *x.shape[2:])
        self.reduced = (groups is None, False, True, *pixels)
        self.channels = (False, True, True, *[False] * (rank - 2))
        self.stats_shape = (channels,) if groups is None else (batch, groups)

    def _set(self, slot: int, dtype: torch.dtype, strides: Sequence[int], address: int = 0) -> None:
        aligned = address % VECTOR_BYTES == 0
        self.views[slot] = make_view(slot, DTYPE_NAMES[dtype], self.shape, strides, aligned)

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
        if not fits or tensor.dtype not in dtypes or tensor.device != self.x.device:
            raise Unsupported("invalid arguments: an operand's shape, dtype or device is off")

    def activation(self, slot: int, tensor: Tensor | None) -> None:
        if tensor is not None:
            self._require(tensor, tensor.shape == self.x.shape, [self.x.dtype])
            self._set(slot, tensor.dtype, self._grouped(tensor.stride()), tensor.data_ptr())

    def parameters(self, weight: Tensor | None, bias: Tensor | None) -> None:
        dtypes = [self.x.dtype, torch.float32]
        for slot, tensor in ((slots.WEIGHT, weight), (slots.BIAS, bias)):
            if tensor is not None:
                self._require(tensor, tensor.shape == self.parameter_shape, dtypes)
                self._set(
                    slot, tensor.dtype, self._as_parameter(tensor.stride()), tensor.data_ptr()
                )
                dtypes = [tensor.dtype]

    def statistic(self, slot: int, tensor: Tensor | None) -> None:
        if tensor is not None:
            flat = tensor.dim() == 1
            fits = tensor.numel() == prod(self.stats_shape) and (flat or tensor.is_contiguous())
            self._require(tensor, fits, [self.x.dtype, torch.float32])
            self._set(slot, tensor.dtype, self._as_statistic(tensor.stride(0) if flat else 1))

    def _new(self, slot: int, shape: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
        self.results.append(
            Result(tuple(shape), broadcast_strides(shape, [True] * len(shape)), dtype, slot)
        )
        return self.results[-1].strides

    def new_activation(self, slot: int) -> None:
        x, layout = self.x, self.norm.layout
        if layout == PRESERVED:
            strides = torch.empty_like(x, device="meta").stride()
        else:
            suggested = layout == SUGGESTED and x.dim() in (4, 5) and looks_channels_last(x)
            strides = dense_strides(x.shape, suggested or (layout == KEPT and is_channels_last(x)))
        self.results.append(Result(tuple(x.shape), strides, x.dtype, slot))
        self._set(slot, x.dtype, self._grouped(strides))

    def new_parameter(self, slot: int, dtype: torch.dtype) -> None:
        self._set(slot, dtype, self._as_parameter(self._new(slot, self.parameter_shape, dtype)))

    def new_statistic(self, slot: int) -> None:
        self._new(slot, self.stats_shape, torch.float32)
        self._set(slot, torch.float32, self._as_statistic())

    def call(self, op: str, options: Options, filled: Sequence[int | None] | None = None) -> Call:
        problem = simplified(Problem(op, self.reduced, tuple(self.views), options))
        return Call(family, problem, self.results, filled)


def _frame(norm: Norm, *tensors: Tensor | None) -> _Frame:
    x, weight, bias, residual, mean, var_or_rstd = tensors
    assert x is not None
    frame = _Frame(x, norm)
    frame.activation(slots.X, x)
    frame.parameters(weight, bias)
    frame.activation(slots.RESIDUAL, residual)
    frame.statistic(slots.MEAN, mean)
    frame.statistic(slots.VAR_OR_RSTD, var_or_rstd)
    return frame


def _as_floats(options: Sequence[Any]) -> Options:
    return Options(*map(float, options[:3]), *options[3:])  # type: ignore[arg-type]


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    norm: Sequence[Any],
    options: Sequence[Any],
    saves: bool,
    known: Sequence[Tensor] = (),
    copies: bool = False,
) -> Call:
    """Gives the output, with `saves` the mean (if centred) and rstd that it used, and with `copies`
    a copy of x.

    `norm` and `options` are the fields of a `Norm` and of `Options`.
    """
    frame, options = (
        _frame(Norm(*norm), x, weight, bias, residual, mean, variance),
        _as_floats(options),
    )
    if (mean is None) != (variance is None) or (options.frozen and mean is None):
        raise Unsupported("invalid arguments: a running statistic is missing")
    frame.new_activation(slots.Y)
    for slot in (slots.SAVED_MEAN, slots.SAVED_RSTD)[not options.centred :] if saves else ():
        frame.new_statistic(slot)
    if copies:
        frame.new_activation(slots.X_COPY)
    filled = in_order(slots.GRAD, slots.SLOTS)
    for i, tensor in enumerate(known):
        frame.views.append(None)
        frame.statistic(slots.KNOWN_MEAN + i, tensor)
        filled.append(slots.GRAD + i)
    if mean is None or variance is None or options.frozen:
        return frame.call(FORWARD, options._replace(momentum=0.0), filled if known else None)
    if x.numel() == mean.numel() or (
        mean.numel() > 1 and 0 in (mean.stride(0), variance.stride(0))
    ):
        raise Unsupported("the running statistics have one value to learn from, or overlap")
    for slot, overwritten in (
        (slots.NEW_MEAN, slots.MEAN),
        (slots.NEW_VARIANCE, slots.VAR_OR_RSTD),
    ):
        frame.views[slot] = (view := frame.views[overwritten]) and view._replace(slot=slot)
        filled[slot] = overwritten
    return frame.call(FORWARD, options, filled)


forward_with_copy = functools.partial(forward, copies=True)


def measured(*arguments: Any) -> Call:
    """`forward`, with the mean and variance of x as two more tensors."""
    return forward(*arguments[:6], *arguments[8:], known=arguments[6:8])  # type: ignore[misc]


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    sizes: Sequence[int],
    eps: float,
    saves: bool = True,
) -> Call:
    """`forward` for ATen's op, with few arguments to compare on each call."""
    norm = (CONTIGUOUS, None, tuple(sizes))
    return forward(x, weight, bias, None, None, None, norm, (eps,), saves)


def backward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mean: Tensor | None,
    var_or_rstd: Tensor | None,
    grad: Tensor,
    norm: Sequence[Any],
    options: Sequence[Any],
    wanted: Sequence[bool],
    bias_dtype: torch.dtype | None = None,
) -> Call:
    """Gives the `wanted` gradients of x, weight, bias and residual. `bias_dtype` is the dtype of a
    bias that was not saved."""
    frame, options = (
        _frame(Norm(*norm), x, weight, bias, residual, mean, var_or_rstd),
        _as_floats(options),
    )
    if var_or_rstd is None or (mean is None and options.centred) or not any(wanted):
        raise Unsupported("a statistic is missing, or no gradient is wanted")
    frame.activation(slots.GRAD, grad)
    if not options.activation:  # only an activation's derivative reads these
        frame.views[slots.BIAS] = frame.views[slots.RESIDUAL] = None
    dtype = next((t.dtype for t in (weight, bias) if t is not None), bias_dtype or torch.float32)
    for slot, is_wanted in zip(
        (slots.DX, slots.D_WEIGHT, slots.D_BIAS, slots.D_RESIDUAL), wanted, strict=False
    ):
        if is_wanted and slot in (slots.DX, slots.D_RESIDUAL):
            frame.new_activation(slot)
        elif is_wanted:
            frame.new_parameter(slot, dtype)
    return frame.call(BACKWARD, options._replace(momentum=0.0))
