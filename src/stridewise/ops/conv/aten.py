"""The convolution's ATen entry points. `aten::convolution` only adds flags, and calls the first."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor

from stridewise.core.errors import require
from stridewise.core.recipe import Number
from stridewise.core.tensors import Output
from stridewise.ops.conv import composites
from stridewise.ops.conv.geometry import Geometry, Ints
from stridewise.ops.conv.operator import CONVOLUTION, CONVOLUTION_BACKWARD, ConvArgs, ConvGradArgs
from stridewise.runtime.dispatch import hooks
from stridewise.runtime.settings import Settings

Optional = Tensor | None


def _result(y: Output, mean: None, variance: None) -> list[Output]:
    return [y]


_forward = functools.partial(CONVOLUTION.aten, returns=_result)


@_forward("_convolution", op="convolution", context=composites.forward_layout)
def _convolution(
    x: Tensor, w: Tensor, bias: Optional, stride: Ints, padding: Ints, dilation: Ints,
    transposed: bool, output_padding: Ints, groups: int, *hints: bool, context: str,
) -> ConvArgs:  # fmt: skip
    geometry = Geometry(stride, padding, dilation, transposed, output_padding, groups)
    return ConvArgs(x, w, bias, geometry, context)


@CONVOLUTION_BACKWARD.aten("convolution_backward", context=composites.backward_layout)
def _convolution_backward(
    grad: Tensor, x: Tensor, w: Tensor, bias_sizes: Ints | None, stride: Ints, padding: Ints,
    dilation: Ints, transposed: bool, output_padding: Ints, groups: int, wanted: Sequence[bool],
    *, context: str,
) -> ConvGradArgs:  # fmt: skip
    geometry = Geometry(stride, padding, dilation, transposed, output_padding, groups)
    return ConvGradArgs(grad, x, w, geometry, wanted, context)


def _of_vendor(x: Tensor, w: Tensor, bias: Optional, geometry: Geometry) -> ConvArgs:
    require(x.dim() > 3, "the vendor's entry points take 4 or 5 dimensions")
    return ConvArgs(x, w, bias, geometry)


@_forward("cudnn_convolution_add_relu", "miopen_convolution_add_relu")
def _add_relu(
    x: Tensor, w: Tensor, residual: Optional, alpha: Number | None, bias: Optional,
    stride: Ints, padding: Ints, dilation: Ints, groups: int,
) -> ConvArgs:  # fmt: skip
    args = _of_vendor(x, w, bias, Geometry(stride, padding, dilation, False, (0,), groups))
    return args._replace(residual=residual, alpha=1 if alpha is None else alpha, activation="relu")


@_forward("cudnn_convolution_relu", "miopen_convolution_relu")
def _relu(
    x: Tensor, w: Tensor, bias: Optional, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> ConvArgs:
    return _add_relu(x, w, None, None, bias, stride, padding, dilation, groups)


@_forward("miopen_convolution", "miopen_depthwise_convolution")
def _miopen(
    x: Tensor, w: Tensor, bias: Optional, padding: Ints, stride: Ints, dilation: Ints,
    groups: int, *hints: bool,
) -> ConvArgs:  # fmt: skip
    return _of_vendor(x, w, bias, Geometry(stride, padding, dilation, False, (0,), groups))


@_forward("miopen_convolution_transpose")
def _miopen_transpose(
    x: Tensor, w: Tensor, bias: Optional, padding: Ints, output_padding: Ints, stride: Ints,
    dilation: Ints, groups: int, *hints: bool,
) -> ConvArgs:  # fmt: skip
    return _of_vendor(x, w, bias, Geometry(stride, padding, dilation, True, output_padding, groups))


def install(active: Settings, ours: bool) -> None:
    if ours or active.keep_channels_last:
        hooks.install(CONVOLUTION, CONVOLUTION_BACKWARD)
    if active.keep_channels_last:
        composites.install()
