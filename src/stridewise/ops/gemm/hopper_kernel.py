"""result[row, column] = epilogue(scale * sum over terms of left[row, term] * right[term, column]).

On Hopper, and persistent: one warp loads ahead with TMA, also across tiles, while the others
multiply. A tile leaves in slices of 64 columns: through TMA, or through pointers if it is a part
of a sum or its rows do not start on 16-byte boundaries.
"""

from typing import TYPE_CHECKING, Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from stridewise.ops.common.arithmetic_kernel import activate
from stridewise.ops.common.indexing_kernel import walk
from stridewise.ops.common.pipeline_kernel import (
    advance,
    flat_layout,
    make_barriers,
    operand,
    release_previous,
    ring_shape,
    sliced,
    sum_layout,
)
from stridewise.ops.gemm.product_kernel import find_tile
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
    from stridewise.ops.common.pipeline_kernel import Shared
    from stridewise.ops.common.walks import Walk
    from stridewise.ops.gemm.product import Batch, Order, Walks

Map = Any  # a TMA descriptor


@gluon.constexpr_function
def _store_layout(vector_width: int, warps: int) -> Any:
    """Neighbouring threads take neighbouring vectors of a slice's row."""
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
def _locate(
    walks: "Walks", i_rows: gl.tensor, i_columns: gl.tensor, b_like: gl.tensor
) -> "Tensors":
    LAYOUT: gl.constexpr = b_like.type.layout
    o_row, m_row = walk(walks.rows, i_rows, _line(b_like.shape[0], 0, LAYOUT))
    o_column, m_column = walk(walks.columns, i_columns, _line(b_like.shape[1], 1, LAYOUT))
    return o_row + o_column, m_row & m_column


@gluon.jit
def _load(
    t_left: "Map",
    t_right: "Map",
    s_left: "Shared",
    s_right: "Shared",
    s_full: "Shared",
    s_empty: "Shared",
    order: "Order",
    batch: "Batch",
    steps: int,
    split_steps: int,
    tiles: int,
    FLIP_LEFT: gl.constexpr,
    FLIP_RIGHT: gl.constexpr,
) -> None:
    BM: gl.constexpr = s_left.shape[3 if FLIP_LEFT else 2]
    BK: gl.constexpr = s_left.shape[2 if FLIP_LEFT else 3]
    BN: gl.constexpr = s_right.shape[2 if FLIP_RIGHT else 3]
    NBYTES: gl.constexpr = t_left.block_type.nbytes + t_right.block_type.nbytes
    i_stage, parity = gl.to_tensor(0), gl.to_tensor(1)
    for i_tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        i_rows, i_columns, i_split, i_batch = find_tile(i_tile, order)
        row, column = i_rows * BM, i_columns * BN
        i_left = gl.where(batch.left != 0, i_batch, 0)
        i_right = gl.where(batch.right != 0, i_batch, 0)
        i_first = i_split * split_steps
        for term in range(i_first * BK, gl.minimum(i_first + split_steps, steps) * BK, BK):
            s_ready = s_full.index(i_stage)
            mbarrier.wait(s_empty.index(i_stage), parity)
            mbarrier.expect(s_ready, NBYTES)
            at = [i_left, term, row] if FLIP_LEFT else [i_left, row, term]
            tma_load(t_left, at, s_ready, s_left.index(i_stage))
            at = [i_right, column, term] if FLIP_RIGHT else [i_right, term, column]
            tma_load(t_right, at, s_ready, s_right.index(i_stage))
            i_stage, parity = advance(i_stage, parity, s_full.shape[0])


@gluon.jit
def _multiply(
    t_result: "Map",
    p_result,
    p_bias,
    p_residual,
    s_left: "Shared",
    s_right: "Shared",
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
    BUFFERS: gl.constexpr,
    FLIP_LEFT: gl.constexpr,
    FLIP_RIGHT: gl.constexpr,
) -> None:
    BM: gl.constexpr = s_left.shape[2 if FLIP_LEFT else 1]
    BN: gl.constexpr = s_right.shape[1 if FLIP_RIGHT else 2]
    SLICES: gl.constexpr = BN // 64
    DTYPE: gl.constexpr = p_result.dtype.element_ty
    LAYOUT: gl.constexpr = sum_layout(BN, num_warps(), s_left.dtype.primitive_bitwidth)
    if t_result is not None:
        s_result = gl.allocate_shared_memory(
            DTYPE, ring_shape(BUFFERS, t_result.block_shape), t_result.layout
        )
        s_staged = _as_matrices(s_result)
    i_stage, parity, i_buffer = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for i_tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        i_rows, i_columns, i_split, i_batch = find_tile(i_tile, order)
        if p_bias is not None:
            o_bias, m_bias = walk(bias, i_columns, _line(BN, 1, LAYOUT))
            b_bias = gl.load(p_bias + o_bias, m_bias)

        b_sum = gl.zeros([BM, BN], gl.float32, LAYOUT)
        count = gl.minimum(split_steps, steps - i_split * split_steps)
        for i_step in range(count):
            mbarrier.wait(s_full.index(i_stage), parity)
            s_rows = operand(s_left, i_stage, FLIP_LEFT)
            s_columns = operand(s_right, i_stage, FLIP_RIGHT)
            pending = hopper.warpgroup_mma(s_rows, s_columns, b_sum, is_async=True)
            b_sum = hopper.warpgroup_mma_wait(1, deps=(pending,))
            release_previous(s_empty, i_stage, i_step > 0)
            i_stage, parity = advance(i_stage, parity, s_full.shape[0])
        b_sum = hopper.warpgroup_mma_wait(0, deps=(b_sum,))
        release_previous(s_empty, i_stage, count > 0)

        b_sum *= batch.scale
        if p_bias is not None:
            b_sum += b_bias.to(gl.float32)
        slices = sliced(b_sum, SLICES)
        for i in gl.static_range(SLICES):
            b_slice, i_slice = slices[i], i_columns * SLICES + i
            if p_residual is not None:
                o_tile, m_tile = _locate(residual, i_rows, i_slice, b_slice)
                b_residual = gl.load(p_residual + i_batch * batch.residual + o_tile, m_tile)
                b_slice += fused.alpha * b_residual.to(gl.float32)
            b_slice = activate(b_slice, fused.ACTIVATION).to(DTYPE)
            if t_result is not None:
                tma.store_wait(BUFFERS - 1)
                barrier()
                s_staged.index(i_buffer).store(b_slice)
                hopper.fence_async_shared()
                barrier()
                at = [i_batch, i_rows * BM, i_slice * 64]
                tma_store(t_result, at, s_result.index(i_buffer))
                i_buffer = (i_buffer + 1) & (BUFFERS - 1)
            else:
                b_rows = gl.convert_layout(b_slice, _store_layout(result.columns.VEC, num_warps()))
                o_tile, m_tile = _locate(result, i_rows, i_slice, b_rows)
                p_matrix = p_result + (i_batch * batch.result + i_split * split_stride)
                gl.store(p_matrix + o_tile, b_rows, m_tile)
    if t_result is not None:
        tma.store_wait(0)
        s_result._keep_alive()


@gluon.jit
def stridewise_gemm_hopper(
    t_left: "Map",
    t_right: "Map",
    t_result: "Map",  # None if it leaves through `p_result`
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
    BUFFERS: gl.constexpr,  # a power of two
    FLIP_LEFT: gl.constexpr,  # the factor lies transposed in memory
    FLIP_RIGHT: gl.constexpr,
) -> None:
    s_left = gl.allocate_shared_memory(
        t_left.dtype, ring_shape(STAGES, t_left.block_shape), t_left.layout
    )
    s_right = gl.allocate_shared_memory(
        t_right.dtype, ring_shape(STAGES, t_right.block_shape), t_right.layout
    )
    s_left_flat, s_right_flat = _as_matrices(s_left), _as_matrices(s_right)
    s_full, s_empty = make_barriers(STAGES), make_barriers(STAGES)
    hopper.fence_async_shared()
    warp_specialize(
        [
            (_multiply, (t_result, p_result, p_bias, p_residual, s_left_flat, s_right_flat, s_full,
                         s_empty, order, batch, result, residual, bias, fused, steps, split_steps,
                         split_stride, tiles, BUFFERS, FLIP_LEFT, FLIP_RIGHT)),
            (_load, (t_left, t_right, s_left, s_right, s_full, s_empty, order, batch, steps,
                     split_steps, tiles, FLIP_LEFT, FLIP_RIGHT)),
        ],
        [1],
        [56],
    )  # fmt: skip
