"""The compiler's options and the kernel's constants for a tile."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Protocol

from stridewise.core.recipe import Const
from stridewise.device.arch import Arch


class Block(Hashable, Protocol):
    @property
    def num_warps(self) -> int: ...

    @property
    def num_stages(self) -> int: ...

    @property
    def blocks_per_sm(self) -> int:
        """The occupancy that the tile is compiled for."""


def launch_options(arch: Arch, tile: Block) -> dict[str, int]:
    options = {"num_warps": tile.num_warps, "num_stages": tile.num_stages}
    if arch.warp_size == 64 and arch.matrix:
        options["matrix_instr_nonkdim"] = arch.matrix[0]
        # Without this option a large tile may take all of a SIMD's registers. It also caps the
        # occupancy, so small tiles do not set it.
        if tile.blocks_per_sm * tile.num_warps == 8:
            options["waves_per_eu"] = 2
    if arch.platform == "cuda" and tile.blocks_per_sm * tile.num_warps > 8:
        options["maxnreg"] = 2048 // (tile.blocks_per_sm * tile.num_warps) // 8 * 8
    return options


def pipeline_options(tile: Block) -> dict[str, int]:
    """The options of a warp-specialised Hopper kernel. Its producer warp is rounded up to a warp
    group, which then gives most of its registers to the consumers."""
    registers = 2048 // (tile.blocks_per_sm * (tile.num_warps + 4)) // 8 * 8
    return {"num_warps": tile.num_warps, "maxnreg": min(registers, 248)}


@functools.lru_cache(None, typed=True)  # two families' tiles may be equal as tuples
def block_sizes(tile: Block, order: str = "MNK") -> dict[str, Const]:
    """The tile's sizes, in the order in which a kernel takes them."""
    return {f"BLOCK_{axis}": Const(getattr(tile, f"block_{axis.lower()}")) for axis in order}
