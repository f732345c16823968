"""Interpolation, which is its own backward pass. There `x` is the output's gradient, and
`input_shape` is given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stridewise.core.dtypes import to_fp32
from stridewise.core.errors import require, require_valid
from stridewise.device.arch import Arch
from stridewise.ops.gather.calls import call_of, require_image, result_like
from stridewise.ops.gather.problem import CUBIC, LINEAR, Map
from stridewise.ops.resample.family import family
from stridewise.runtime.dispatch.autograd import Differentiable, Run
from stridewise.runtime.dispatch.operator import Call
from stridewise.runtime.launch.plan import Outputs

RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}

_LONGEST = 1 << 22  # positions that fp32 still tells apart, halves included


class InterpolateArgs(NamedTuple):
    x: Tensor
    mode: str
    sizes: Sequence[int]
    align_corners: bool
    scales: Sequence[float]  # the factor that was asked for along each dimension, or 0
    channels_last: bool = False  # the result's layout
    input_shape: Sequence[int] | None = None


def aten_name(mode: str) -> str:
    return f"upsample_{mode}{RANKS[mode]}d"


class Interpolate(Differentiable[InterpolateArgs, InterpolateArgs]):
    family = family
    inputs = ("x",)
    switches = staticmethod(torch.are_deterministic_algorithms_enabled)

    def describe(self, args: InterpolateArgs, arch: Arch) -> Call:
        x, rank, backward = args.x, RANKS[args.mode], args.input_shape is not None
        input_shape = x.shape if args.input_shape is None else args.input_shape
        require_image(x, input_shape, (rank + 2,))
        scaled = (*input_shape[:2], *args.sizes)
        fits = len(scaled) == x.dim() and min(scaled) > 0 and (not backward or x.shape == scaled)
        require_valid(fits, "the sizes do not fit the tensor's shape")
        each = zip(input_shape[2:], args.sizes, args.scales, strict=True)
        maps = [_map(args, inputs, outputs, factor) for inputs, outputs, factor in each]
        y = result_like(x, input_shape if backward else scaled, args.channels_last)
        return call_of(family, f"upsample_{args.mode}", x, y, maps, backward)

    def save(self, args: InterpolateArgs, outputs: Outputs) -> InterpolateArgs:
        return args._replace(x=None, input_shape=args.x.shape)  # type: ignore[arg-type]

    def backward(
        self, saved: InterpolateArgs, grad: Tensor, wanted: Sequence[bool], run: Run
    ) -> Outputs:
        return run(self, saved._replace(x=grad))

    def fallback(self, args: InterpolateArgs) -> Outputs:
        name, scales = aten_name(args.mode), [scale or None for scale in args.scales]
        shape = [] if args.input_shape is None else [args.input_shape]
        op = getattr(torch.ops.aten, name + "_backward" * len(shape)).default
        return [op(args.x, args.sizes, *shape, args.align_corners, *scales)]


INTERPOLATE = Interpolate(InterpolateArgs)


def _map(args: InterpolateArgs, inputs: int, outputs: int, factor: float) -> Map:
    require(max(inputs, outputs) < _LONGEST, "fp32 cannot tell the positions apart")
    if args.align_corners:
        scale, centre = (inputs - 1) / (outputs - 1) if outputs > 1 else 0.0, 0.0
    else:
        scale, centre = 1 / factor if factor > 0 else inputs / outputs, 0.5
        fits = 1 / _LONGEST < scale <= (inputs + 0.25) / (outputs - 0.5)
        require(fits, "the scale is not that of the sizes")
    if inputs == outputs:
        require(
            scale == 1 or inputs == 1, "stock ignores a scale that changes no size, but not always"
        )
        return Map()
    return Map(CUBIC if args.mode == "bicubic" else LINEAR, scale=to_fp32(scale), centre=centre)
