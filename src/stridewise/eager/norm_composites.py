"""The norms that we replace above autograd, where stock would copy the input or lose its layout.

Wherever stock would save a copy of an operand for the backward pass, so do we: a program is free to
overwrite that operand, as in `x += norm(x)`. Any other call goes on to its backend op.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.core.tensors import DTYPE_NAMES, is_channels_last
from stridewise.core.torch_api import is_recording
from stridewise.eager.registry import override_composite
from stridewise.ops.norm import autograd, prepare
from stridewise.ops.norm.autograd import NOT_RUNNING, RMS_EPS, normalise
from stridewise.ops.norm.prepare import CONTIGUOUS, KEPT, SUGGESTED
from stridewise.ops.norm.stock import group_norm_format, suggested_format
from stridewise.runtime import settings
from stridewise.runtime.dispatch import tracing
from stridewise.runtime.dispatch.calls import run
from stridewise.runtime.handle import interpreting
from stridewise.runtime.settings import Choice, choice_here

Optional = Tensor | None


def _keeps(x: Tensor) -> bool:
    return x.dim() > 2 and settings.keeping_here() and is_channels_last(x)


def _is_uniform(x: Tensor, *parameters: Optional) -> bool:
    return all(t is None or t.dtype == x.dtype for t in parameters)


def _dense(weight: Optional) -> Optional:
    return None if weight is None else weight.contiguous()


def _or_backend_op(y: Tensor | str) -> Any:
    """The backend op records why a call is not ours."""
    return NotImplemented if type(y) is str else y


def _group_norm(
    choice: Choice,
    x: Tensor,
    groups: int,
    weight: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Any:
    stocks = group_norm_format(x)
    layout = SUGGESTED if stocks != torch.contiguous_format else KEPT if _keeps(x) else CONTIGUOUS
    copied = not x.is_contiguous(memory_format=stocks)
    if is_recording(x, weight, bias):
        if not copied and layout != KEPT and _is_uniform(x, weight, bias):
            return NotImplemented
        weight = _dense(weight)
    operands, options = (x, weight, bias, None), (eps, 0.0, 1.0, None, True, False)
    return _or_backend_op(
        normalise("group_norm", choice, operands, NOT_RUNNING, (layout, groups), options, copied)
    )


def _instance_norm(
    choice: Choice,
    x: Tensor,
    weight: Optional,
    bias: Optional,
    mean: Optional,
    variance: Optional,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Any:
    """Stock has no backend op for it. It returns a view of a batch norm, and an in-place activation
    on a view costs the backward pass three copies."""
    if weight is not None and is_recording(x, weight, bias):
        weight = weight.clone()  # stock saves it repeated for each sample
    layout = KEPT if settings.keeping_here() else CONTIGUOUS
    operands, options = (
        (x, weight, bias, None),
        (eps, momentum, 1.0, None, True, not use_input_stats),
    )
    copied = not x.is_contiguous()
    y = autograd.instance_norm(choice, operands, (mean, variance), layout, options, copied)
    if type(y) is str:
        tracing.decline("instance_norm", "norm", y)
    return _or_backend_op(y)


def _rms_norm(
    choice: Choice,
    x: Tensor,
    sizes: Sequence[int],
    weight: Optional = None,
    eps: float | None = None,
) -> Any:
    """Stock has a backend op only on a GPU, for one dtype, and not for channels-last."""
    fused = x.is_cuda and _is_uniform(x, weight) and suggested_format(x) == torch.contiguous_format
    if fused and x.is_contiguous() and is_recording(x, weight):
        return NotImplemented
    if not (fused or x.requires_grad) and weight is not None and is_recording(weight):
        weight = weight.clone()  # stock's product saves it only for the input's gradient
    norm = (KEPT if settings.keeping_here() else SUGGESTED, None, tuple(sizes))
    options = (RMS_EPS if eps is None else eps, 0.0, 1.0, None, False, False)
    y = normalise("rms_norm", choice, (x, weight, None, None), NOT_RUNNING, norm, options, True)
    if type(y) is str and not fused:
        tracing.decline("rms_norm", "norm", y)
    return _or_backend_op(y)


def _kept_layer_norm(
    choice: Choice,
    x: Tensor,
    sizes: Sequence[int],
    weight: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Any:
    """With no gradient it takes any layout, which spares the host a second hook."""
    if x.dim() > 2 and x.stride(1) == 1 and _keeps(x):
        norm, options = (KEPT, None, tuple(sizes)), (eps, 0.0, 1.0, None, True, False)
        y = normalise("layer_norm", choice, (x, weight, bias, None), NOT_RUNNING, norm, options)
    elif torch.is_grad_enabled():
        return NotImplemented
    else:
        made = run("layer_norm", choice, prepare.layer_norm, (x, weight, bias), (sizes, eps, False))
        y = made if type(made) is str else made[0]
    return _or_backend_op(y)


def _kept_batch_norm(
    choice: Choice,
    x: Tensor,
    weight: Optional,
    bias: Optional,
    mean: Optional,
    variance: Optional,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Any:
    """On the way to a vendor's op, stock would copy some inputs and gradients."""
    shape = x.shape
    if len(shape) < 3 or x.stride(1) != 1 or not settings.keeping_here():
        return NotImplemented
    dense = x.is_contiguous(
        memory_format=torch.channels_last_3d if len(shape) == 5 else torch.channels_last
    )
    if (
        training
        and dense
        and min(shape) > 1
        and x.dtype in DTYPE_NAMES
        and not (weight is None or bias is None or mean is None or variance is None)
        and shape[1] == weight.numel() == bias.numel() == mean.numel() == variance.numel()
        and choice.backend != "vendor"
    ):
        # The native op checks no sizes, but copies nothing, and its backward pass costs the host
        # less than our own.
        return torch.native_batch_norm(x, weight, bias, mean, variance, True, momentum, eps)[0]
    if not is_channels_last(x):
        return NotImplemented
    operands, options = (
        (x, _dense(weight), bias, None),
        (eps, momentum, 1.0, None, True, not training),
    )
    return _or_backend_op(
        normalise("batch_norm", choice, operands, (mean, variance), (KEPT,), options, not dense)
    )


def _on_our_devices(ours: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    choice = choice_here("norm")
    if choice is None or not (x.is_cuda or interpreting()):
        return NotImplemented
    return ours(choice, x, *args)


def install(active: settings.Settings) -> None:
    composites: dict[str, Callable[..., Any]] = {
        "group_norm": _group_norm,
        "instance_norm": _instance_norm,
        "rms_norm": _rms_norm,
    }
    if active.keep_channels_last:
        composites |= {"layer_norm": _kept_layer_norm, "batch_norm": _kept_batch_norm}
    for name, ours in composites.items():
        override_composite(name, functools.partial(_on_our_devices, ours))
