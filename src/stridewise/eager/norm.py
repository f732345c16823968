"""The norms' backend ops, which we replace below autograd. PyTorch's own nodes save for them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.core.tensors import looks_channels_last
from stridewise.eager import norm_composites
from stridewise.eager.registry import override_backend
from stridewise.ops.norm import prepare
from stridewise.ops.norm.autograd import RMS_EPS
from stridewise.ops.norm.prepare import CONTIGUOUS, PRESERVED, SUGGESTED
from stridewise.ops.norm.stock import group_norm_format, group_norm_saves_fp32, rounded, unrounded
from stridewise.runtime import settings
from stridewise.runtime.dispatch import tracing
from stridewise.runtime.dispatch.calls import run
from stridewise.runtime.settings import Choice, choice_here

Stock = Callable[..., Any]
Optional = Tensor | None


def _in_stocks_dtype(made: list[Tensor], *parameters: Optional) -> list[Tensor]:
    """The output and its statistics, for a kernel of stock's that saves those in fp32 only if the
    input or a parameter is."""
    y, *statistics = made
    if any(t is not None and t.dtype == torch.float32 for t in (y, *parameters)):
        return made
    return [y, *rounded(statistics, y.dtype)]


def _batch_norm(
    choice: Choice,
    x: Tensor,
    weight: Optional,
    bias: Optional,
    mean: Optional,
    variance: Optional,
    training: bool,
    momentum: float,
    eps: float,
    vendor: bool = False,
) -> Any:
    """A vendor's op saves statistics only in training, and so does the CPU's."""
    options = (eps, momentum, 1.0, None, True, not training)
    on_gpu = x.is_cuda
    described = (
        (SUGGESTED if vendor else PRESERVED,),
        options,
        training or (on_gpu and not vendor),
    )
    made = run(
        "batch_norm", choice, prepare.forward, (x, weight, bias, None, mean, variance), described
    )
    if type(made) is str:
        return made
    if len(made) == 1:
        made += [x.new_empty(0, dtype=torch.float32) for _ in range(2)]
    return made if on_gpu else _in_stocks_dtype(made, weight, bias, mean, variance)


def _miopen_batch_norm(choice: Choice, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    if weight.dtype != torch.float32:
        return "the vendor saves its statistics in the weight's dtype"
    return _batch_norm(choice, x, weight, *rest, vendor=True)  # type: ignore[misc]


def _cudnn_batch_norm(choice: Choice, x: Tensor, *rest: Any) -> Any:
    made = _miopen_batch_norm(choice, x, *rest)
    return made if type(made) is str else [*made, x.new_empty(0, dtype=torch.uint8)]


def _spread_out(made: list[Tensor] | str, wanted: Sequence[bool]) -> Any:
    if type(made) is str or len(made) == len(wanted):
        return made
    left = iter(made)
    return [next(left) if is_wanted else None for is_wanted in wanted]


def _batch_norm_backward(
    choice: Choice,
    grad: Tensor,
    x: Tensor,
    weight: Optional,
    running_mean: Optional,
    running_variance: Optional,
    mean: Optional,
    rstd: Optional,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Any:
    stats = unrounded(mean, rstd) if training else (running_mean, running_variance)
    layout = SUGGESTED if training or not x.is_cuda else CONTIGUOUS  # as stock's
    described = ((layout,), (eps, 0.0, 1.0, None, True, not training), tuple(wanted))
    tensors = (x, weight, None, None, *stats, grad)
    return _spread_out(
        run("batch_norm_backward", choice, prepare.backward, tensors, described), wanted
    )


def _vendor_batch_norm_backward(choice: Choice, x: Tensor, grad: Tensor, *rest: Any) -> Any:
    return _batch_norm_backward(choice, grad, x, *rest[:5], True, rest[5], (True,) * 3)  # type: ignore[call-arg, arg-type]


def _without_reserve(stock: Stock) -> Stock:
    """cuDNN's channels-last backward pass needs memory that only its own forward pass fills."""

    def kernel(x: Tensor, grad: Tensor, *rest: Any) -> Any:
        if rest[6].numel() or not looks_channels_last(x):
            return stock(x, grad, *rest)
        with settings.passing_on():
            return torch.ops.aten.native_batch_norm_backward(
                grad, x, *rest[:5], True, rest[5], [True] * 3
            )

    return kernel


def _layer_norm(
    choice: Choice, x: Tensor, sizes: Sequence[int], weight: Optional, bias: Optional, eps: float
) -> Any:
    made = run("layer_norm", choice, prepare.layer_norm, (x, weight, bias), (sizes, eps))
    return made if x.is_cuda or type(made) is str else _in_stocks_dtype(made, weight, bias)


def _layer_norm_backward(
    choice: Choice,
    grad: Tensor,
    x: Tensor,
    sizes: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Optional,
    bias: Optional,
    wanted: Sequence[bool],
) -> Any:
    tensors = (x, weight, bias, None, *unrounded(mean, rstd), grad)
    described = ((CONTIGUOUS, None, tuple(sizes)), (0.0,), tuple(wanted))
    return _spread_out(
        run("layer_norm_backward", choice, prepare.backward, tensors, described), wanted
    )


def _with_mixed_dtypes(stock: Stock) -> Stock:
    """Our layer norm takes a 16-bit input with fp32 parameters, and stock's on a GPU does not."""

    def kernel(grad: Tensor, x: Tensor, sizes: Sequence[int], *rest: Any) -> Any:
        _, _, weight, bias, wanted = rest
        if not x.is_cuda or all(t is None or t.dtype == x.dtype for t in (weight, bias)):
            return stock(grad, x, sizes, *rest)
        dx, *others = stock(grad.float(), x.float(), sizes, *rest)
        return dx.to(x.dtype) if wanted[0] else dx, *others

    return kernel


def _group_layout(x: Tensor, batch: int, channels: int, pixels: int) -> str | None:
    """None unless the sizes are the input's own."""
    if x.shape[:2] != (batch, channels) or x.numel() != batch * channels * pixels:
        return None
    return CONTIGUOUS if group_norm_format(x) == torch.contiguous_format else SUGGESTED


def _group_norm(
    choice: Choice,
    x: Tensor,
    weight: Optional,
    bias: Optional,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> Any:
    if not (layout := _group_layout(x, batch, channels, pixels)):
        return "the sizes are not those of the input"
    if x.is_cuda and any(t is not None and t.dtype != x.dtype for t in (weight, bias)):
        return "stock could not take the backward pass of this mix of dtypes"
    tensors = (x, weight, bias, None, None, None)
    made = run("group_norm", choice, prepare.forward, tensors, ((layout, groups), (eps,), True))
    if type(made) is str or x.dtype == torch.float32 or group_norm_saves_fp32(x):
        return made
    return _in_stocks_dtype(made, weight, bias)


def _group_norm_backward(
    choice: Choice,
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Optional,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    if not (layout := _group_layout(x, batch, channels, pixels)):
        return "the sizes are not those of the input"
    tensors = (x, weight, None, None, *unrounded(mean, rstd), grad)
    described = ((layout, groups), (0.0,), tuple(wanted), mean.dtype)
    return _spread_out(
        run("group_norm_backward", choice, prepare.backward, tensors, described), wanted
    )


def _rms_norm(
    choice: Choice, x: Tensor, sizes: Sequence[int], weight: Optional, eps: float | None
) -> Any:
    options = (RMS_EPS if eps is None else eps, 0.0, 1.0, None, False)
    described = ((CONTIGUOUS, None, tuple(sizes)), options, True)
    return run("rms_norm", choice, prepare.forward, (x, weight, None, None, None, None), described)


def _rms_norm_backward(
    choice: Choice,
    grad: Tensor,
    x: Tensor,
    sizes: Sequence[int],
    rstd: Tensor,
    weight: Optional,
    wanted: Sequence[bool],
) -> Any:
    tensors = (x, weight, None, None, None, rstd, grad)
    described = ((CONTIGUOUS, None, tuple(sizes)), (0.0, 0.0, 1.0, None, False), tuple(wanted))
    return _spread_out(
        run("rms_norm_backward", choice, prepare.backward, tensors, described), wanted
    )


_BACKEND_OPS: dict[str, tuple[str, Callable[..., Any]]] = {
    "native_batch_norm": ("batch_norm", _batch_norm),
    "miopen_batch_norm": ("batch_norm", _miopen_batch_norm),
    "cudnn_batch_norm": ("batch_norm", _cudnn_batch_norm),
    "native_batch_norm_backward": ("batch_norm_backward", _batch_norm_backward),
    "miopen_batch_norm_backward": ("batch_norm_backward", _vendor_batch_norm_backward),
    "cudnn_batch_norm_backward": ("batch_norm_backward", _vendor_batch_norm_backward),
    "native_layer_norm": ("layer_norm", _layer_norm),
    "native_layer_norm_backward": ("layer_norm_backward", _layer_norm_backward),
    "native_group_norm": ("group_norm", _group_norm),
    "native_group_norm_backward": ("group_norm_backward", _group_norm_backward),
    "_fused_rms_norm": ("rms_norm", _rms_norm),
    "_fused_rms_norm_backward": ("rms_norm_backward", _rms_norm_backward),
}
# What stock's backward pass needs in order to follow our forward pass.
_ADAPTERS = {
    "cudnn_batch_norm_backward": _without_reserve,
    "native_layer_norm_backward": _with_mixed_dtypes,
}


def _backend_kernel(name: str, stock: Stock) -> Stock:
    op, ours = _BACKEND_OPS[name]
    if name in _ADAPTERS:
        stock = _ADAPTERS[name](stock)

    def kernel(*args: Any) -> Any:
        if choice := choice_here("norm"):
            made = ours(choice, *args)
            if type(made) is not str:
                return made
            tracing.decline(op, "norm", made)
        return stock(*args)

    return kernel


def install(active: settings.Settings) -> None:
    for name in _BACKEND_OPS:
        on_cpu = not name.startswith("_fused_rms_norm")  # there it is made of other ops
        override_backend(name, functools.partial(_backend_kernel, name), on_cpu=on_cpu)
    norm_composites.install(active)
