"""Pooling, which is its own backward pass. There `x` is the output's gradient, and `input_shape`
is given."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from stridewise.core.errors import require, require_valid
from stridewise.core.tensors import Output
from stridewise.device.arch import Arch
from stridewise.ops.common.walks import INDEX_LIMIT
from stridewise.ops.gather.calls import call_of, require_image, result_like
from stridewise.ops.gather.problem import ADAPTIVE, WINDOW, Map
from stridewise.ops.pool.family import family
from stridewise.runtime.dispatch.autograd import Differentiable, Run
from stridewise.runtime.dispatch.operator import Call, Planner
from stridewise.runtime.launch.plan import Outputs

Ints = Sequence[int]


class Window(NamedTuple):
    """As ATen takes it: one number may stand for every axis, and no stride for the size."""

    size: Ints
    stride: Ints = ()
    padding: Ints = (0,)
    dilation: Ints = (1,)
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None


NO_WINDOW = Window(())


class PoolArgs(NamedTuple):
    x: Tensor
    rank: int
    maximum: bool
    window: Window  # `NO_WINDOW` if it is adaptive
    output_size: Ints = ()  # of an adaptive one
    channels_last: bool = False  # the result's layout
    gives_indices: bool = False
    input_shape: Ints | None = None
    indices: Tensor | None = None
    at_any_size: bool = False  # whether `auto` takes it however small, since stock loses its layout

    @property
    def op(self) -> str:
        return name_of(self.maximum, not self.window.size)


def name_of(maximum: bool, adaptive: bool) -> str:
    return f"{'adaptive_' * adaptive}{'max' if maximum else 'avg'}_pool"


def aten_name(maximum: bool, adaptive: bool, rank: int) -> str:
    """Of the backend op."""
    if adaptive:
        return f"adaptive_max_pool{rank}d" if maximum else f"_adaptive_avg_pool{rank}d"
    return f"max_pool{rank}d_with_indices" if maximum else f"avg_pool{rank}d"


class Pool(Differentiable[PoolArgs, PoolArgs]):
    family = family
    inputs = ("x",)
    switches = staticmethod(torch.are_deterministic_algorithms_enabled)

    def describe(self, args: PoolArgs, arch: Arch) -> Call:
        x, rank, window, backward = args.x, args.rank, args.window, args.input_shape is not None
        input_shape = x.shape if args.input_shape is None else args.input_shape
        require_image(x, input_shape, (rank + 1, rank + 2))
        sizes = input_shape[-rank:]
        require(prod(sizes) < INDEX_LIMIT or not args.maximum, "an index does not fit in 32 bits")
        maps, outputs = maps_of(args, sizes)
        maps = [
            _simplest(along._replace(pitch=prod(sizes[i + 1 :]) * args.maximum), n, m)
            for i, (along, n, m) in enumerate(zip(maps, sizes, outputs, strict=True))
        ]
        pooled = (*input_shape[:-rank], *outputs)
        require_valid(not backward or x.shape == pooled, "the gradient has the wrong shape")
        y = result_like(x, input_shape if backward else pooled, args.channels_last)
        indices: Tensor | Output | None = None
        if backward and args.maximum:
            given = indices = args.indices
            fits = given is not None and (given.shape, given.device) == (x.shape, x.device)
            require_valid(fits and given.dtype == torch.int64, "the indices do not fit")  # type: ignore[union-attr]
        elif args.gives_indices:
            indices = Output(y.shape, torch.int64, y.strides)
        divisor = float(window.divisor_override or 1)
        return call_of(family, args.op, x, y, maps, backward, indices, args.maximum, divisor)

    def plan(self, args: PoolArgs, planner: Planner) -> Call:
        call = self.describe(args, planner.arch)
        if args.at_any_size and planner.choice.backend == "auto":
            planner.solve(call.tasks[0], planner.choice._replace(backend="triton"))
        return call

    def save(self, args: PoolArgs, outputs: Outputs) -> PoolArgs:
        indices = outputs[1] if args.maximum else None
        return args._replace(x=None, input_shape=args.x.shape, indices=indices, gives_indices=False)  # type: ignore[arg-type]

    def backward(self, saved: PoolArgs, grad: Tensor, wanted: Sequence[bool], run: Run) -> Outputs:
        return run(self, saved._replace(x=grad))

    def fallback(self, args: PoolArgs) -> Outputs:
        x, shape, window = args.x, args.input_shape, args.window
        if shape is not None and args.indices is not None:
            zeros = x.new_zeros(*shape[:2], prod(shape[2:]))
            return [zeros.scatter_add(2, args.indices.flatten(2), x.flatten(2)).view(shape)]
        name = aten_name(args.maximum, not window.size, args.rank)
        size, stride, padding, dilation, ceil_mode, *averaging = window
        rest = (dilation, ceil_mode) if args.maximum else (ceil_mode, *averaging)
        settings = (size, stride, padding, *rest) if size else ()
        if shape is not None:
            # The input gives only a shape and a layout. In channels-last, stock can be wrong.
            backward = getattr(torch.ops.aten, f"{name}_backward")
            return [backward(x, x.new_empty(tuple(shape)), *settings)]
        results = getattr(torch.ops.aten, name)(x, *(settings or [args.output_size]))
        return results[: 1 + args.gives_indices] if args.maximum else [results]


POOL = Pool(PoolArgs)


def maps_of(args: PoolArgs, sizes: Ints) -> tuple[list[Map], list[int]]:
    """For an input of these spatial sizes: each axis's windows, and the output's sizes."""
    return _fixed(args, args.window, sizes) if args.window.size else _adaptive(args, sizes)


def _fixed(args: PoolArgs, window: Window, sizes: Ints) -> tuple[list[Map], list[int]]:
    settings = (window.size, window.stride or window.size, window.padding, window.dilation)
    fits = all(len(values) in (1, args.rank) for values in settings)
    require_valid(fits and window.divisor_override != 0, "the window is malformed")
    divides = not args.maximum and window.divisor_override is None
    maps, outputs = [], []
    for n, *each in zip(sizes, *[list(values) * args.rank for values in settings], strict=False):
        size, stride, padding, dilation = each
        along = Map(WINDOW, size, stride, padding, dilation, divides, window.count_include_pad)
        slack = n + 2 * padding - along.extent + (stride - 1) * window.ceil_mode
        fits = min(size, stride, dilation) > 0 and 0 <= padding <= size // 2 and slack >= 0
        require_valid(
            fits and (args.maximum or args.rank < 3 or n >= size), "the window does not fit"
        )
        require(max(along.extent, stride) < INDEX_LIMIT // 8, "the window does not fit in 32 bits")
        require(dilation <= n or not padding, "a window may hold nothing but padding")
        count = slack // stride + 1
        maps.append(along)
        starts_outside = window.ceil_mode and (count - 1) * stride >= n + padding
        outputs.append(count - 1 if starts_outside else count)
    return maps, outputs


def _adaptive(args: PoolArgs, sizes: Ints) -> tuple[list[Map], list[int]]:
    outputs = list(args.output_size)
    require_valid(len(outputs) == args.rank and min(outputs) >= 0, "the output's size is malformed")
    require(min(outputs) > 0, "a tensor is empty")
    fits = all((n + 1) * (m + 1) < INDEX_LIMIT for n, m in zip(sizes, outputs, strict=True))
    require(fits, "the windows' bounds do not fit in 32 bits")
    divides = not args.maximum
    return [
        Map(ADAPTIVE, divides=divides) if n % m else Map(WINDOW, n // m, n // m, divides=divides)
        for n, m in zip(sizes, outputs, strict=True)
    ], outputs


def _simplest(along: Map, inputs: int, outputs: int) -> Map:
    """An axis along which each output is its own input, and which adds nothing to an index."""
    is_same = along.kind == WINDOW and along.size == 1 and inputs == outputs
    return Map() if is_same and (inputs == 1 or not along.pitch) else along
