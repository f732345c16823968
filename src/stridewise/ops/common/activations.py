"""The activations that an epilogue can fuse. `epilogue_kernel.py` has their device code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.ops.common.epilogue import LEAKY_SLOPE

_aten = torch.ops.aten


class Activation(NamedTuple):
    """The last argument of `forward`, `backward` and `from_output` is a leaky ReLU's slope."""

    # How a program calls it: PyTorch's functions, each with a test of its arguments but `inplace`.
    calls: Mapping[str, Callable[..., bool]]
    forward: Callable[[Tensor, float], Tensor]
    # From the output's gradient and the input. It can be differentiated in its turn.
    backward: Callable[[Tensor, Tensor, float], Tensor]
    # From the output's gradient and the output, if that is enough.
    from_output: Callable[[Tensor, Tensor, float], Tensor] | None = None
    kinks: tuple[float, ...] = ()  # the inputs at which the derivative jumps


def _always(input: object) -> bool:
    return True


def _clamps_to_0_6(input: object, min_val: object = -1, max_val: object = 1) -> bool:
    return (min_val, max_val) == (0, 6)


def _silu_backward(grad: Tensor, x: Tensor, _: float) -> Tensor:
    """ATen's kernel rounds only once, but has no derivative. Autograd makes the same choice."""
    if not torch.is_grad_enabled():
        return cast("Tensor", _aten.silu_backward(grad, x))
    gate = x.sigmoid()
    return grad * gate * (1 + x * (1 - gate))


ACTIVATIONS = {
    "relu": Activation(
        {"relu": _always},
        lambda x, _: F.relu(x),
        lambda grad, x, _: _aten.threshold_backward(grad, x, 0),
        lambda grad, y, _: _aten.threshold_backward(grad, y, 0),
        kinks=(0,),
    ),
    "leaky_relu": Activation(
        {"leaky_relu": lambda input, negative_slope=0: True},
        F.leaky_relu,
        lambda grad, x, slope: _aten.leaky_relu_backward(grad, x, slope, False),
        lambda grad, y, slope: _aten.leaky_relu_backward(grad, y, slope, True),
        kinks=(0,),
    ),
    "relu6": Activation(
        {"relu6": _always, "hardtanh": _clamps_to_0_6},
        lambda x, _: F.relu6(x),
        lambda grad, x, _: _aten.hardtanh_backward(grad, x, 0, 6),
        kinks=(0, 6),
    ),
    "elu": Activation(
        {"elu": lambda input, alpha=1: alpha == 1},
        lambda x, _: F.elu(x),
        lambda grad, x, _: _aten.elu_backward(grad, 1, 1, 1, False, x),
    ),
    "sigmoid": Activation(
        {"sigmoid": _always},
        lambda x, _: x.sigmoid(),
        lambda grad, x, _: _aten.sigmoid_backward(grad, x.sigmoid()),
        lambda grad, y, _: _aten.sigmoid_backward(grad, y),
    ),
    "silu": Activation({"silu": _always}, lambda x, _: F.silu(x), _silu_backward),
    "hardswish": Activation(
        {"hardswish": _always},
        lambda x, _: F.hardswish(x),
        lambda grad, x, _: _aten.hardswish_backward(grad, x),
        kinks=(-3, 3),
    ),
    "gelu": Activation(
        {"gelu": lambda input, approximate="none": approximate == "none"},
        lambda x, _: F.gelu(x),
        lambda grad, x, _: _aten.gelu_backward(grad, x),
    ),
    "gelu_tanh": Activation(
        {"gelu": lambda input, approximate="none": approximate == "tanh"},
        lambda x, _: F.gelu(x, approximate="tanh"),
        lambda grad, x, _: _aten.gelu_backward(grad, x, approximate="tanh"),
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


def shows_its_slope(activation: str | None, slope: float) -> bool:
    """Whether its derivative is the same at its output as at its input."""
    return activation == "relu" or (activation == "leaky_relu" and slope >= 0)
