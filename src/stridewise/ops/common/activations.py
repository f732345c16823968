"""The activations that an epilogue can fuse. `epilogue_kernel.py` has their device code."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.ops.common.epilogue import LEAKY_SLOPE

_aten = torch.ops.aten


class Activation(NamedTuple):
    """Each function's last argument is the slope, which only a leaky ReLU reads."""

    forward: Callable[[Tensor, float], Tensor]
    # From the output's gradient and the input. It can be differentiated in its turn.
    backward: Callable[[Tensor, Tensor, float], Tensor]
    # From the output's gradient and the output, if that is enough.
    from_output: Callable[[Tensor, Tensor, float], Tensor] | None = None
    kinks: tuple[float, ...] = ()  # the inputs at which the derivative jumps
    # How a program calls it: PyTorch's function, if it has another name, and that function's
    # arguments after the input, each with the value that it must have.
    function: str = ""
    options: tuple[tuple[str, object], ...] = (("inplace", ...),)


def _silu_backward(grad: Tensor, x: Tensor, _: float) -> Tensor:
    """ATen's kernel rounds only once, but has no derivative. Autograd makes the same choice."""
    if not torch.is_grad_enabled():
        return cast("Tensor", _aten.silu_backward(grad, x))
    gate = x.sigmoid()
    return grad * gate * (1 + x * (1 - gate))


ACTIVATIONS = {
    "relu": Activation(
        lambda x, _: F.relu(x),
        lambda grad, x, _: _aten.threshold_backward(grad, x, 0),
        lambda grad, y, _: _aten.threshold_backward(grad, y, 0),
        kinks=(0,),
    ),
    "leaky_relu": Activation(
        F.leaky_relu,
        lambda grad, x, slope: _aten.leaky_relu_backward(grad, x, slope, False),
        lambda grad, y, slope: _aten.leaky_relu_backward(grad, y, slope, True),
        kinks=(0,),
        options=(("negative_slope", ...), ("inplace", ...)),
    ),
    "relu6": Activation(
        lambda x, _: F.relu6(x),
        lambda grad, x, _: _aten.hardtanh_backward(grad, x, 0, 6),
        kinks=(0, 6),
    ),
    "elu": Activation(
        lambda x, _: F.elu(x),
        lambda grad, x, _: _aten.elu_backward(grad, 1, 1, 1, False, x),
        options=(("alpha", 1.0), ("inplace", ...)),
    ),
    "sigmoid": Activation(
        lambda x, _: x.sigmoid(),
        lambda grad, x, _: _aten.sigmoid_backward(grad, x.sigmoid()),
        lambda grad, y, _: _aten.sigmoid_backward(grad, y),
    ),
    "silu": Activation(lambda x, _: F.silu(x), _silu_backward),
    "hardswish": Activation(
        lambda x, _: F.hardswish(x),
        lambda grad, x, _: _aten.hardswish_backward(grad, x),
        kinks=(-3, 3),
    ),
    "gelu": Activation(
        lambda x, _: F.gelu(x),
        lambda grad, x, _: _aten.gelu_backward(grad, x),
        options=(("approximate", "none"),),
    ),
    "gelu_tanh": Activation(
        lambda x, _: F.gelu(x, approximate="tanh"),
        lambda grad, x, _: _aten.gelu_backward(grad, x, approximate="tanh"),
        function="gelu",
        options=(("approximate", "tanh"),),
    ),
}


def finish(
    y: Tensor,
    residual: Tensor | None = None,
    alpha: float | Tensor = 1.0,
    activation: str | None = None,
    slope: float = LEAKY_SLOPE,
) -> Tensor:
    """An epilogue after its bias, in PyTorch's own ops."""
    if residual is not None and isinstance(alpha, Tensor):
        y = y + alpha * residual
    elif residual is not None:
        y = torch.add(y, residual, alpha=cast("float", alpha))
    return ACTIVATIONS[activation].forward(y, slope) if activation else y


def fuses_in_training(activation: str | None, slope: float) -> bool:
    """Whether a backward pass can do without the activation's input, which a fused kernel loses."""
    return activation is None or (ACTIVATIONS[activation].from_output is not None and slope >= 0)
