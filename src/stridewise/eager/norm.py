"""The norms that we take over.

Batch and layer norm are replaced below autograd. Stock's group, instance and RMS norm copy their
input before they get there, so those are replaced whole.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.eager.registry import override_backend, override_composite
from stridewise.ops.norm import autograd, prepare
from stridewise.ops.norm.autograd import NOT_RUNNING, RMS_EPS, normalise
from stridewise.ops.norm.prepare import CONTIGUOUS, KEPT, PRESERVED, SUGGESTED
from stridewise.runtime import settings, tracing
from stridewise.runtime.calls import run
from stridewise.runtime.handle import interpreting
from stridewise.runtime.settings import Choice, choice_here
from stridewise.runtime.tensors import DTYPE_NAMES, is_channels_last, looks_channels_last

Stock = Callable[..., Any]
Optional = Tensor | None

_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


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
    """A vendor's op saves statistics only in training."""
    options = (eps, momentum, 1.0, None, True, not training)
    described = ((SUGGESTED if vendor else PRESERVED,), options, training or not vendor)
    made = run(
        "batch_norm", choice, prepare.forward, (x, weight, bias, None, mean, variance), described
    )
    if type(made) is str or len(made) == 3:
        return made
    return [made[0], *[x.new_empty(0, dtype=torch.float32) for _ in range(2)]]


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
    stats = (mean, rstd) if training else (running_mean, running_variance)
    layout = SUGGESTED if training else CONTIGUOUS  # as stock's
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
    return run("layer_norm", choice, prepare.layer_norm, (x, weight, bias), (sizes, eps))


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
    tensors = (x, weight, bias, None, mean, rstd, grad)
    described = ((CONTIGUOUS, None, tuple(sizes)), (0.0,), tuple(wanted))
    return _spread_out(
        run("layer_norm_backward", choice, prepare.backward, tensors, described), wanted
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
}


def _backend_kernel(name: str, stock: Stock) -> Stock:
    op, ours = _BACKEND_OPS[name]
    if name == "cudnn_batch_norm_backward":
        stock = _without_reserve(stock)

    def kernel(*args: Any) -> Any:
        if choice := choice_here("norm"):
            made = ours(choice, *args)
            if type(made) is not str:
                return made
            tracing.decline(op, "norm", made)
        return stock(*args)

    return kernel


def _layout(default: str = CONTIGUOUS) -> str:
    return KEPT if settings.keeping_here() else default


def _group_norm(
    choice: Choice,
    x: Tensor,
    groups: int,
    weight: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Any:
    options = (eps, 0.0, 1.0, None, True, False)
    return normalise(
        "group_norm", choice, (x, weight, bias, None), NOT_RUNNING, (_layout(), groups), options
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
    options = (eps, momentum, 1.0, None, True, not use_input_stats)
    return autograd.instance_norm(
        choice, (x, weight, bias, None), (mean, variance), _layout(), options
    )


def _rms_norm(
    choice: Choice,
    x: Tensor,
    sizes: Sequence[int],
    weight: Optional = None,
    eps: float | None = None,
) -> Any:
    norm = (_layout(SUGGESTED), None, tuple(sizes))
    options = (RMS_EPS if eps is None else eps, 0.0, 1.0, None, False, False)
    return normalise("rms_norm", choice, (x, weight, None, None), NOT_RUNNING, norm, options)


def _keeps(x: Tensor) -> bool:
    return x.dim() > 2 and x.stride(1) == 1 and settings.keeping_here() and is_channels_last(x)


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
    if _keeps(x):
        norm, options = (KEPT, None, tuple(sizes)), (eps, 0.0, 1.0, None, True, False)
        y = normalise("layer_norm", choice, (x, weight, bias, None), NOT_RUNNING, norm, options)
    elif torch.is_grad_enabled():
        return NotImplemented
    else:
        made = run("layer_norm", choice, prepare.layer_norm, (x, weight, bias), (sizes, eps, False))
        y = made if type(made) is str else made[0]
    return NotImplemented if type(y) is str else y  # the backend op records why


def _kept_batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any
) -> Any:
    """On the way to a vendor's op, stock would copy some inputs and gradients."""
    choice, shape = choice_here("norm"), x.shape
    if choice is None or not (x.is_cuda or interpreting()):
        return NotImplemented
    if (
        training
        and x.is_contiguous(memory_format=_LAST.get(len(shape), torch.channels_last))
        and min(shape) > 1
        and x.dtype in DTYPE_NAMES
        and not (weight is None or bias is None or mean is None or variance is None)
        and shape[1] == weight.numel() == bias.numel() == mean.numel() == variance.numel()
        and choice.backend != "vendor"
        and settings.keeping_here()
    ):
        # The native op checks no sizes, but copies nothing, and its backward pass costs the host
        # less than our own.
        return torch.native_batch_norm(x, weight, bias, mean, variance, True, *rest[:2])[0]
    if not _keeps(x):
        return NotImplemented
    options = (rest[1], rest[0], 1.0, None, True, not training)
    y = normalise("batch_norm", choice, (x, weight, bias, None), (mean, variance), (KEPT,), options)
    return NotImplemented if type(y) is str else y


def _composite(op: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(x: Tensor, *args: Any) -> Any:
        choice = choice_here("norm")
        if choice is None or not (x.is_cuda or interpreting()):
            return NotImplemented
        y = ours(choice, x, *args)
        if type(y) is str:
            tracing.decline(op, "norm", y)
            return NotImplemented
        return y

    return kernel


def install(active: settings.Settings) -> None:
    for name in _BACKEND_OPS:
        override_backend(name, functools.partial(_backend_kernel, name))
    composites: dict[str, Callable[..., Any]] = {
        "group_norm": _group_norm,
        "instance_norm": _instance_norm,
        "rms_norm": _rms_norm,
    }
    if active.keep_channels_last:
        composites["layer_norm"] = _kept_layer_norm
        override_composite("batch_norm", _kept_batch_norm)
    for name, ours in composites.items():
        override_composite(name, _composite(name, ours))
