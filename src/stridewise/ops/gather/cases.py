"""What the cases of pooling and of interpolation share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stridewise.ops.common.case import Device, Step, TimedPass, backward_step, operand

Forward = Callable[[Tensor], Tensor]


def operands(
    forward: Forward, shape: Sequence[int], layout: str, dtype: str, device: Device
) -> list[Tensor]:
    """The input, and a gradient of the output."""
    output = forward(torch.empty(tuple(shape), device="meta")).shape
    return [operand(each, layout, dtype, device) for each in (shape, output)]


def timed_pass(forward: Forward, x: Tensor, grad: Tensor, which: str) -> TimedPass:
    """The floor moves the input and the output once in each direction, and no indices."""

    def step_of(function: Forward, x: Tensor = x, grad: Tensor = grad) -> Step:
        leaf = x.detach().requires_grad_()
        if which == "bwd":
            return backward_step(lambda: function(leaf), [leaf], grad)
        if which == "train":
            return lambda: torch.autograd.grad(function(leaf), leaf, grad)
        return lambda: [function(x)]

    return TimedPass(
        step_of(forward),
        nbytes=(x.nbytes + grad.nbytes) * (1 + (which == "train")),
        exact=lambda: step_of(forward, x.double(), grad.double())(),
        compiled=lambda compiler: step_of(compiler(forward)),
    )
