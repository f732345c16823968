"""Adds to a recipe the sum of an [N, C, ...] tensor over all but its channels."""

from __future__ import annotations

from math import prod

from stridewise.ops.layout.repack import add_repack, partial_sums, pixels_inner, stacked
from stridewise.ops.shared.walks import Addressing, divisor
from stridewise.runtime.arch import Arch
from stridewise.runtime.recipe import Const, Recipe
from stridewise.runtime.view import View, cdiv, make_view

_BLOCKS_PER_UNIT = 4
_LEAST_STEPS = 8  # a shorter sum is not worth a second launch


def _tiling(src: View) -> tuple[int, int, int, int]:
    """Pixels and channels in a tile, and the number of tiles each way."""
    channels = src.shape[1]
    if pixels_inner(src):
        block_pixels, block_channels = 1024, 8
    else:
        block_pixels, block_channels = (128, 64) if channels > 32 else (256, 32)
    pixel_tiles = cdiv(prod(src.shape) // channels, block_pixels)
    return block_pixels, block_channels, pixel_tiles, cdiv(channels, block_channels)


def best_parts(src: View, arch: Arch) -> int:
    *_, pixel_tiles, channel_tiles = _tiling(src)
    return max(1, min(_BLOCKS_PER_UNIT * arch.units // channel_tiles, pixel_tiles // _LEAST_STEPS))


def add_channel_sum(
    recipe: Recipe, arch: Arch, src: View, dst: View, parts: int, scratch_slot: int
) -> None:
    """`dst` is a dense vector. More than one part takes workspace."""
    block_pixels, block_channels, pixel_tiles, channel_tiles = _tiling(src)
    row = make_view(dst.slot, dst.dtype, (1, dst.shape[0]), (0, 1))
    part = partial_sums(row, scratch_slot)
    recipe.launch(
        "stridewise.ops.reduce.channel_sum_kernel:channel_sum",
        parts * channel_tiles,
        {"num_warps": 8 if arch.wave == 32 else 4, "num_stages": 1},
        p_src=src,
        p_sums=stacked(part, parts) if parts > 1 else dst,
        src=Addressing(src).matrix(),
        channels=src.shape[1],
        channel_tiles=divisor(channel_tiles),
        pixel_tiles=pixel_tiles,
        parts=parts,
        BP=Const(block_pixels),
        BC=Const(block_channels),
        PIXELS_INNER=pixels_inner(src),
    )
    if parts > 1:
        recipe.reserve(part, parts)
        add_repack(recipe, arch, part, row, parts=parts)
