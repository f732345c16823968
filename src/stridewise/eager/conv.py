"""The convolution ops that we take over."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from stridewise.core.torch_api import convolution_flags, cudnn_enabled, is_jit_tracing
from stridewise.eager import kept_conv
from stridewise.eager.registry import override_backend
from stridewise.ops.conv import calls
from stridewise.runtime import settings
from stridewise.runtime.dispatch import tracing
from stridewise.runtime.settings import choice_here

Ints = Sequence[int]

Stock = Callable[..., Any]


def _convolution(stock: Stock, inner: Stock) -> Stock:
    """`convolution` only adds flags and calls `_convolution`, whose stock kernel is `inner`."""

    def kernel(x: Tensor, w: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
        if is_jit_tracing():  # the tracer records `_convolution`, and would record our steps
            return stock(x, w, bias, *geometry)
        if choice := choice_here("conv"):
            keep = False if cudnn_enabled() else kept_conv.forward_keep()
            y = calls.convolution("convolution", choice, x, w, bias, geometry, keep=keep)
            if type(y) is not str:
                return y
            tracing.decline("convolution", "conv", y)
        return inner(x, w, bias, *geometry, *convolution_flags())

    return kernel


def _traced(bias: Tensor | None, *rest: Any) -> tuple[Any, ...]:
    return bias, rest[:6]


def _convolution_backward(stock: Stock) -> Stock:
    def kernel(grad: Tensor, x: Tensor, w: Tensor, bias_sizes: Ints | None, *rest: Any) -> Any:
        def theirs(mask: Sequence[bool]) -> Any:
            return stock(grad, x, w, bias_sizes, *rest[:6], mask)

        if choice := choice_here("conv"):
            keep = False if cudnn_enabled() else kept_conv.backward_keep()
            return calls.convolution_backward(choice, grad, x, w, rest[:6], rest[6], theirs, keep)
        return theirs(rest[6])

    return kernel


def _vendor_op(op: str, translate: Callable[..., tuple[Any, ...]], stock: Stock) -> Stock:
    """`translate` maps the op's arguments after the weight to those of `calls.convolution`."""

    def kernel(x: Tensor, w: Tensor, *args: Any) -> Any:
        if choice := choice_here("conv"):
            y: Tensor | str = "the vendor's entry points take 4 or 5 dimensions"
            if x.dim() > 3 or translate is _traced:
                y = calls.convolution(op, choice, x, w, *translate(*args))
            if type(y) is not str:
                return y
            tracing.decline(op, "conv", y)
        return stock(x, w, *args)

    return kernel


def _relu(
    bias: Tensor | None, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> tuple[Any, ...]:
    return _add_relu(None, None, bias, stride, padding, dilation, groups)


def _add_relu(
    z: Tensor | None,
    alpha: float | None,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> tuple[Any, ...]:
    return (
        bias,
        (stride, padding, dilation, False, (0,), groups),
        z,
        1.0 if alpha is None else alpha,
        "relu",
    )


def _miopen(
    bias: Tensor | None, padding: Ints, stride: Ints, dilation: Ints, groups: int, *hints: bool
) -> tuple[Any, ...]:
    return bias, (stride, padding, dilation, False, (0,), groups)


def _miopen_transpose(
    bias: Tensor | None,
    padding: Ints,
    output_padding: Ints,
    stride: Ints,
    dilation: Ints,
    groups: int,
    *hints: bool,
) -> tuple[Any, ...]:
    return bias, (stride, padding, dilation, True, output_padding, groups)


_VENDOR_OPS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "cudnn_convolution_relu": _relu,
    "cudnn_convolution_add_relu": _add_relu,
    "miopen_convolution_relu": _relu,
    "miopen_convolution_add_relu": _add_relu,
    "miopen_convolution": _miopen,
    "miopen_depthwise_convolution": _miopen,
    "miopen_convolution_transpose": _miopen_transpose,
}


def install(active: settings.Settings) -> None:
    override_backend("convolution", _convolution, "_convolution")
    override_backend("_convolution", functools.partial(_vendor_op, "convolution", _traced))
    override_backend("convolution_backward", _convolution_backward)
    for op, translate in _VENDOR_OPS.items():
        override_backend(op, functools.partial(_vendor_op, op, translate))
    if active.keep_channels_last:
        kept_conv.install()
