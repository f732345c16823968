"""result = activation(sum * scale + bias + alpha * residual), on fp32 tiles.

The steps are separate functions, because a kernel may transpose or slice its tile between them.
They serve Gluon kernels too. `activations.py` has each activation in PyTorch's own ops; at a kink,
and for NaN and infinity, the results here are those of PyTorch's GPU kernels.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from stridewise.ops.common.epilogue import Fused

# No kernel reads a global constant: with one, Triton's cache key depends on which kernel the
# process compiled first, and a later run compiles again.


@triton.jit
def add_bias(b_sum: tl.tensor, b_bias: tl.tensor, b_scale: "tl.tensor | None") -> tl.tensor:
    if b_scale is not None:
        b_sum *= b_scale
    return b_sum + b_bias.to(tl.float32)


@triton.jit
def load_scale(p_bias, m_bias: "tl.tensor | None") -> tl.tensor:
    """Each channel's scale follows its bias in memory."""
    return tl.load(p_bias + 1, m_bias)


@triton.jit
def load_and_add_bias(
    b_sum: tl.tensor, p_bias, m_bias: "tl.tensor | None", fused: "Fused"
) -> tl.tensor:
    """`p_bias` points to the bias of each channel, in a shape that broadcasts against the tile."""
    if fused.SCALED:
        b_sum *= load_scale(p_bias, m_bias)
    return add_bias(b_sum, tl.load(p_bias, m_bias), None)


@triton.jit
def add_residual(b_sum: tl.tensor, b_residual: tl.tensor, alpha: float) -> tl.tensor:
    return b_sum + alpha * b_residual.to(tl.float32)


@triton.jit
def _clamp_0_6(b_x: tl.tensor) -> tl.tensor:
    return tl.where(b_x < 0, 0.0, tl.where(b_x > 6, 6.0, b_x))


@triton.jit
def _expm1(b_x: tl.tensor) -> tl.tensor:
    """exp(x) - 1 for x <= 0. Near zero the subtraction would cancel, so a Taylor series takes over.
    The interpreter cannot call libdevice's `expm1`."""
    b_tail = 1 / 120 + b_x * (1 / 720 + b_x * (1 / 5040 + b_x * (1 / 40320)))
    b_series = 1 + b_x * (1 / 2 + b_x * (1 / 6 + b_x * (1 / 24 + b_x * b_tail)))
    return tl.where(b_x > -0.5, b_x * b_series, tl.exp(b_x) - 1)


@triton.jit
def _sigmoid_and_derivative(b_x: tl.tensor) -> "tuple[tl.tensor, tl.tensor]":
    """Computed from exp(-|x|), which cannot overflow, and without 1 - sigmoid, which cancels."""
    b_exp = tl.exp(-tl.abs(b_x))
    b_upper = 1 / (1 + b_exp)
    b_lower = b_exp * b_upper
    return tl.where(b_x < 0, b_lower, b_upper), b_lower * b_upper


@triton.jit
def _gelu_tanh_logit(b_x: tl.tensor) -> tl.tensor:
    """2u, for u = sqrt(2 / pi) * (x + 0.044715 * x**3). Then (1 + tanh(u)) / 2 is sigmoid(2u)."""
    return b_x * (1.5957691216057308 + 0.07135481627260025 * (b_x * b_x))


@triton.jit
def activate(b_x: tl.tensor, ACTIVATION: tl.constexpr, slope: "float | None") -> tl.tensor:
    """Every activation propagates NaN, which `maximum` and `minimum` would not."""
    if ACTIVATION == "relu":
        b_x = tl.where(b_x < 0, 0.0, b_x)
    elif ACTIVATION == "leaky_relu":
        b_x = tl.where(b_x < 0, b_x * slope, b_x)
    elif ACTIVATION == "relu6":
        b_x = _clamp_0_6(b_x)
    elif ACTIVATION == "elu":
        b_x = tl.where(b_x < 0, _expm1(b_x), b_x)
    elif ACTIVATION == "sigmoid":
        b_x = 1 / (1 + tl.exp(-b_x))
    elif ACTIVATION == "silu":
        b_x = b_x / (1 + tl.exp(-b_x))
    elif ACTIVATION == "hardswish":
        b_x = b_x * _clamp_0_6(b_x + 3) * (1 / 6)
    elif ACTIVATION == "gelu":
        b_x = 0.5 * b_x * (1 + tl.erf(b_x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        b_x = b_x / (1 + tl.exp(-_gelu_tanh_logit(b_x)))
    else:
        tl.static_assert(ACTIVATION is None, "unknown activation")
    return b_x


@triton.jit
def activation_backward(
    b_grad: tl.tensor, b_x: tl.tensor, ACTIVATION: tl.constexpr, slope: "float | None"
) -> tl.tensor:
    """The gradient of `activate`'s input `b_x`."""
    if ACTIVATION == "relu":
        b_grad = tl.where(b_x <= 0, 0.0, b_grad)
    elif ACTIVATION == "leaky_relu":
        b_grad = tl.where(b_x > 0, b_grad, b_grad * slope)
    elif ACTIVATION == "relu6":
        b_grad = tl.where((b_x <= 0) | (b_x >= 6), 0.0, b_grad)
    elif ACTIVATION == "elu":
        b_grad = tl.where(b_x <= 0, b_grad * tl.exp(b_x), b_grad)
    elif ACTIVATION == "sigmoid":
        b_grad = b_grad * _sigmoid_and_derivative(b_x)[1]
    elif ACTIVATION == "silu":
        b_gate = 1 / (1 + tl.exp(-b_x))
        b_grad = b_grad * b_gate * (1 + b_x * (1 - b_gate))
    elif ACTIVATION == "hardswish":
        b_grad = tl.where(b_x < 3, b_grad * (b_x * (1 / 3) + 0.5), b_grad)
        b_grad = tl.where(b_x <= -3, 0.0, b_grad)
    elif ACTIVATION == "gelu":
        b_density = tl.exp(-0.5 * b_x * b_x) * 0.3989422804014327
        b_grad = b_grad * (0.5 * (1 + tl.erf(b_x * 0.7071067811865476)) + b_x * b_density)
    elif ACTIVATION == "gelu_tanh":
        b_gate, b_gate_slope = _sigmoid_and_derivative(_gelu_tanh_logit(b_x))
        b_logit_slope = 1.5957691216057308 + 0.21406444881780076 * (b_x * b_x)
        # For a huge x the gate's slope is 0. It is multiplied in first, or x**3 would overflow.
        b_grad = b_grad * (b_gate + b_x * b_gate_slope * b_logit_slope)
    else:
        tl.static_assert(ACTIVATION is None, "unknown activation")
    return b_grad
