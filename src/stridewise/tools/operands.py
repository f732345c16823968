"""Runs a benchmark case through PyTorch, on whichever kernels are switched on."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stridewise.ops.conv.stock import as_allocated
from stridewise.tools.cases import ConvCase


def stock_call(
    case: ConvCase, layout: str, which: str, operands: Sequence[Tensor | None]
) -> Callable[[], Tensor]:
    """One pass of the case. `operands` start with the x, w and y of the case's problem."""
    x, w, y = (as_allocated(t, layout == "last") for t in operands[:3] if t is not None)
    source, grad = (y, x) if case.transposed else (x, y)
    settings = case[4:]
    if which == "fwd":
        return lambda: torch.convolution(source, w, None, *settings)
    wanted = ("dgrad", "wgrad").index(which)
    mask = [i == wanted for i in range(3)]
    backward = torch.ops.aten.convolution_backward.default
    return lambda: backward(grad, source, w, None, *settings, mask)[wanted]
