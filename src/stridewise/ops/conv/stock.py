"""A problem as a call of PyTorch's own ops."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from stridewise.core.family import Trial
from stridewise.core.view import dense_strides
from stridewise.ops.common.activations import finish
from stridewise.ops.conv.problem import BIAS, BIAS_GRAD, FORWARD, INPUT_GRAD, ConvProblem


def as_allocated(tensor: Tensor, channels_last: bool) -> Tensor:
    """A dense tensor, with the strides that PyTorch would give its dimensions of size 1."""
    wanted = dense_strides(tensor.shape, channels_last)
    sizes = zip(tensor.shape, tensor.stride(), wanted, strict=True)
    dense = all(n == 1 or have == want for n, have, want in sizes)
    return tensor.as_strided(tensor.shape, wanted) if dense else tensor


def add_bias(y: Tensor, bias: Tensor) -> Tensor:
    """An epilogue's bias: a value for each channel, or a row of the bias and the scale."""
    shape = (-1, *[1] * (y.dim() - 2))
    if bias.dim() == 1:
        return y + bias.view(shape)
    return torch.addcmul(bias[:, 0].view(shape), y, bias[:, 1].view(shape)).to(y.dtype)


def vendor_call(problem: ConvProblem, trial: Trial) -> Callable[[], object] | None:
    if problem.direction == BIAS_GRAD or problem.moments:
        return None
    last = 1 in (problem.x.strides[1], problem.y.strides[1])
    x, w, y = (as_allocated(t, last) for t in trial.operands[:BIAS] if t is not None)
    bias, residual = trial.operands[BIAS:]
    epilogue = problem.epilogue
    settings = (problem.stride, problem.padding, problem.dilation)
    geometry = (*settings, False, [0] * len(problem.stride), problem.groups)
    mask = [problem.direction == INPUT_GRAD, problem.direction != INPUT_GRAD, False]

    def call() -> object:
        if problem.direction == FORWARD:
            result = torch.convolution(x, w, None, *geometry)
        else:
            result = torch.ops.aten.convolution_backward(y, x, w, None, *geometry, mask)[mask[1]]
        if bias is not None:
            result = add_bias(result, bias)
        return finish(result, residual, float(epilogue.alpha), epilogue.activation, epilogue.slope)

    return call
