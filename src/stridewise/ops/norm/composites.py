"""The norms that we replace above autograd, where stock would copy the input or lose its layout.

Wherever stock would save a copy of an operand for the backward pass, so do we: a program is free to
overwrite that operand, as in `x += norm(x)`. Any other call goes on to its backend op.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stridewise.core.errors import Unsupported
from stridewise.core.tensors import DTYPE_NAMES, is_channels_last
from stridewise.core.torch_api import is_recording
from stridewise.ops.common.layouts import CONTIGUOUS, KEPT, SUGGESTED
from stridewise.ops.norm.operator import instance_norm, normalise
from stridewise.ops.norm.signature import RMS_EPS, Norm, NormArgs
from stridewise.ops.norm.stock import group_norm_format, group_norm_saves_fp32, suggested_format
from stridewise.runtime import settings
from stridewise.runtime.dispatch import hooks
from stridewise.runtime.native import core, memos
from stridewise.runtime.settings import Choice, choice_here

Optional = Tensor | None


def _keeps(x: Tensor) -> bool:
    return x.dim() > 2 and settings.keeping_here() and is_channels_last(x)


def _is_uniform(x: Tensor, *parameters: Optional) -> bool:
    return all(t is None or t.dtype == x.dtype for t in parameters)


def _dense(weight: Optional) -> Optional:
    return None if weight is None else weight.contiguous()


def _or_backend_op(op: str, args: NormArgs, choice: Choice) -> Optional:
    with contextlib.suppress(Unsupported):  # the backend op traces the call
        return normalise(op, args, choice)
    return None


def _group_norm(
    choice: Choice,
    x: Tensor,
    groups: int,
    weight: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Optional:
    stocks = group_norm_format(x)
    layout = SUGGESTED if stocks != torch.contiguous_format else KEPT if _keeps(x) else CONTIGUOUS
    copied = not x.is_contiguous(memory_format=stocks)
    if is_recording(x, weight, bias):
        # Stock's node may want 16-bit statistics. Only Python can round those and keep exact ones.
        own_node = core.library and x.itemsize == 2 and not group_norm_saves_fp32(x)
        if not (copied or own_node) and layout != KEPT and _is_uniform(x, weight, bias):
            return None
        weight = _dense(weight)
    args = NormArgs(x, weight, bias, Norm(layout, groups), eps, saves_copy=copied)
    return _or_backend_op("group_norm", args, choice)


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
) -> Optional:
    """Stock has no backend op for it. It returns a view of a batch norm, and an in-place activation
    on a view costs the backward pass three copies."""
    if weight is not None and is_recording(x, weight, bias):
        weight = memos.copy_of(weight)  # stock saves it repeated for each sample
    norm = Norm(KEPT if settings.keeping_here() else CONTIGUOUS, frozen=not use_input_stats)
    args = NormArgs(x, weight, bias, norm, eps, mean, variance, momentum)
    return instance_norm("instance_norm", args._replace(saves_copy=not x.is_contiguous()), choice)


def _rms_norm(
    choice: Choice,
    x: Tensor,
    sizes: Sequence[int],
    weight: Optional = None,
    eps: float | None = None,
) -> Optional:
    """Stock has a backend op only on a GPU, for one dtype, and not for channels-last."""
    fused = x.is_cuda and _is_uniform(x, weight) and suggested_format(x) == torch.contiguous_format
    if fused and x.is_contiguous() and is_recording(x, weight):
        return None
    if not (fused or x.requires_grad) and weight is not None and is_recording(weight):
        weight = memos.copy_of(weight)  # stock's product saves it only for the input's gradient
    norm = Norm(KEPT if settings.keeping_here() else SUGGESTED, sizes=tuple(sizes), centred=False)
    args = NormArgs(x, weight, None, norm, RMS_EPS if eps is None else eps, saves_copy=True)
    return (_or_backend_op if fused else normalise)("rms_norm", args, choice)


def _kept_layer_norm(
    choice: Choice,
    x: Tensor,
    sizes: Sequence[int],
    weight: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Optional:
    """With no gradient it takes any layout, which spares the host a second hook."""
    keeps = x.dim() > 2 and x.stride(1) == 1 and _keeps(x)
    if not keeps and torch.is_grad_enabled():
        return None
    norm = Norm(KEPT if keeps else CONTIGUOUS, sizes=tuple(sizes))
    return _or_backend_op("layer_norm", NormArgs(x, weight, bias, norm, eps), choice)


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
) -> Optional:
    """On the way to a vendor's op, stock would copy some inputs and gradients."""
    shape = x.shape
    if len(shape) < 3 or x.stride(1) != 1 or not settings.keeping_here():
        return None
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
        given = (x, weight, bias, mean, variance, training, momentum, eps)
        y, *_ = results = torch.native_batch_norm(*given)
        memos.note_delegate("aten::native_batch_norm", given, results)
        return y
    if not is_channels_last(x):
        return None
    args = NormArgs(
        x, _dense(weight), bias, Norm(KEPT, frozen=not training), eps, mean, variance, momentum
    )
    return _or_backend_op("batch_norm", args._replace(saves_copy=not dense), choice)


def _with_choice(ours: Callable[..., Optional], *args: object) -> Optional:
    choice = choice_here("norm")
    return None if choice is None else ours(choice, *args)


def install(active: settings.Settings) -> None:
    composites: dict[str, Callable[..., Optional]] = {
        "group_norm": _group_norm,
        "instance_norm": _instance_norm,
        "rms_norm": _rms_norm,
    }
    if active.keep_channels_last:
        composites |= {"layer_norm": _kept_layer_norm, "batch_norm": _kept_batch_norm}
    for name, ours in composites.items():
        served = functools.partial(_with_choice, ours)
        hooks.override_composite(name, "norm", served, scalars=["momentum"])
