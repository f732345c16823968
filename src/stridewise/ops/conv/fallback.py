"""Stock's convolutions, for a geometry that may pad the two ends of an axis differently."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from stridewise.ops.conv.geometry import Geometry


def _evened(x: Tensor, geometry: Geometry) -> tuple[Tensor, Geometry, list[int]]:
    """For stock, which pads both ends alike: its input, its geometry, and what is left to pad.

    A transposed convolution's padding crops its output, which happens afterwards.
    """
    if geometry.padding_after is None:
        return x, geometry, []
    pairs = list(zip(geometry.padding, geometry.padding_after, strict=True))
    rest = [side - min(pair) for pair in pairs[::-1] for side in pair]
    even = geometry._replace(padding=[min(pair) for pair in pairs])
    return x if geometry.transposed else pad(x, rest), even, rest


def stock_convolution(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    x, even, rest = _evened(x, geometry)
    y = torch.convolution(x, w, bias, *even.for_aten())
    return pad(y, [-side for side in rest]) if rest and geometry.transposed else y


def stock_backward(
    grad: Tensor, x: Tensor, w: Tensor, geometry: Geometry, wanted: Sequence[bool]
) -> list[Tensor | None]:
    x, even, rest = _evened(x, geometry)
    grad = pad(grad, rest) if rest and geometry.transposed else grad
    backward = torch.ops.aten.convolution_backward
    dx, dw, db = backward(grad, x, w, grad.shape[1:2], *even.for_aten(), wanted)
    if rest and wanted[0] and not geometry.transposed:
        dx = pad(dx, [-side for side in rest])
    return [g if is_wanted else None for g, is_wanted in zip((dx, dw, db), wanted, strict=True)]
