"""result[m, n] = epilogue(scale * sum over k of A[m, k] * B[k, n]).

A persistent, warp-specialised GEMM for Hopper. One producer warp prefetches with TMA, also across
tiles, while the consumer warps run wgmma. The epilogue stores subtiles of 64 columns with TMA, or
through pointers if the tile is a split-K partial or its rows do not start on 16-byte boundaries.
"""

from typing import TYPE_CHECKING

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from stridewise.ops.common.epilogue_kernel import activate, add_bias, add_residual
from stridewise.ops.common.indexing_kernel import walk
from stridewise.ops.common.pipeline_kernel import (
    accumulator_layout,
    advance,
    flat_layout,
    make_barriers,
    operand,
    release_previous,
    ring_shape,
    sliced,
)
from stridewise.ops.gemm.gemm_kernel import find_tile
from stridewise.runtime.jit.triton_compat import (
    barrier,
    num_warps,
    reinterpret,
    tma_load,
    tma_store,
    warp_specialize,
)

if TYPE_CHECKING:
    from stridewise.ops.common.epilogue import Fused
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.pipeline_kernel import Descriptor, Shared
    from stridewise.ops.common.walks import Walk
    from stridewise.ops.gemm.product import Batch, Order, Walks


@gluon.constexpr_function
def _store_layout(vector_width: int, warps: int) -> gl.BlockedLayout:
    """Neighbouring threads take neighbouring vectors of a subtile's row."""
    across = min(32, 64 // vector_width)
    return gl.BlockedLayout([1, vector_width], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def _as_matrices(s_ring: "Shared") -> "Shared":
    SHAPE: gl.constexpr = s_ring.shape
    return reinterpret(
        s_ring, s_ring.dtype, [SHAPE[0], SHAPE[2], SHAPE[3]], flat_layout(s_ring.layout)
    )


@gluon.jit
def _line(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.expand_dims(gl.arange(0, SIZE, gl.SliceLayout(1 - AXIS, LAYOUT)), 1 - AXIS)


@gluon.jit
def _locate(walks: "Walks", i_m: gl.tensor, i_n: gl.tensor, b_like: gl.tensor) -> "Tensors":
    LAYOUT: gl.constexpr = b_like.type.layout
    o_row, m_row = walk(walks.rows, i_m, _line(b_like.shape[0], 0, LAYOUT))
    o_column, m_column = walk(walks.columns, i_n, _line(b_like.shape[1], 1, LAYOUT))
    return o_row + o_column, m_row & m_column


@gluon.jit
def _producer(
    t_a: "Descriptor",
    t_b: "Descriptor",
    s_a: "Shared",
    s_b: "Shared",
    s_full: "Shared",
    s_empty: "Shared",
    order: "Order",
    batch: "Batch",
    steps: int,
    split_steps: int,
    tiles: int,
    TRANS_A: gl.constexpr,
    TRANS_B: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = s_a.shape[3 if TRANS_A else 2]
    BLOCK_K: gl.constexpr = s_a.shape[2 if TRANS_A else 3]
    BLOCK_N: gl.constexpr = s_b.shape[2 if TRANS_B else 3]
    NBYTES: gl.constexpr = t_a.block_type.nbytes + t_b.block_type.nbytes
    i_stage, parity = gl.to_tensor(0), gl.to_tensor(1)
    for i_tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        i_m, i_n, i_split, i_batch = find_tile(i_tile, order)
        m, n = i_m * BLOCK_M, i_n * BLOCK_N
        i_batch_a = gl.where(batch.a != 0, i_batch, 0)
        i_batch_b = gl.where(batch.b != 0, i_batch, 0)
        i_first = i_split * split_steps
        for k in range(
            i_first * BLOCK_K, gl.minimum(i_first + split_steps, steps) * BLOCK_K, BLOCK_K
        ):
            s_ready = s_full.index(i_stage)
            mbarrier.wait(s_empty.index(i_stage), parity)
            mbarrier.expect(s_ready, NBYTES)
            coords = [i_batch_a, k, m] if TRANS_A else [i_batch_a, m, k]
            tma_load(t_a, coords, s_ready, s_a.index(i_stage))
            coords = [i_batch_b, n, k] if TRANS_B else [i_batch_b, k, n]
            tma_load(t_b, coords, s_ready, s_b.index(i_stage))
            i_stage, parity = advance(i_stage, parity, s_full.shape[0])


@gluon.jit
def _consumer(
    t_result: "Descriptor",
    p_result,
    p_bias,
    p_residual,
    s_a: "Shared",
    s_b: "Shared",
    s_full: "Shared",
    s_empty: "Shared",
    order: "Order",
    batch: "Batch",
    result: "Walks",
    residual: "Walks",
    bias: "Walk",
    fused: "Fused",
    steps: int,
    split_steps: int,
    split_stride: int,
    tiles: int,
    STORE_BUFFERS: gl.constexpr,
    TRANS_A: gl.constexpr,
    TRANS_B: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = s_a.shape[2 if TRANS_A else 1]
    BLOCK_N: gl.constexpr = s_b.shape[1 if TRANS_B else 2]
    gl.static_assert(not fused.SCALED, "this kernel has no scale for each channel")
    SUBTILES: gl.constexpr = BLOCK_N // 64
    DTYPE: gl.constexpr = p_result.dtype.element_ty
    LAYOUT: gl.constexpr = accumulator_layout(BLOCK_N, num_warps(), s_a.dtype.primitive_bitwidth)
    if t_result is not None:
        s_result = gl.allocate_shared_memory(
            DTYPE, ring_shape(STORE_BUFFERS, t_result.block_shape), t_result.layout
        )
        s_staged = _as_matrices(s_result)
    i_stage, parity, i_buffer = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for i_tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        i_m, i_n, i_split, i_batch = find_tile(i_tile, order)
        if p_bias is not None:
            o_bias, m_bias = walk(bias, i_n, _line(BLOCK_N, 1, LAYOUT))
            b_bias = gl.load(p_bias + o_bias, m_bias)

        b_acc = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, LAYOUT)
        count = gl.minimum(split_steps, steps - i_split * split_steps)
        for i_step in range(count):
            mbarrier.wait(s_full.index(i_stage), parity)
            s_a_tile = operand(s_a, i_stage, TRANS_A)
            s_b_tile = operand(s_b, i_stage, TRANS_B)
            pending = hopper.warpgroup_mma(s_a_tile, s_b_tile, b_acc, is_async=True)
            b_acc = hopper.warpgroup_mma_wait(1, deps=(pending,))
            release_previous(s_empty, i_stage, i_step > 0)
            i_stage, parity = advance(i_stage, parity, s_full.shape[0])
        b_acc = hopper.warpgroup_mma_wait(0, deps=(b_acc,))
        release_previous(s_empty, i_stage, count > 0)

        b_acc *= batch.scale
        if p_bias is not None:
            b_acc = add_bias(b_acc, b_bias, None)
        subtiles = sliced(b_acc, SUBTILES)
        for i in gl.static_range(SUBTILES):
            b_subtile, i_subtile = subtiles[i], i_n * SUBTILES + i
            if p_residual is not None:
                o_tile, m_tile = _locate(residual, i_m, i_subtile, b_subtile)
                b_residual = gl.load(p_residual + i_batch * batch.residual + o_tile, m_tile)
                b_subtile = add_residual(b_subtile, b_residual, fused.alpha)
            b_subtile = activate(b_subtile, fused.ACTIVATION, fused.slope).to(DTYPE)
            if t_result is not None:
                tma.store_wait(STORE_BUFFERS - 1)
                barrier()
                s_staged.index(i_buffer).store(b_subtile)
                hopper.fence_async_shared()
                barrier()
                coords = [i_batch, i_m * BLOCK_M, i_subtile * 64]
                tma_store(t_result, coords, s_result.index(i_buffer))
                i_buffer = (i_buffer + 1) & (STORE_BUFFERS - 1)
            else:
                b_out = gl.convert_layout(b_subtile, _store_layout(result.columns.VEC, num_warps()))
                o_tile, m_tile = _locate(result, i_m, i_subtile, b_out)
                p_matrix = p_result + (i_batch * batch.result + i_split * split_stride)
                gl.store(p_matrix + o_tile, b_out, m_tile)
    if t_result is not None:
        tma.store_wait(0)
        s_result._keep_alive()


@gluon.jit
def stridewise_gemm_hopper(
    t_a: "Descriptor",
    t_b: "Descriptor",
    t_result: "Descriptor",  # None if the epilogue stores through `p_result`
    p_result,
    p_bias,
    p_residual,
    order: "Order",
    batch: "Batch",
    result: "Walks",
    residual: "Walks",
    bias: "Walk",
    fused: "Fused",
    steps: int,
    split_steps: int,
    split_stride: int,
    tiles: int,
    STAGES: gl.constexpr,
    STORE_BUFFERS: gl.constexpr,  # a power of two
    TRANS_A: gl.constexpr,  # A is transposed in memory
    TRANS_B: gl.constexpr,
) -> None:
    s_a = gl.allocate_shared_memory(t_a.dtype, ring_shape(STAGES, t_a.block_shape), t_a.layout)
    s_b = gl.allocate_shared_memory(t_b.dtype, ring_shape(STAGES, t_b.block_shape), t_b.layout)
    s_a_flat, s_b_flat = _as_matrices(s_a), _as_matrices(s_b)
    s_full, s_empty = make_barriers(STAGES), make_barriers(STAGES)
    hopper.fence_async_shared()
    warp_specialize(
        [
            (_consumer, (t_result, p_result, p_bias, p_residual, s_a_flat, s_b_flat, s_full,
                         s_empty, order, batch, result, residual, bias, fused, steps, split_steps,
                         split_stride, tiles, STORE_BUFFERS, TRANS_A, TRANS_B)),
            (_producer, (t_a, t_b, s_a, s_b, s_full, s_empty, order, batch, steps,
                         split_steps, tiles, TRANS_A, TRANS_B)),
        ],
        [1],
        [56],
    )  # fmt: skip
