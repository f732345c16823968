"""Checks a padding's or an upsampling's arguments, and lays out its result.

In the forward pass `x` is the op's input. In the backward pass it is the output's gradient, and
`shape` is the input's. With `keep` the result is channels-last, and otherwise as stock lays it out
on a GPU.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from math import isfinite, prod
from typing import Any

import torch
from torch import Tensor

from stridewise.core.errors import Unsupported
from stridewise.core.tensors import DTYPE_NAMES, looks_channels_last, require_float, view_of
from stridewise.core.view import dense_strides, make_view
from stridewise.ops.common.walks import INDEX_LIMIT
from stridewise.ops.layout.family import family
from stridewise.ops.layout.problem import (
    CONSTANT,
    NEAREST,
    REFLECT,
    REPLICATE,
    RESULT,
    SOURCE,
    Map,
    Problem,
    simplified,
)
from stridewise.ops.layout.reference import table
from stridewise.ops.layout.remap import carried_dim
from stridewise.runtime import settings
from stridewise.runtime.dispatch.calls import Call
from stridewise.runtime.launch.plan import Result

Ints = Sequence[int]

_LONGEST_SCALED = 1 << 22  # positions that fp32 still tells apart, halves included
_MAX_DIMENSIONS = 8


def _call(
    op: str,
    x: Tensor,
    shape: Ints,
    strides: Ints,
    maps: Sequence[Map],
    backward: bool = False,
    fill: float = 0.0,
) -> Call:
    views = view_of(x, SOURCE), make_view(RESULT, DTYPE_NAMES[x.dtype], shape, strides)
    maps = (*[Map()] * (len(shape) - len(maps)), *maps)
    problem = simplified(Problem(op, views, maps, backward, fill))
    sizes = problem.operands[RESULT].shape
    positions = prod(sizes) // sizes[carried_dim(problem)]
    if max(positions, *sizes, *x.shape) >= INDEX_LIMIT // 2 or prod(sizes) >= 1 << 38:
        raise Unsupported("the positions do not fit in 32 bits")
    return Call(family, problem, [Result(tuple(shape), tuple(strides), x.dtype, RESULT)])


def _require(x: Tensor, valid: bool, *shapes: Ints) -> None:
    require_float(x)
    if not valid:
        raise Unsupported("invalid arguments: they do not fit the tensor's shape")
    if min([n for shape in (x.shape, *shapes) for n in shape], default=0) < 1:
        raise Unsupported("a tensor is empty")


def _pairs(x: Tensor, pads: Ints) -> list[tuple[int, int]]:
    """The padding before and after each dimension."""
    fits = len(pads) % 2 == 0 and len(pads) <= 2 * x.dim() <= 2 * _MAX_DIMENSIONS
    _require(x, fits and max(map(abs, pads), default=0) < INDEX_LIMIT // 2)
    listed = list(zip(pads[::2], pads[1::2], strict=True))
    return [(0, 0)] * (x.dim() - len(listed)) + listed[::-1]


def _suggests_last(x: Tensor) -> bool:
    return x.dim() in (4, 5) and looks_channels_last(x)


def constant_pad(x: Tensor, pads: Ints, value: str, keep: bool) -> Call:
    """`value` is the fill in hexadecimal, which tells -0.0 from 0.0 and equals itself as NaN."""
    pairs, fill = _pairs(x, pads), float.fromhex(value)
    shape = [n + before + after for n, (before, after) in zip(x.shape, pairs, strict=True)]
    cropped = [n + min(a, 0) + min(b, 0) for n, (a, b) in zip(x.shape, pairs, strict=True)]
    _require(x, not (isfinite(fill) and abs(fill) > torch.finfo(x.dtype).max), cropped)
    strides = dense_strides(shape, keep or _suggests_last(x))
    if max(pads, default=0) <= 0 and not keep:  # stock clones the cropped view
        strides = torch.empty_like(x.as_strided(shape, x.stride()), device="meta").stride()
    maps = [Map(CONSTANT, pair[0]) if any(pair) else Map() for pair in pairs]
    return _call("constant_pad", x, shape, strides, maps, fill=fill)


def edge_pad(
    x: Tensor, reflects: bool, rank: int, pads: Ints, shape: Ints | None, keep: bool
) -> Call:
    """Pads the last `rank` dimensions by reflection, or else by replication."""
    pairs, sizes = _pairs(x, pads), x.shape if shape is None else shape
    _require(x, len(pads) == 2 * rank and len(sizes) == x.dim() and x.dim() - rank in (1, 2), sizes)
    if min(pads) < 0:
        raise Unsupported("a padding is negative")
    padded = [n + sum(pair) for n, pair in zip(sizes, pairs, strict=True)]
    fits = not reflects or all(max(pair) < n for n, pair in zip(sizes, pairs, strict=True))
    _require(x, fits and (shape is None or list(x.shape) == padded))
    kind, op = (REFLECT, "reflection_pad") if reflects else (REPLICATE, "replication_pad")
    maps = [Map(kind, pair[0]) if any(pair) else Map() for pair in pairs]
    result_shape = padded if shape is None else shape
    last = keep or (x.is_cpu and 1 < rank == x.dim() - 2 and _suggests_last(x))  # as stock's
    return _call(op, x, result_shape, dense_strides(result_shape, last), maps, shape is not None)


def _fp32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


def _max_copies(along: Map, inputs: int, outputs: int) -> int:
    copied = table(along, inputs, outputs, torch.device("cpu"))
    with settings.passing_on():
        return int(copied.bincount().max())


def nearest(
    x: Tensor, exact: bool, sizes: Ints, scales: Sequence[Any], shape: Ints | None, keep: bool
) -> Call:
    """Upsamples to `sizes`. `scales` has the requested factor for each dimension, or None."""
    input_shape = x.shape if shape is None else shape
    _require(
        x, len(sizes) == len(scales) == len(input_shape) - 2 == x.dim() - 2, input_shape, sizes
    )
    scaled = (*input_shape[:2], *sizes)
    _require(x, shape is None or tuple(x.shape) == scaled)
    maps = []
    for inputs, outputs, factor in zip(input_shape[2:], sizes, scales, strict=True):
        if max(inputs, outputs) >= _LONGEST_SCALED:
            raise Unsupported("fp32 cannot tell the positions apart")
        if factor and not (factor > 0 and abs(inputs * factor - outputs) <= 1):
            raise Unsupported("the scale is not that of the sizes")
        scale = _fp32(1 / factor if factor else inputs / outputs)
        if inputs == outputs and scale != 1:
            raise Unsupported("stock ignores a scale that changes no size, but not at every rank")
        along = Map(NEAREST, 0, scale, 0.5 * exact) if inputs != outputs else Map()
        maps.append(
            along
            if shape is None
            else along._replace(max_copies=_max_copies(along, inputs, outputs))
        )
    result_shape = scaled if shape is None else shape
    last = keep or (_suggests_last(x) and (shape is None or x.dim() == 4))
    return _call(
        "upsample_nearest",
        x,
        result_shape,
        dense_strides(result_shape, last),
        maps,
        shape is not None,
    )
