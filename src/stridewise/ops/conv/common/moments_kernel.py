"""Welford statistics of what a convolution stores. `moments.py` is the host side.

The statistics are a count, a mean, and M2: the sum of the squared deviations from that mean.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.conv.common.moments import WelfordPartials


@triton.jit
def sum_scale(TERMS: tl.constexpr) -> tl.tensor:
    """Returns 1 / TERMS, an exact scale that keeps a sum of TERMS values from overflowing.

    The value is hidden from the compiler, which would move a constant in front of the mask and then
    not fuse the multiplication with the addition.
    """
    return tl.minimum(tl.num_programs(0).to(tl.float32), 1 / TERMS)


@triton.jit
def welford_of(b_tile: tl.tensor, m_tile: tl.tensor) -> "Tensors":
    """The statistics of each column, over the rows within the mask."""
    b_values = tl.where(m_tile, b_tile.to(tl.float32), 0.0)
    b_count = tl.sum(m_tile.to(tl.float32), 0, keep_dims=True)
    scale = sum_scale(b_tile.shape[0])
    b_mean = tl.sum(b_values * scale, 0, keep_dims=True) / (tl.maximum(b_count, 1.0) * scale)
    b_deviations = tl.where(m_tile, b_values - b_mean, 0.0)
    return b_count, b_mean, tl.sum(b_deviations * b_deviations, 0, keep_dims=True)


@triton.jit
def merge(a: "Tensors", b: "Tensors") -> "Tensors":
    b_count, b_delta = a[0] + b[0], b[1] - a[1]
    b_shift = b_delta * (b[0] / tl.maximum(b_count, 1.0))
    return b_count, a[1] + b_shift, a[2] + b[2] + b_shift * a[0] * b_delta


@triton.jit
def store_welford(
    partials: "WelfordPartials",
    welford: "Tensors",
    i_sample: tl.tensor,
    i_split: tl.tensor,
    o_outs: tl.tensor,
    outs: tl.tensor,
) -> None:
    o_partial = (i_sample * outs + o_outs) * partials.num_splits.value + i_split
    for i in tl.static_range(3):
        tl.store(partials[i] + o_partial, welford[i], o_outs < outs)
