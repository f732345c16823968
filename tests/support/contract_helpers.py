"""Checks of stock's behaviour that several families share."""

import pytest
import torch
from helpers import assert_right, exact

import stridewise


def check_stocks_error(call, errors=RuntimeError, **settings):
    """The call raises one of `errors` on stock, and the same error under these settings."""
    with pytest.raises(errors) as stock:
        call()
    with stridewise.enabled(**settings), pytest.raises(stock.type) as ours:
        call()
    assert str(ours.value) == str(stock.value), (ours.value, stock.value)


def check_double_backward(function, x):
    """With `keep_channels_last`, a second derivative agrees with PyTorch's in float64."""

    def second(x):
        x = x.detach().requires_grad_()
        (first,) = torch.autograd.grad(function(x).pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    with stridewise.enabled(backend="triton", keep_channels_last=True):
        result = second(x)
    assert_right(result, second(exact(x)))
