"""The reductions and softmax, as functions for the engine. A minimum is the maximum of -x."""

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import Tensors
from stridewise.ops.reduce.arguments import Scalars
from stridewise.ops.reduce.engine.states_kernel import finite_or_zero, mean_and_squares


@triton.jit
def _power(b_x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """x ** exponent, in fp64: in fp32, the logarithm's rounding would cost several digits."""
    return tl.exp2(exponent * tl.log2(b_x.to(tl.float64))).to(tl.float32)


@triton.jit
def terms(tiles: "Tensors", m_tile: tl.tensor, scalars: "Scalars") -> "Tensors":
    b_x = tiles[0]
    if scalars.BEFORE == "negate":
        b_x = b_x * -1.0
    elif scalars.BEFORE == "abs":
        b_x = tl.abs(b_x)
    elif scalars.BEFORE == "negated abs":
        b_x = tl.abs(b_x) * -1.0
    elif scalars.BEFORE == "square":
        b_x = b_x * b_x
    elif scalars.BEFORE == "nonzero":
        b_x = tl.where(b_x == 0, 0.0, 1.0)
    elif scalars.BEFORE == "power":
        b_x = tl.where(m_tile, _power(tl.abs(b_x), scalars.order.to(tl.float64)), 0.0)
    elif scalars.BEFORE == "product":
        b_x = b_x * tiles[1]
    return (b_x,)


@triton.jit
def finish(state: "Tensors", tiles: "Tensors", scalars: "Scalars") -> "Tensors":
    """The value, and then an index or a mean if there is one."""
    b_value, b_other = state[0], state[len(state) - 1]
    if scalars.AFTER == "divide":
        b_value = tl.div_rn(b_value, scalars.divisor)
    elif scalars.AFTER == "negate":
        b_value = b_value * -1.0
    elif scalars.AFTER == "sqrt":
        b_value = tl.sqrt_rn(b_value)
    elif scalars.AFTER == "root":
        b_value = _power(b_value, 1 / scalars.order.to(tl.float64))
    elif scalars.AFTER == "log":
        b_value = finite_or_zero(state[0]) + tl.log(state[1])
    elif scalars.AFTER == "var" or scalars.AFTER == "std":
        b_other, b_squares = mean_and_squares(state)
        b_value = tl.div_rn(b_squares, scalars.divisor)
        if scalars.AFTER == "std":
            b_value = tl.sqrt_rn(b_value)
    elif scalars.AFTER == "softmax" or scalars.AFTER == "log_softmax":
        b_value = finite_or_zero(state[0])
        b_sum = tl.where(state[0] == float("inf"), float("nan"), state[1])
        b_other = 1 / b_sum if scalars.AFTER == "softmax" else tl.log(b_sum)
    return b_value, b_other


@triton.jit
def softmax(tiles: "Tensors", stats: "Tensors", scalars: "Scalars") -> "Tensors":
    return (tl.exp(tiles[0] - stats[0]) * stats[1],)


@triton.jit
def log_softmax(tiles: "Tensors", stats: "Tensors", scalars: "Scalars") -> "Tensors":
    return (tiles[0] - stats[0] - stats[1],)


@triton.jit
def softmax_backward(tiles: "Tensors", stats: "Tensors", scalars: "Scalars") -> "Tensors":
    """The tiles are the output's gradient and the output."""
    return (tiles[1] * (tiles[0] - stats[0]),)


@triton.jit
def log_softmax_backward(tiles: "Tensors", stats: "Tensors", scalars: "Scalars") -> "Tensors":
    return (tiles[0] - tl.exp(tiles[1]) * stats[0],)
