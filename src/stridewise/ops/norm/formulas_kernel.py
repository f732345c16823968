"""The norms, as functions for the reduction engine. Means are over the reduced axis.

    n  = (x - mean) * rstd
    y  = activation(n * weight + bias + alpha * residual)
    g  = the gradient of the activation's input
    dx = rstd * (g * weight - mean(g * weight) - n * mean(g * weight * n))

`tiles` holds x, weight, bias, residual, mean, and the variance or rstd. The backward pass appends
the output's gradient.
"""

import triton
import triton.language as tl

from stridewise.ops.common.epilogue_kernel import activate, activation_backward, add_residual
from stridewise.ops.common.indexing_kernel import Tensors
from stridewise.ops.norm.arguments import Scalars
from stridewise.ops.reduce.engine.states_kernel import mean_and_squares


@triton.jit
def terms(tiles: "Tensors", m_tile: tl.tensor, scalars: "Scalars") -> "Tensors":
    return (tiles[0] if scalars.CENTRED else tiles[0] * tiles[0],)


@triton.jit
def statistics(state: "Tensors", tiles: "Tensors", scalars: "Scalars") -> "Tensors":
    """The mean and rstd, and the new running mean and variance."""
    if scalars.CENTRED:
        b_mean, b_squares = mean_and_squares(state)
    else:
        b_mean, b_squares = tl.zeros_like(state[0]), state[0]
    return _statistics(b_mean, b_squares, tiles, scalars)


@triton.jit
def known_statistics(state: "Tensors", tiles: "Tensors", scalars: "Scalars") -> "Tensors":
    """As `statistics`, from a mean and a variance that are already known."""
    return _statistics(state[0], state[1] / scalars.inv_count, tiles, scalars)


@triton.jit
def _statistics(
    b_mean: tl.tensor, b_squares: tl.tensor, tiles: "Tensors", scalars: "Scalars"
) -> "Tensors":
    b_rstd, decay = tl.rsqrt(b_squares * scalars.inv_count + scalars.eps), 1 - scalars.momentum
    b_new_mean = decay * tiles[4] + scalars.momentum * b_mean
    b_new_variance = decay * tiles[5] + scalars.momentum * (b_squares * scalars.inv_dof)
    return b_mean, b_rstd, b_new_mean, b_new_variance


@triton.jit
def stored_statistics(state: "Tensors", tiles: "Tensors", scalars: "Scalars") -> "Tensors":
    return tiles[4], tl.rsqrt(tiles[5] + scalars.eps) if scalars.FROZEN else tiles[5]


@triton.jit
def _centred(tiles: "Tensors", stats: "Tensors", scalars: "Scalars") -> tl.tensor:
    return tiles[0] - stats[0] if scalars.CENTRED else tiles[0]


@triton.jit
def _before_activation(tiles: "Tensors", stats: "Tensors", scalars: "Scalars") -> tl.tensor:
    b_y = _centred(tiles, stats, scalars) * (stats[1] * tiles[1]) + tiles[2]
    if scalars.RESIDUAL:
        b_y = add_residual(b_y, tiles[3], scalars.alpha)
    return b_y


@triton.jit
def output(tiles: "Tensors", stats: "Tensors", scalars: "Scalars") -> "Tensors":
    """y, and then x again for a call that saves a copy of it."""
    b_before = _before_activation(tiles, stats, scalars)
    return activate(b_before, scalars.ACTIVATION, scalars.slope), tiles[0]


@triton.jit
def _g_and_n(tiles: "Tensors", scalars: "Scalars") -> "Tensors":
    stats = stored_statistics(tiles, tiles, scalars)
    b_before = tiles[3] if scalars.FROM_OUTPUT else _before_activation(tiles, stats, scalars)
    b_g = activation_backward(tiles[6], b_before, scalars.ACTIVATION, scalars.slope)
    return b_g, _centred(tiles, stats, scalars) * stats[1]


@triton.jit
def parameter_terms(tiles: "Tensors", m_tile: tl.tensor, scalars: "Scalars") -> "Tensors":
    """The terms of the weight's gradient and of the bias's gradient."""
    b_g, b_n = _g_and_n(tiles, scalars)
    return tl.where(m_tile, b_g * b_n, 0.0), tl.where(m_tile, b_g, 0.0)


@triton.jit
def weighted_terms(tiles: "Tensors", m_tile: tl.tensor, scalars: "Scalars") -> "Tensors":
    b_g, b_n = _g_and_n(tiles, scalars)
    b_weighted = b_g * tiles[1]
    return tl.where(m_tile, b_weighted * b_n, 0.0), tl.where(m_tile, b_weighted, 0.0)


@triton.jit
def weighted_partials(tiles: "Tensors", m_tile: tl.tensor, scalars: "Scalars") -> "Tensors":
    """Here `tiles` holds one split's two sums of `parameter_terms`, and the weight."""
    return tl.where(m_tile, tiles[0] * tiles[2], 0.0), tl.where(m_tile, tiles[1] * tiles[2], 0.0)


@triton.jit
def means(state: "Tensors", tiles: "Tensors", scalars: "Scalars") -> "Tensors":
    return state[0] * scalars.inv_count, state[1] * scalars.inv_count


@triton.jit
def means_and_sums(state: "Tensors", tiles: "Tensors", scalars: "Scalars") -> "Tensors":
    """Gives `means` and the parameter gradients, when the weight is constant along the sum."""
    b_scale = tiles[1] * scalars.inv_count
    return state[0] * b_scale, state[1] * b_scale, state[0], state[1]


@triton.jit
def gradients(tiles: "Tensors", stats: "Tensors", scalars: "Scalars") -> "Tensors":
    """The gradients of x and of the residual, and then the terms of the parameter gradients."""
    b_g, b_n = _g_and_n(tiles, scalars)
    b_dx, b_rstd = b_g * tiles[1], stored_statistics(tiles, tiles, scalars)[1]
    if not scalars.FROZEN:
        if scalars.CENTRED:
            b_dx -= stats[1]
            # A norm over one element has a gradient of exactly 0. Without this factor, a fused
            # multiply-add would leave a rounding error in its place.
            b_rstd *= (scalars.inv_count < 1).to(tl.float32)
        b_dx -= b_n * stats[0]
    return b_dx * b_rstd, b_g * scalars.alpha, b_g * b_n, b_g


@triton.jit
def rank_terms(tiles: "Tensors", m_tile: tl.tensor, scalars: "Scalars") -> "Tensors":
    """The terms of one rank's sums of g and of g * (x - mean), in a synchronised batch norm."""
    return tl.where(m_tile, tiles[6], 0.0), tl.where(m_tile, tiles[6] * (tiles[0] - tiles[4]), 0.0)


@triton.jit
def rank_sums(state: "Tensors", tiles: "Tensors", scalars: "Scalars") -> "Tensors":
    """Those sums, and the gradients of the weight and of the bias."""
    return state[0], state[1], state[1] * tiles[5], state[0]


@triton.jit
def synchronised_gradient(tiles: "Tensors", stats: "Tensors", scalars: "Scalars") -> "Tensors":
    """`tiles` ends with the two sums over all ranks, and the count of their terms."""
    b_share, b_rstd = 1 / tiles[9], tiles[5]
    b_slope = b_rstd * b_rstd * (tiles[8] * b_share)
    return (
        (tiles[6] - tiles[7] * b_share - (tiles[0] - tiles[4]) * b_slope) * (b_rstd * tiles[1]),
    )
