"""The elementwise operators that only a fused block calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stridewise.device.arch import Arch
from stridewise.ops.common.activations import ACTIVATIONS
from stridewise.ops.pointwise.family import family
from stridewise.ops.pointwise.operator import CAT, ELEMENTWISE, CatArgs, ElementwiseArgs
from stridewise.runtime.dispatch.autograd import Differentiable, Run
from stridewise.runtime.dispatch.operator import Call
from stridewise.runtime.launch.plan import Outputs


class GatedArgs(NamedTuple):
    """x * activation(gate), of one shape."""

    x: Tensor
    gate: Tensor
    activation: str
    slope: float


class JoinArgs(NamedTuple):
    first: Tensor
    second: Tensor
    dim: int


class _Cut(NamedTuple):
    dim: int
    sizes: tuple[int, int]


class Gated(Differentiable[GatedArgs, GatedArgs]):
    family = family
    inputs = ("x", "gate")

    def describe(self, args: GatedArgs, arch: Arch) -> Call:
        given = ElementwiseArgs([args.gate, args.x], args.activation, None, args.slope, True, True)
        return ELEMENTWISE.describe(given, arch)

    def fallback(self, args: GatedArgs) -> Outputs:
        return [args.x * ACTIVATIONS[args.activation].forward(args.gate, args.slope)]

    def save(self, args: GatedArgs, outputs: Outputs) -> GatedArgs:
        return args

    def backward(self, saved: GatedArgs, grad: Tensor, wanted: Sequence[bool], run: Run) -> Outputs:
        (of_x, of_gate), backward = wanted, ACTIVATIONS[saved.activation].backward
        (dx,) = run(self, saved._replace(x=grad)) if of_x else [None]
        return dx, backward(grad * saved.x, saved.gate, saved.slope) if of_gate else None


class Join(Differentiable[JoinArgs, _Cut]):
    """A `cat` of two tensors in any layouts, into channels-last."""

    family = family
    inputs = ("first", "second")

    def describe(self, args: JoinArgs, arch: Arch) -> Call:
        return CAT.describe(CatArgs([args.first, args.second], args.dim, True), arch)

    def fallback(self, args: JoinArgs) -> Outputs:
        return [torch.cat([args.first, args.second], args.dim)]

    def save(self, args: JoinArgs, outputs: Outputs) -> _Cut:
        return _Cut(args.dim, (args.first.shape[args.dim], args.second.shape[args.dim]))

    def backward(self, saved: _Cut, grad: Tensor, wanted: Sequence[bool], run: Run) -> Outputs:
        return torch.split(grad, list(saved.sizes), saved.dim)


GATED, JOIN = Gated(GatedArgs), Join(JoinArgs)
