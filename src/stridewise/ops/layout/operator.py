"""Padding and nearest upsampling.

Each operator is its own backward pass. There `x` is the output's gradient, and `input_shape` is
given. Only that pass has a fallback: a forward pass that is not ours stays with stock's own node.
Without `channels_last`, the result is laid out as stock's on a GPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import isfinite, prod
from typing import NamedTuple

import torch
from torch import Tensor

from stridewise.core.dtypes import to_fp32
from stridewise.core.errors import require, require_valid
from stridewise.core.tensors import Output, require_float, view_of
from stridewise.core.view import dense_strides
from stridewise.device.arch import Arch
from stridewise.ops.common.layouts import suggests_channels_last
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
from stridewise.runtime.dispatch.autograd import Differentiable, Run
from stridewise.runtime.dispatch.operator import A, Call, Task
from stridewise.runtime.launch.plan import Outputs

Ints = Sequence[int]

PADDINGS = {"constant": "constant_pad", "reflect": "reflection_pad", "replicate": "replication_pad"}
UPSAMPLINGS = {False: "upsample_nearest", True: "_upsample_nearest_exact"}  # by `exact`

_LONGEST_SCALED = 1 << 22  # positions that fp32 still tells apart, halves included
_MAX_DIMENSIONS = 8


class PadArgs(NamedTuple):
    x: Tensor
    pads: Ints
    mode: str
    value: float = 0.0
    input_shape: Ints | None = None
    channels_last: bool = False


class UpsampleArgs(NamedTuple):
    x: Tensor
    sizes: Ints
    scales: Sequence[float | None]  # the factor that was asked for, if any, of each dimension
    exact: bool
    input_shape: Ints | None = None
    channels_last: bool = False


class _Remap(Differentiable[A, A]):
    family = family
    inputs = ("x",)

    def save(self, args: A, outputs: Outputs) -> A:
        return args._replace(x=None, input_shape=args[0].shape)

    def backward(self, saved: A, grad: Tensor, wanted: Sequence[bool], run: Run) -> Outputs:
        return run(self, saved._replace(x=grad))


class Pad(_Remap[PadArgs]):
    def describe(self, args: PadArgs, arch: Arch) -> Call:
        x, pads, op = args.x, _forward_pads(args), PADDINGS[args.mode]
        fits = len(pads) % 2 == 0 and len(pads) <= 2 * x.dim() <= 2 * _MAX_DIMENSIONS
        _require(x, fits and max(map(abs, pads), default=0) < INDEX_LIMIT // 2)
        pairs = [(0, 0)] * (x.dim() - len(pads) // 2) + list(
            zip(pads[::2], pads[1::2], strict=True)
        )[::-1]
        kind = {"constant": CONSTANT, "reflect": REFLECT, "replicate": REPLICATE}[args.mode]
        maps = [Map(kind, before) if before or after else Map() for before, after in pairs]
        if kind != CONSTANT:
            return _call(op, x, _edge_result(args, pairs), maps, args.input_shape is not None)
        require(not isinstance(args.value, complex), "the value is complex")
        fill = float(args.value) if args.input_shape is None else 0.0
        shape = [n + before + after for n, (before, after) in zip(x.shape, pairs, strict=True)]
        cropped = [n + min(a, 0) + min(b, 0) for n, (a, b) in zip(x.shape, pairs, strict=True)]
        _require(x, not (isfinite(fill) and abs(fill) > torch.finfo(x.dtype).max), cropped)
        strides = dense_strides(shape, args.channels_last or suggests_channels_last(x))
        if max(pads, default=0) <= 0 and not args.channels_last:  # stock clones the cropped view
            strides = torch.empty_like(x.as_strided(shape, x.stride()), device="meta").stride()
        return _call(op, x, Output(shape, x.dtype, strides), maps, fill=fill)

    def fallback(self, args: PadArgs) -> Outputs:
        x, pads = args.x, _forward_pads(args)
        if args.mode == "constant":
            return [torch.constant_pad_nd(x, pads)]
        backward = getattr(torch.ops.aten, f"{PADDINGS[args.mode]}{len(pads) // 2}d_backward")
        like = torch.empty((), dtype=x.dtype, device=x.device).expand(args.input_shape or ())
        return [backward(x, like, pads)]


class Upsample(_Remap[UpsampleArgs]):
    def describe(self, args: UpsampleArgs, arch: Arch) -> Call:
        x, sizes, backward = args.x, args.sizes, args.input_shape is not None
        input_shape = x.shape if args.input_shape is None else args.input_shape
        fits = len(sizes) == len(args.scales) == len(input_shape) - 2 == x.dim() - 2
        _require(x, fits, input_shape, sizes)
        scaled = (*input_shape[:2], *sizes)
        _require(x, not backward or x.shape == scaled)
        maps = []
        for inputs, outputs, factor in zip(input_shape[2:], sizes, args.scales, strict=True):
            require(max(inputs, outputs) < _LONGEST_SCALED, "fp32 cannot tell the positions apart")
            fits = not factor or (factor > 0 and abs(inputs * factor - outputs) <= 1)
            require(fits, "the scale is not that of the sizes")
            scale = to_fp32(1 / factor if factor else inputs / outputs)
            require(
                inputs != outputs or scale == 1,
                "stock ignores a scale that changes no size, but not at every rank",
            )
            along = Map(NEAREST, 0, scale, 0.5 * args.exact) if inputs != outputs else Map()
            copies = _max_copies(along, inputs, outputs) if backward else 1
            maps.append(along._replace(max_copies=copies))
        shape = input_shape if backward else scaled
        last = args.channels_last or (suggests_channels_last(x) and (not backward or x.dim() == 4))
        result = Output(shape, x.dtype, dense_strides(shape, last))
        return _call(UPSAMPLINGS[False], x, result, maps, backward)

    def fallback(self, args: UpsampleArgs) -> Outputs:
        backward = getattr(torch.ops.aten, f"{UPSAMPLINGS[args.exact]}{len(args.sizes)}d_backward")
        return [backward(args.x, args.sizes, args.input_shape, *args.scales)]


PAD, UPSAMPLE = Pad(PadArgs), Upsample(UpsampleArgs)


def _forward_pads(args: PadArgs) -> Ints:
    """The backward pass of a constant padding is the forward pass of the opposite one."""
    crops = args.mode == "constant" and args.input_shape is not None
    return [-pad for pad in args.pads] if crops else args.pads


def _edge_result(args: PadArgs, pairs: Sequence[tuple[int, int]]) -> Output:
    x, rank, backward = args.x, len(args.pads) // 2, args.input_shape is not None
    sizes = x.shape if args.input_shape is None else args.input_shape
    _require(x, len(sizes) == x.dim() and x.dim() - rank in (1, 2), sizes)
    require(min(args.pads) >= 0, "a padding is negative")
    padded = [n + sum(pair) for n, pair in zip(sizes, pairs, strict=True)]
    fits = args.mode != "reflect" or all(max(p) < n for n, p in zip(sizes, pairs, strict=True))
    _require(x, fits and (not backward or list(x.shape) == padded))
    shape = sizes if backward else padded
    last = args.channels_last or (
        x.is_cpu and 1 < rank == x.dim() - 2 and suggests_channels_last(x)
    )
    return Output(shape, x.dtype, dense_strides(shape, last))


def _call(
    op: str, x: Tensor, y: Output, maps: Sequence[Map], backward: bool = False, fill: float = 0.0
) -> Call:
    maps = (*[Map()] * (len(y.shape) - len(maps)), *maps)
    problem = simplified(Problem(op, (view_of(x, SOURCE), y.view(RESULT)), maps, backward, fill))
    sizes = problem.operands[RESULT].shape
    positions = prod(sizes) // sizes[carried_dim(problem)]
    fits = max(positions, *sizes, *x.shape) < INDEX_LIMIT // 2 and prod(sizes) < 1 << 38
    require(fits, "the positions do not fit in 32 bits")
    return Call([y], [Task(family, problem, {SOURCE: x, RESULT: y})])


def _require(x: Tensor, valid: bool, *shapes: Ints) -> None:
    require_float(x)
    require_valid(valid, "they do not fit the tensor's shape")
    require(
        min([n for shape in (x.shape, *shapes) for n in shape], default=0) > 0, "a tensor is empty"
    )


def _max_copies(along: Map, inputs: int, outputs: int) -> int:
    with settings.passing_on():
        return int(table(along, inputs, outputs, torch.device("cpu")).bincount().max())
