"""The norms, as functions for the reduction engine. Means are over the summed positions.

    n  = (x - mean) * rstd
    y  = activation(n * weight + bias + alpha * residual)
    g  = the gradient of the activation's input
    dx = rstd * (g * weight - mean(g * weight) - n * mean(g * weight * n))

The tiles are x, weight, bias, residual, mean and spread, and going backwards then the gradient.
"""

import triton
import triton.language as tl

from stridewise.ops.common.arithmetic_kernel import activate, activation_backward
from stridewise.ops.common.indexing_kernel import Tensors
from stridewise.ops.norm.numbers import Numbers
from stridewise.ops.reduce.engine.states_kernel import mean_and_squares


@triton.jit
def terms(tiles: "Tensors", m_tile: tl.tensor, numbers: "Numbers") -> "Tensors":
    return (tiles[0] if numbers.CENTRED else tiles[0] * tiles[0],)


@triton.jit
def statistics(state: "Tensors", tiles: "Tensors", numbers: "Numbers") -> "Tensors":
    """The mean and rstd, and the new running mean and variance."""
    if numbers.CENTRED:
        b_mean, b_squares = mean_and_squares(state)
    else:
        b_mean, b_squares = tl.zeros_like(state[0]), state[0]
    return _statistics(b_mean, b_squares, tiles, numbers)


@triton.jit
def known_statistics(state: "Tensors", tiles: "Tensors", numbers: "Numbers") -> "Tensors":
    """The same, from the mean and the variance."""
    return _statistics(state[0], state[1] / numbers.share, tiles, numbers)


@triton.jit
def _statistics(
    b_mean: tl.tensor, b_squares: tl.tensor, tiles: "Tensors", numbers: "Numbers"
) -> "Tensors":
    b_rstd, kept = tl.rsqrt(b_squares * numbers.share + numbers.eps), 1 - numbers.momentum
    b_new_mean = kept * tiles[4] + numbers.momentum * b_mean
    b_new_variance = kept * tiles[5] + numbers.momentum * (b_squares * numbers.unbiased_share)
    return b_mean, b_rstd, b_new_mean, b_new_variance


@triton.jit
def given_statistics(state: "Tensors", tiles: "Tensors", numbers: "Numbers") -> "Tensors":
    return tiles[4], tl.rsqrt(tiles[5] + numbers.eps) if numbers.FROZEN else tiles[5]


@triton.jit
def _centred(tiles: "Tensors", stats: "Tensors", numbers: "Numbers") -> tl.tensor:
    return tiles[0] - stats[0] if numbers.CENTRED else tiles[0]


@triton.jit
def _before_activation(tiles: "Tensors", stats: "Tensors", numbers: "Numbers") -> tl.tensor:
    b_y = _centred(tiles, stats, numbers) * (stats[1] * tiles[1]) + tiles[2]
    if numbers.RESIDUAL:
        b_y += numbers.alpha * tiles[3]
    return b_y


@triton.jit
def output(tiles: "Tensors", stats: "Tensors", numbers: "Numbers") -> "Tensors":
    """y, and then x again for a call that saves a copy of it."""
    return activate(_before_activation(tiles, stats, numbers), numbers.ACTIVATION), tiles[0]


@triton.jit
def _g_and_n(tiles: "Tensors", numbers: "Numbers") -> "Tensors":
    stats = given_statistics(tiles, tiles, numbers)
    b_g = activation_backward(
        tiles[6], _before_activation(tiles, stats, numbers), numbers.ACTIVATION
    )
    return b_g, _centred(tiles, stats, numbers) * stats[1]


@triton.jit
def parameter_terms(tiles: "Tensors", m_tile: tl.tensor, numbers: "Numbers") -> "Tensors":
    """Those of the weight's gradient, and of the bias's."""
    b_g, b_n = _g_and_n(tiles, numbers)
    return tl.where(m_tile, b_g * b_n, 0.0), tl.where(m_tile, b_g, 0.0)


@triton.jit
def weighted_terms(tiles: "Tensors", m_tile: tl.tensor, numbers: "Numbers") -> "Tensors":
    b_g, b_n = _g_and_n(tiles, numbers)
    b_weighted = b_g * tiles[1]
    return tl.where(m_tile, b_weighted * b_n, 0.0), tl.where(m_tile, b_weighted, 0.0)


@triton.jit
def weighted_parts(tiles: "Tensors", m_tile: tl.tensor, numbers: "Numbers") -> "Tensors":
    """Here the tiles are the two sums of `parameter_terms` over a part, and the weight."""
    return tl.where(m_tile, tiles[0] * tiles[2], 0.0), tl.where(m_tile, tiles[1] * tiles[2], 0.0)


@triton.jit
def means(state: "Tensors", tiles: "Tensors", numbers: "Numbers") -> "Tensors":
    return state[0] * numbers.share, state[1] * numbers.share


@triton.jit
def means_and_sums(state: "Tensors", tiles: "Tensors", numbers: "Numbers") -> "Tensors":
    """From the sums of `parameter_terms`, where each sum has just one weight."""
    b_scale = tiles[1] * numbers.share
    return state[0] * b_scale, state[1] * b_scale, state[0], state[1]


@triton.jit
def gradients(tiles: "Tensors", stats: "Tensors", numbers: "Numbers") -> "Tensors":
    """Those of x and the residual, and then the parameters' terms."""
    b_g, b_n = _g_and_n(tiles, numbers)
    b_dx, b_rstd = b_g * tiles[1], given_statistics(tiles, tiles, numbers)[1]
    if not numbers.FROZEN:
        if numbers.CENTRED:
            b_dx -= stats[1]
            # A lone value has no gradient, but a fused multiply-add would leave its rounding error.
            b_rstd *= (numbers.share < 1).to(tl.float32)
        b_dx -= b_n * stats[0]
    return b_dx * b_rstd, b_g * numbers.alpha, b_g * b_n, b_g
