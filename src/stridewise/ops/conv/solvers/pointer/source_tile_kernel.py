"""Reads a tile of the matrix that im2col would build: pixels by (tap, channel)."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import digits

if TYPE_CHECKING:
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.conv.common.geometry import Axis
    from stridewise.ops.conv.solvers.pointer.arguments import Source


@triton.jit
def locate_pixels(
    source: "Source",
    axes: "tuple[Axis, ...]",
    origins: "Tensors",
    i_block: tl.tensor,
    o_block: tl.tensor,
    ONE_ROW: tl.constexpr,
) -> "tuple[Tensors, tl.tensor, tl.tensor]":
    """Returns the coordinates and offset of each pixel's first tap, and the pixels' mask."""
    VEC: tl.constexpr = source.PIXEL_VEC
    o_run = i_block.to(source.pixel_runs.dtype) * (o_block.numel // VEC)
    if not ONE_ROW:  # within one row, one scalar division serves the whole block
        o_run = o_run + o_block // VEC
    o_at = digits(o_run, source.positions)
    offsets = o_at[len(axes)] * source.batch_stride
    corners = ()
    for i in tl.static_range(len(axes)):
        o_position = o_at[i] + o_block // VEC if i == 0 and ONE_ROW else o_at[i]
        # Pixels are vectorised only along an axis with one tap, stride 1 and no padding.
        if i == 0 and VEC > 1:
            o_corner = o_position * VEC
            offsets = offsets + (o_corner + o_block % VEC)
        else:
            o_corner = o_position * axes[i].step + origins[i]
            offsets = offsets + o_corner * axes[i].stride
        corners = corners + (o_corner,)
    return corners, offsets, o_run < source.pixel_runs


@triton.jit
def load_source(
    p_source,
    axes: "tuple[Axis, ...]",
    corners: "Tensors",
    taps: "Tensors",
    offsets: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Load at `offsets` moved by the taps; what falls in the padding reads as zero."""
    o_moved = taps[0] * axes[0].reach * axes[0].stride
    for i in tl.static_range(len(axes)):
        if i > 0:
            o_moved = o_moved + taps[i] * axes[i].reach * axes[i].stride
        o_at = corners[i] + taps[i] * axes[i].reach
        if o_at.dtype == tl.int32:  # as unsigned, one comparison checks both ends
            mask = mask & (o_at.to(tl.uint32) < axes[i].size.to(tl.uint32))
        else:
            mask = mask & (o_at >= 0) & (o_at < axes[i].size)
    return tl.load(p_source + (offsets + o_moved), mask, 0.0)
