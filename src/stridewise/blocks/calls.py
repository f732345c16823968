"""The steps as a fused block calls them. The core serves each, as it does those of `functional`.

A call takes its tensors, and then a template of its operator's other arguments. A program may run
at other sizes than were recorded, so each call checks that its operands fit. If they do not, or if
the call is not eager, the step runs in PyTorch's own ops.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.errors import NotNow, Unsupported, require
from stridewise.core.view import dense_strides
from stridewise.functional._eligibility import dispatched, may_be_ours
from stridewise.ops.common.kept import scaled_sizes
from stridewise.ops.common.layouts import CHANNELS_LAST, CONTIGUOUS
from stridewise.ops.conv.geometry import output_shape
from stridewise.ops.conv.operator import CONVOLUTION, ConvArgs
from stridewise.ops.families import choice_for
from stridewise.ops.gemm.operator import LINEAR, LinearArgs
from stridewise.ops.layout.operator import PAD, UPSAMPLE, PadArgs, UpsampleArgs
from stridewise.ops.norm.operator import NORM, normalise
from stridewise.ops.norm.signature import NormArgs
from stridewise.ops.pointwise.fused import GATED, JOIN, GatedArgs, JoinArgs
from stridewise.ops.pool.operator import POOL, PoolArgs
from stridewise.ops.resample.operator import INTERPOLATE, InterpolateArgs
from stridewise.runtime.dispatch import autograd, dispatcher
from stridewise.runtime.dispatch.autograd import Differentiable
from stridewise.runtime.dispatch.operator import A
from stridewise.runtime.launch.plan import Outputs
from stridewise.runtime.native import memos

Optional = Tensor | None


class Template(Generic[A]):
    def __init__(self, args: A, dtype: torch.dtype, stock: Callable[..., Tensor]) -> None:
        """`stock` takes the call's tensors."""
        self.args, self.dtype, self.stock = args, dtype, stock
        self._text = repr((args, dtype))

    def __repr__(self) -> str:
        """It is part of every call's key."""
        return self._text


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else memos.copy_of(tensor, dtype)


def channels_last(x: Tensor) -> Tensor:
    """Slices of a channels-last tensor are read in place."""
    if x.stride(1) == 1:
        return x
    return x.new_empty_strided(x.shape, dense_strides(x.shape, True)).copy_(x)


def with_contiguous_gradient(x: Tensor) -> Tensor:
    """The same values, with a gradient that is contiguous whatever layout it arrives in."""
    return x.reshape(-1).view(x.shape)


def strides_in_order(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, reach = [0] * len(order), 1
    for dim in reversed(order):
        strides[dim] = reach
        reach *= max(shape[dim], 1)
    return tuple(strides)


def in_order(x: Tensor, order: Sequence[int], copies: bool) -> Tensor:
    return with_strides(x, strides_in_order(x.shape, order), copies)


def with_strides(x: Tensor, strides: tuple[int, ...], copies: bool) -> Tensor:
    if x.stride() == strides and not copies:
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def layout_of_masters(x: Tensor, w: Tensor, bias: Optional, dtype: torch.dtype) -> str | None:
    """`ConvArgs.masters`, for a convolution that runs in `dtype`."""
    given = [t for t in (w, bias) if t is not None]
    if dtype.itemsize != 2 or any((t.dtype, t.device) != (torch.float32, x.device) for t in given):
        return None
    if w.stride() == dense_strides(w.shape, True):
        return CHANNELS_LAST
    return CONTIGUOUS if w.is_contiguous() else None


@dispatched("conv", results=4)
def convolution(
    x: Tensor, w: Tensor, bias: Optional, residual: Optional, given: Template[ConvArgs]
) -> Outputs:
    """Gives the result, and its mean and variance if they are asked for and can be fused. Where it
    records no gradient, the weight's 16-bit copy may follow."""
    args, dtype, shape = given.args, given.dtype, None
    with contextlib.suppress(ValueError):
        shape = output_shape(x.shape, w.shape, args.geometry)
    if not (
        shape
        and may_be_ours(x, w, bias, residual)
        and (residual is None or residual.shape == shape)
    ):
        return given.stock(x, w, bias, residual), None, None
    args = args._replace(x=_cast(x, dtype), w=w, bias=bias, residual=residual)
    if masters := layout_of_masters(x, w, bias, dtype):
        args = args._replace(masters=masters)
    else:
        is_table = bias is not None and bias.dim() == 2
        args = args._replace(w=_cast(w, dtype), bias=bias if is_table else _cast(bias, dtype))
    choice, others = choice_for("conv"), list[Optional]()

    def ours(args: ConvArgs) -> Outputs:
        if args.moments:
            try:
                return dispatcher.attempt(CONVOLUTION, "convolution", args, choice)
            except NotNow:
                raise
            except Unsupported:
                pass
        return dispatcher.attempt(CONVOLUTION, "convolution", args._replace(moments=False), choice)

    def forward(args: ConvArgs) -> Outputs:
        outputs = dispatcher.or_else(
            "convolution", "conv", lambda: ours(args), lambda: CONVOLUTION.fallback(args)
        )
        others.extend(outputs[1:])
        return outputs

    y = CONVOLUTION.apply(args, forward, autograd.eagerly("convolution_backward", choice))
    return y, *others[: 2 if y.requires_grad else None]


@dispatched("norm")
def norm(
    x: Tensor, weight: Optional, bias: Optional, residual: Optional, mean: Optional,
    variance: Optional, known_mean: Optional, known_variance: Optional, given: Template[NormArgs],
) -> Tensor:  # fmt: skip
    def stock() -> Tensor:
        return given.stock(x, weight, bias, residual, mean, variance)

    def ours() -> Tensor:
        args = given.args._replace(
            x=_cast(x, given.dtype), weight=weight, bias=bias, residual=residual
        )
        if any(t is not None and t.dtype != given.dtype for t in (weight, bias)):
            args = args._replace(
                weight=_cast(weight, torch.float32), bias=_cast(bias, torch.float32)
            )
        args = args._replace(
            running_mean=mean,
            running_var=variance,
            known_mean=known_mean,
            known_variance=known_variance,
        )
        return normalise(op, args, choice_for("norm"))

    kind = given.args.norm
    op = "rms_norm" if kind.sizes else "group_norm" if kind.groups else "batch_norm"
    has_one_value = (
        not kind.frozen
        and not kind.sizes
        and x.numel() <= (kind.groups or x.shape[1]) * (len(x) if kind.groups else 1)
    )
    if has_one_value or not may_be_ours(x, x, weight, bias, residual, mean, variance):
        return stock()
    return dispatcher.or_else(op, NORM.family.name, ours, stock)


@dispatched("norm", results=0)
def _norm_into(x: Tensor, weight: Optional, into: Tensor, given: Template[NormArgs]) -> Outputs:
    args = given.args._replace(x=x, weight=weight, into=into)

    def ours() -> Outputs:
        require(may_be_ours(x, x, weight), "the call is not eager")
        return dispatcher.attempt(NORM, "rms_norm", args, choice_for("norm"))

    return dispatcher.or_else("rms_norm", "norm", ours, lambda: NORM.fallback(args))


def frames_and_norm(
    frames: Tensor, x: Tensor, weight: Optional, dim: int, given: Template[NormArgs]
) -> tuple[Tensor, Tensor]:
    """`cat([frames, norm(x)], dim)`, and the norm's result. That is written where it will lie."""
    shape, count = list(x.shape), frames.shape[dim]
    shape[dim] = count
    if list(frames.shape) != shape:  # for stock's error
        return torch.cat([frames, y := given.stock(x, weight, None, None)], dim), y
    shape[dim] += x.shape[dim]
    joined = x.new_empty_strided(shape, dense_strides(shape, True))
    joined.narrow(dim, 0, count).copy_(frames)
    _norm_into(x, weight, y := joined.narrow(dim, count, x.shape[dim]), given)
    return joined, y


@dispatched("gemm")
def linear(
    x: Tensor, w: Tensor, bias: Optional, residual: Optional, given: Template[LinearArgs]
) -> Tensor:
    fits = (
        x.numel()
        and x.shape[-1] == w.shape[1]
        and (residual is None or residual.shape == (*x.shape[:-1], len(w)))
    )
    if not (fits and may_be_ours(x, w, bias, residual)):
        return given.stock(x, w, bias, residual)
    cast = [_cast(tensor, given.dtype) for tensor in (x, w, bias)]
    args = given.args._replace(x=cast[0], w=cast[1], bias=cast[2], residual=residual)
    return autograd.call(LINEAR, "linear", "linear_backward", choice_for("gemm"), args)


def _attempt(
    operator: Differentiable[A, Any], op: str, args: A, stock: Callable[[], Tensor]
) -> Tensor:
    """However small the tensors are, since stock would lose their layout."""
    tensors, name = [t for t in args if isinstance(t, Tensor)], operator.family.name
    choice = choice_for(name)
    if choice.backend == "vendor" or not may_be_ours(tensors[0], *tensors):
        return stock()
    choice = choice._replace(backend="triton")
    return dispatcher.or_else(op, name, lambda: autograd.attempt(operator, op, args, choice), stock)


@dispatched("pointwise")
def gated(x: Tensor, gate: Tensor, given: Template[GatedArgs]) -> Tensor:
    args, stock = given.args._replace(x=x, gate=gate), functools.partial(given.stock, x, gate)
    return (
        _attempt(GATED, f"gated_{args.activation}", args, stock)
        if x.shape == gate.shape
        else stock()
    )


def _is_last(x: Tensor) -> bool:
    return x.dim() > 2 and x.stride(1) == 1 and x.shape[1] > 1


@dispatched("pointwise")
def _join(first: Tensor, second: Tensor, dim: int) -> Tensor:
    return _attempt(
        JOIN, "cat", JoinArgs(first, second, dim), lambda: torch.cat([first, second], dim)
    )


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """It keeps channels-last if any of the tensors has it."""
    if not any(map(_is_last, tensors)):
        return torch.cat(list(tensors), dim)
    first = (
        tensors[0] if len(tensors) == 2 else cat(tensors[:-1], dim) if len(tensors) == 3 else None
    )
    return (
        torch.cat([*map(channels_last, tensors)], dim)
        if first is None
        else _join(first, tensors[-1], dim)
    )


def _kept(
    operator: Differentiable[Any, Any], op: str, x: Tensor, given: Template[Any], **more: object
) -> Tensor:
    if not _is_last(x):
        return given.stock(x)
    args = given.args._replace(x=_cast(x, given.dtype), channels_last=True, **more)
    return _attempt(operator, op, args, lambda: given.stock(x))


def _sizes(x: Tensor, args: UpsampleArgs | InterpolateArgs) -> Sequence[int]:
    return args.sizes or scaled_sizes(x, x.dim() - 2, None, args.scales) or ()  # type: ignore[arg-type]


@dispatched("layout")
def pad(x: Tensor, given: Template[PadArgs]) -> Tensor:
    return _kept(PAD, "pad", x, given)


@dispatched("layout")
def upsample(x: Tensor, given: Template[UpsampleArgs]) -> Tensor:
    return _kept(UPSAMPLE, "upsample_nearest", x, given, sizes=_sizes(x, given.args))


@dispatched("resample")
def interpolate(x: Tensor, given: Template[InterpolateArgs]) -> Tensor:
    return _kept(INTERPOLATE, "interpolate", x, given, sizes=_sizes(x, given.args))


@dispatched("pool")
def pool(x: Tensor, given: Template[PoolArgs]) -> Tensor:
    gives_indices = given.args.maximum and torch_api.is_recording(x)
    return _kept(POOL, given.args.op, x, given, gives_indices=gives_indices)
