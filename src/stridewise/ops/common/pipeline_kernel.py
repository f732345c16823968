"""On Hopper: the ring of shared-memory stages between the producer and the consumer warps."""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from stridewise.runtime.jit.triton_compat import barrier, reinterpret

Descriptor: TypeAlias = tma.tensor_descriptor
Shared: TypeAlias = gl.shared_memory_descriptor


@gluon.constexpr_function
def flat_layout(layout: gl.NVMMASharedLayout) -> gl.NVMMASharedLayout:
    """The layout of a TMA block, for the same bytes seen as a matrix."""
    return gl.NVMMASharedLayout(layout.swizzle_byte_width, layout.element_bitwidth, 2)


@gluon.constexpr_function
def accumulator_layout(columns: int, warps: int, bits: int) -> gl.NVMMADistributedLayout:
    """The accumulator's layout: the rows are divided among the warps."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def ring_shape(count: int, block: list[int]) -> list[int]:
    return [count, *block]


@gluon.jit
def make_barriers(COUNT: gl.constexpr) -> "Shared":
    s_barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(s_barriers.index(i), count=1)
    return s_barriers


@gluon.jit
def make_panel(
    t_map: "Descriptor", STAGES: gl.constexpr, WIDTH: gl.constexpr, STACKED: gl.constexpr = 1
) -> "tuple[Shared, Shared]":
    """A ring of TMA blocks, and the same memory as one matrix of WIDTH columns a stage.

    A swizzled matrix is stored as blocks of columns, so chunks in a row are one wide matrix. Blocks
    that are as wide as the matrix may be STACKED instead.
    """
    COUNT: gl.constexpr = STAGES * STACKED * (WIDTH // t_map.block_shape[4])
    s_ring = gl.allocate_shared_memory(
        t_map.dtype, ring_shape(COUNT, t_map.block_shape), t_map.layout
    )
    return s_ring, reinterpret(
        s_ring, t_map.dtype, [STAGES, STACKED * s_ring.shape[4], WIDTH], flat_layout(t_map.layout)
    )


@gluon.jit
def advance(
    i_stage: gl.tensor, parity: gl.tensor, STAGES: gl.constexpr
) -> "tuple[gl.tensor, gl.tensor]":
    wraps = i_stage == STAGES - 1
    return gl.where(wraps, 0, i_stage + 1), gl.where(wraps, parity ^ 1, parity)


@gluon.jit
def operand(s_ring: "Shared", i_stage: gl.tensor, TRANSPOSED: gl.constexpr) -> "Shared":
    return s_ring.index(i_stage).permute((1, 0)) if TRANSPOSED else s_ring.index(i_stage)


@gluon.jit
def release_previous(s_empty: "Shared", i_stage: gl.tensor, has_previous: gl.tensor) -> None:
    """Hand the stage before `i_stage` back to the producer. Its wgmma must have finished."""
    barrier()  # one thread signals for all the warps
    i_previous = gl.where(i_stage == 0, s_empty.shape[0], i_stage) - 1
    mbarrier.arrive(s_empty.index(i_previous), pred=has_previous)


@gluon.jit
def _halve(b_tile: gl.tensor) -> "tuple[gl.tensor, gl.tensor]":
    """The left and right halves of the tile. No data moves between registers."""
    return b_tile.reshape([b_tile.shape[0], 2, b_tile.shape[1] // 2]).permute(0, 2, 1).split()


@gluon.jit
def sliced(b_tile: gl.tensor, COUNT: gl.constexpr) -> "tuple[gl.tensor, ...]":
    if COUNT == 1:
        subtiles = (b_tile,)
    else:
        b_left, b_right = _halve(b_tile)
        subtiles = sliced(b_left, COUNT // 2) + sliced(b_right, COUNT // 2)
    return subtiles
