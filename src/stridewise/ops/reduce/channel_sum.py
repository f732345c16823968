"""Adds to a recipe the sum of an [N, C, ...] tensor over all but its channels."""

from __future__ import annotations

from math import prod

from stridewise.core.recipe import Const, Recipe
from stridewise.core.view import View, cdiv, make_view
from stridewise.device.arch import Arch
from stridewise.ops.common.walks import Addressing, divisor
from stridewise.ops.layout.repack import add_repack, partial_sums, pixels_inner, stacked

_BLOCKS_PER_SM = 4
_STEP_US = 0.9  # of a block that runs alone, on an H200
_MIN_STEPS = 8  # a shorter sum is not worth a second launch


def _tiling(src: View) -> tuple[int, int, int, int]:
    """Pixels and channels in a tile, and the number of tiles each way."""
    channels = src.shape[1]
    if pixels_inner(src):
        block_pixels, block_channels = 1024, 8
    else:
        block_pixels, block_channels = (128, 64) if channels > 32 else (256, 32)
    pixel_tiles = cdiv(prod(src.shape) // channels, block_pixels)
    return block_pixels, block_channels, pixel_tiles, cdiv(channels, block_channels)


def best_num_splits(src: View, arch: Arch) -> int:
    *_, pixel_tiles, channel_tiles = _tiling(src)
    return max(1, min(_BLOCKS_PER_SM * arch.num_sms // channel_tiles, pixel_tiles // _MIN_STEPS))


def channel_sum_us(src: View, arch: Arch, num_splits: int) -> float:
    """With fewer splits than the best, each block takes more steps, one after another."""
    *_, pixel_tiles, _ = _tiling(src)
    more_steps = cdiv(pixel_tiles, num_splits) - cdiv(pixel_tiles, best_num_splits(src, arch))
    return src.nbytes / arch.dram_bytes_per_us + _STEP_US * max(more_steps, 0)


def add_channel_sum(
    recipe: Recipe, arch: Arch, src: View, dst: View, num_splits: int, scratch_slot: int
) -> None:
    """`dst` is a dense vector. More than one split takes workspace."""
    block_pixels, block_channels, pixel_tiles, channel_tiles = _tiling(src)
    row = make_view(dst.slot, dst.dtype, (1, dst.shape[0]), (0, 1))
    part = partial_sums(row, scratch_slot)
    recipe.launch(
        "stridewise.ops.reduce.channel_sum_kernel:stridewise_channel_sum",
        num_splits * channel_tiles,
        {"num_warps": 8 if arch.warp_size == 32 else 4, "num_stages": 1},
        p_src=src,
        p_sums=stacked(part, num_splits) if num_splits > 1 else dst,
        src=Addressing(src).matrix(),
        channels=src.shape[1],
        channel_tiles=divisor(channel_tiles),
        pixel_tiles=pixel_tiles,
        num_splits=num_splits,
        BLOCK_PIXELS=Const(block_pixels),
        BLOCK_CHANNELS=Const(block_channels),
        PIXELS_INNER=pixels_inner(src),
    )
    if num_splits > 1:
        recipe.reserve(part, num_splits)
        add_repack(recipe, arch, part, row, num_splits=num_splits)
