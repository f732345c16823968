"""The norms' ATen entry points, below autograd. PyTorch's own nodes save for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.core.errors import require, require_valid
from stridewise.core.recipe import Number
from stridewise.core.tensors import Output, looks_channels_last
from stridewise.ops.common.layouts import CONTIGUOUS, PRESERVED, SUGGESTED
from stridewise.ops.norm import composites
from stridewise.ops.norm.operator import NORM, NORM_BACKWARD
from stridewise.ops.norm.signature import RMS_EPS, Norm, NormArgs, NormGradArgs
from stridewise.ops.norm.stock import group_norm_format, group_norm_saves_fp32, rounded, unrounded
from stridewise.ops.norm.sync.operator import SYNC_PASS
from stridewise.runtime import settings
from stridewise.runtime.dispatch import hooks
from stridewise.runtime.dispatch.operator import AtenKernel, EntryOptions
from stridewise.runtime.launch.plan import Arguments, Outputs

Optional = Tensor | None
Result = Output | None
Ints = Sequence[int]
Flags = Sequence[bool]


def _with_stats(y: Output, mean: Result, rstd: Result, copy: None) -> list[Output]:
    return [y, *[statistic or Output((0,), torch.float32) for statistic in (mean, rstd)]]


def _with_reserve(y: Output, mean: Result, rstd: Result, copy: None) -> list[Output]:
    return [*_with_stats(y, mean, rstd, copy), Output((0,), torch.uint8)]


def _three_gradients(dx: Result, dw: Result, db: Result, of_residual: None) -> list[Result]:
    return [dx, dw, db]


def _rounded(outputs: Any, *arguments: object) -> Outputs:
    """For a kernel of stock's that saves its statistics in fp32 only if an operand is in fp32."""
    if any(isinstance(t, Tensor) and t.dtype == torch.float32 for t in arguments):
        return outputs  # type: ignore[no-any-return]
    y, mean, rstd, *others = outputs
    return [y, *rounded([mean, rstd], y.dtype), *others]


def _rounded_on_cpu(outputs: Outputs, x: Tensor, *others: object) -> Outputs:
    return outputs if x.is_cuda else _rounded(outputs, x, *others)


def _rounded_for_groups(outputs: Outputs, x: Tensor, *others: object) -> Outputs:
    exact = x.dtype == torch.float32 or group_norm_saves_fp32(x)
    return outputs if exact else _rounded(outputs, x, *others)


def _with_fp32_stats(position: int) -> Callable[..., Arguments]:
    """Finds the fp32 originals of the mean at this position and of the rstd after it. The dtype in
    which they were saved becomes a last argument."""

    def before(*raw: Any) -> Arguments:
        mean, rstd = raw[position : position + 2]
        dtype = None if mean is None else mean.dtype
        return *raw[:position], *unrounded(mean, rstd), *raw[position + 2 :], dtype

    return before


_STATS: EntryOptions = {"returns": _with_stats, "after": _rounded_on_cpu}
_BATCH: EntryOptions = {"returns": _three_gradients, "before": _with_fp32_stats(5)}


@NORM.aten("native_batch_norm", op="batch_norm", **_STATS)
def _batch_norm(
    x: Tensor, weight: Optional, bias: Optional, mean: Optional, variance: Optional,
    training: bool, momentum: Number, eps: Number,
) -> NormArgs:  # fmt: skip
    norm, saves = Norm(PRESERVED, frozen=not training), training or x.is_cuda
    return NormArgs(x, weight, bias, norm, eps, mean, variance, momentum, saves_stats=saves)


@NORM.aten("miopen_batch_norm", op="batch_norm", **_STATS)
@NORM.aten("cudnn_batch_norm", op="batch_norm", returns=_with_reserve)
def _vendor_batch_norm(
    x: Tensor, weight: Tensor, bias: Optional, mean: Optional, variance: Optional,
    training: bool, momentum: Number, eps: Number,
) -> NormArgs:  # fmt: skip
    require(weight.dtype == torch.float32, "the vendor saves its statistics in the weight's dtype")
    norm = Norm(SUGGESTED, frozen=not training)
    return NormArgs(x, weight, bias, norm, eps, mean, variance, momentum, saves_stats=training)


@NORM_BACKWARD.aten("native_batch_norm_backward", op="batch_norm_backward", **_BATCH)
def _batch_norm_backward(
    grad: Tensor, x: Tensor, weight: Optional, running_mean: Optional, running_var: Optional,
    mean: Optional, rstd: Optional, training: bool, eps: Number, wanted: Flags, *_: object,
) -> NormGradArgs:  # fmt: skip
    norm = Norm(SUGGESTED if training or not x.is_cuda else CONTIGUOUS, frozen=not training)
    stats = (mean, rstd) if training else (running_mean, running_var)
    return NormGradArgs(x, grad, weight, norm, *stats, (*wanted, False), eps)


def _without_reserve(stock: AtenKernel) -> AtenKernel:
    """cuDNN's channels-last backward pass needs memory that only its own forward pass fills."""

    def kernel(x: Tensor, grad: Tensor, *rest: Any) -> Any:
        *tensors, eps, reserve = rest
        if reserve.numel() or not looks_channels_last(x):
            return stock(x, grad, *rest)
        with settings.passing_on():
            return torch.ops.aten.native_batch_norm_backward(
                grad, x, *tensors, True, eps, [True] * 3
            )

    return kernel


_CUDNN_BATCH: EntryOptions = {**_BATCH, "adapt_stock": _without_reserve}


@NORM_BACKWARD.aten("miopen_batch_norm_backward", op="batch_norm_backward", **_BATCH)
@NORM_BACKWARD.aten("cudnn_batch_norm_backward", op="batch_norm_backward", **_CUDNN_BATCH)
def _vendor_batch_norm_backward(
    x: Tensor, grad: Tensor, weight: Tensor, running_mean: Optional, running_var: Optional,
    mean: Optional, rstd: Optional, eps: Number, *_: object,
) -> NormGradArgs:  # fmt: skip
    return NormGradArgs(
        x, grad, weight, Norm(SUGGESTED), mean, rstd, (True, True, True, False), eps
    )


@NORM.aten(
    "native_layer_norm",
    op="layer_norm",
    needs_core=True,
    returns=_with_stats,
    after=_rounded_on_cpu,
)
def _layer_norm(x: Tensor, sizes: Ints, weight: Optional, bias: Optional, eps: Number) -> NormArgs:
    return NormArgs(x, weight, bias, Norm(CONTIGUOUS, sizes=sizes), eps, saves_stats=True)


def _with_mixed_dtypes(stock: AtenKernel) -> AtenKernel:
    """Our layer norm takes a 16-bit input with fp32 parameters, and stock's on a GPU does not."""

    def kernel(grad: Tensor, x: Tensor, sizes: Sequence[int], *rest: Any) -> Any:
        _, _, weight, bias, wanted = rest
        if not x.is_cuda or all(t is None or t.dtype == x.dtype for t in (weight, bias)):
            return stock(grad, x, sizes, *rest)
        dx, *others = stock(grad.float(), x.float(), sizes, *rest)
        return dx.to(x.dtype) if wanted[0] else dx, *others

    return kernel


@NORM_BACKWARD.aten(
    "native_layer_norm_backward",
    op="layer_norm_backward",
    needs_core=True,
    returns=_three_gradients,
    before=_with_fp32_stats(3),
    adapt_stock=_with_mixed_dtypes,
)
def _layer_norm_backward(
    grad: Tensor, x: Tensor, sizes: Ints, mean: Tensor, rstd: Tensor, weight: Optional,
    bias: Optional, wanted: Flags, *_: object,
) -> NormGradArgs:  # fmt: skip
    norm, dtype = Norm(CONTIGUOUS, sizes=sizes), None if bias is None else bias.dtype
    fits = bias is None or list(bias.shape) == list(sizes)
    require_valid(fits, "the bias does not have the normalised shape")
    return NormGradArgs(x, grad, weight, norm, mean, rstd, (*wanted, False), bias_dtype=dtype)


def _groups(x: Tensor, batch: int, channels: int, pixels: int, groups: int) -> Norm:
    fits = x.shape[:2] == (batch, channels) and x.numel() == batch * channels * pixels
    require(fits, "the sizes are not those of the input")
    return Norm(
        CONTIGUOUS if group_norm_format(x) == torch.contiguous_format else SUGGESTED, groups
    )


@NORM.aten("native_group_norm", op="group_norm", returns=_with_stats, after=_rounded_for_groups)
def _group_norm(
    x: Tensor, weight: Optional, bias: Optional, batch: int, channels: int, pixels: int,
    groups: int, eps: Number,
) -> NormArgs:  # fmt: skip
    mixed = x.is_cuda and any(t is not None and t.dtype != x.dtype for t in (weight, bias))
    require(not mixed, "stock could not take the backward pass of this mix of dtypes")
    return NormArgs(
        x, weight, bias, _groups(x, batch, channels, pixels, groups), eps, saves_stats=True
    )


@NORM_BACKWARD.aten(
    "native_group_norm_backward",
    op="group_norm_backward",
    returns=_three_gradients,
    before=_with_fp32_stats(2),
)
def _group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Optional, batch: int,
    channels: int, pixels: int, groups: int, wanted: Flags, saved_as: torch.dtype,
) -> NormGradArgs:  # fmt: skip
    norm = _groups(x, batch, channels, pixels, groups)
    return NormGradArgs(x, grad, weight, norm, mean, rstd, (*wanted, False), bias_dtype=saved_as)


# On the CPU, an RMS norm is made of other ops.
@NORM.aten("_fused_rms_norm", op="rms_norm", returns=lambda y, _, rstd, __: (y, rstd), on_cpu=False)
def _rms_norm(x: Tensor, sizes: Ints, weight: Optional, eps: Number | None) -> NormArgs:
    norm = Norm(CONTIGUOUS, sizes=sizes, centred=False)
    return NormArgs(x, weight, None, norm, RMS_EPS if eps is None else eps, saves_stats=True)


@NORM_BACKWARD.aten(
    "_fused_rms_norm_backward",
    op="rms_norm_backward",
    returns=lambda dx, dw, *_: (dx, dw),
    on_cpu=False,
)
def _rms_norm_backward(
    grad: Tensor, x: Tensor, sizes: Ints, rstd: Tensor, weight: Optional, wanted: Flags
) -> NormGradArgs:
    norm = Norm(CONTIGUOUS, sizes=sizes, centred=False)
    return NormGradArgs(x, grad, weight, norm, None, rstd, (*wanted, False, False))


def install(active: settings.Settings, ours: bool) -> None:
    if ours:
        hooks.install(NORM, NORM_BACKWARD, SYNC_PASS)
        composites.install(active)
