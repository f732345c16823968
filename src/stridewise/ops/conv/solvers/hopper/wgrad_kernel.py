"""Wgrad as an implicit GEMM on Hopper.

    w[out, tap, channel] = sum over pixels of y[pixel, out] * x[pixel + tap, channel]

A tile is BLOCK_N output channels by BLOCK_M (tap, channel) columns, summed over one split of the
boxes of positions. The columns come in chunks. A chunk is some channels of one tap, and so one TMA
load of the moved box. The chunks fill one or two panels, since a wgmma's width must be a power of
two and three taps are not. One producer warp loads, and the consumer warps multiply.
"""

from typing import TYPE_CHECKING

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from stridewise.ops.common.indexing_kernel import digits, divide
from stridewise.ops.common.pipeline_kernel import (
    accumulator_layout,
    advance,
    make_barriers,
    make_panel,
    operand,
    release_previous,
    sliced,
)
from stridewise.runtime.jit.triton_compat import num_warps, tma_load, warp_specialize

if TYPE_CHECKING:
    from stridewise.ops.common.pipeline_kernel import Descriptor, Shared
    from stridewise.ops.conv.common.geometry import Axis
    from stridewise.ops.conv.solvers.hopper.arguments import Boxes, Columns, Groups, SplitSchedule


@gluon.jit
def _producer(
    t_x: "Descriptor",
    t_y: "Descriptor",
    s_x: "Shared",
    s_tail: "Shared",
    s_y: "Shared",
    s_full: "Shared",
    s_empty: "Shared",
    schedule: "SplitSchedule",
    groups: "Groups | None",
    boxes: "Boxes",
    axes: "tuple[Axis, ...]",
    columns: "Columns",
    PIXELS_INNER: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = s_full.shape[0]
    MAIN: gl.constexpr = s_x.shape[0] // STAGES
    CHUNKS: gl.constexpr = MAIN if s_tail is None else MAIN + s_tail.shape[0] // STAGES
    NBYTES: gl.constexpr = CHUNKS * t_x.block_type.nbytes + t_y.block_type.nbytes
    i_stage, parity = gl.to_tensor(0), gl.to_tensor(1)
    for i_tile in range(gl.program_id(0), schedule.tiles, gl.num_programs(0)):
        i_outs, i_columns, i_split = digits(i_tile, schedule.order)
        moves = ()
        for j in gl.static_range(CHUNKS):
            # A chunk past the end wraps around and is never stored: zero fill would be slower.
            i_chunk, j_w, j_h, j_d, _ = digits(i_columns * CHUNKS + j, columns.order)
            channel = i_chunk * s_x.shape[5]
            if groups is not None:
                channel += divide(i_outs, groups.tiles)[0] * groups.channels
            moves = moves + (
                (channel, j_w * axes[0].reach, j_h * axes[1].reach, j_d * axes[2].reach),
            )
        i_first = i_split * schedule.steps
        for i_box in range(i_first, gl.minimum(i_first + schedule.steps, schedule.boxes)):
            i_w, i_h, i_d, i_n = digits(i_box, boxes.counts)
            shifts = boxes.shifts
            w, h, d, n = i_w << shifts[0], i_h << shifts[1], i_d << shifts[2], i_n << shifts[3]
            x_w = w * axes[0].step + axes[0].origin
            x_h = h * axes[1].step + axes[1].origin
            x_d = d * axes[2].step + axes[2].origin
            s_ready = s_full.index(i_stage)
            mbarrier.wait(s_empty.index(i_stage), parity)
            mbarrier.expect(s_ready, NBYTES)
            if PIXELS_INNER:
                at = [n, d, h, i_outs * s_y.shape[4], w]
            else:
                at = [n, d, h, w, i_outs * s_y.shape[5]]
            tma_load(t_y, at, s_ready, s_y.index(i_stage))
            for j in gl.static_range(CHUNKS):
                at = [n, x_d + moves[j][3], x_h + moves[j][2], x_w + moves[j][1], moves[j][0]]
                if j < MAIN:
                    s_chunk = s_x.index(i_stage * MAIN + j)
                else:
                    s_chunk = s_tail.index(i_stage * (CHUNKS - MAIN) + (j - MAIN))
                tma_load(t_x, at, s_ready, s_chunk)
            i_stage, parity = advance(i_stage, parity, STAGES)


@gluon.jit
def _store(
    p_w,
    b_sum: gl.tensor,
    i_chunk: gl.tensor,
    i_out: gl.tensor,
    i_split: gl.tensor,
    columns: "Columns",
    outs: int,
    CHUNK: gl.constexpr,
) -> None:
    """The result is dense, [split, out, tap, channel]. Offsets count runs of VEC channels."""
    VEC: gl.constexpr = columns.VEC
    o_column = gl.arange(0, b_sum.shape[1], gl.SliceLayout(0, b_sum.type.layout))
    o_tap, o_chunk = divide(i_chunk + o_column // CHUNK, columns.order[0])
    o_run = o_chunk * (CHUNK // VEC) + o_column // VEC % (CHUNK // VEC)
    m_column = (o_tap < columns.taps) & (o_run < columns.runs)
    o_entry = (o_tap * columns.runs + o_run) * VEC + o_column % VEC
    o_out = i_out + gl.arange(0, b_sum.shape[0], gl.SliceLayout(1, b_sum.type.layout))
    o_row = (i_split * outs + o_out) * (columns.taps * columns.runs) * VEC
    gl.store(
        p_w + (o_row[:, None] + o_entry[None, :]),
        b_sum.to(p_w.dtype.element_ty),
        (o_out < outs)[:, None] & m_column[None, :],
    )


@gluon.jit
def _store_panel(
    p_w,
    b_sum: gl.tensor,
    i_chunk: gl.tensor,
    i_out: gl.tensor,
    i_split: gl.tensor,
    columns: "Columns",
    outs: int,
    CHUNK: gl.constexpr,
) -> None:
    """A thread's sums come in pairs, which fill half a sector in 16 bits. So those are first
    rearranged into vectors, a chunk at a time."""
    if p_w.dtype.element_ty.is_fp32():
        _store(p_w, b_sum, i_chunk, i_out, i_split, columns, outs, CHUNK)
    else:
        LAYOUT: gl.constexpr = gl.BlockedLayout(
            [1, 8], [256 // CHUNK, CHUNK // 8], [num_warps(), 1], [1, 0]
        )
        chunks = sliced(b_sum.to(p_w.dtype.element_ty), b_sum.shape[1] // CHUNK)
        for i in gl.static_range(len(chunks)):
            b_chunk = gl.convert_layout(chunks[i], LAYOUT)
            _store(p_w, b_chunk, i_chunk + i, i_out, i_split, columns, outs, CHUNK)


@gluon.jit
def _zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, accumulator_layout(COLUMNS, num_warps(), 16))


@gluon.jit
def _consumer(
    p_w,
    s_x: "Shared",
    s_tail: "Shared",
    s_y: "Shared",
    s_full: "Shared",
    s_empty: "Shared",
    schedule: "SplitSchedule",
    columns: "Columns",
    outs: int,
    BLOCK_M: gl.constexpr,
    CHUNK: gl.constexpr,
    PIXELS_INNER: gl.constexpr,
) -> None:
    BLOCK_N: gl.constexpr = s_y.shape[1 if PIXELS_INNER else 2]
    i_stage, parity = gl.to_tensor(0), gl.to_tensor(0)
    for i_tile in range(gl.program_id(0), schedule.tiles, gl.num_programs(0)):
        i_outs, i_columns, i_split = digits(i_tile, schedule.order)
        steps = gl.minimum(schedule.steps, schedule.boxes - i_split * schedule.steps)
        b_sum = _zeros(BLOCK_N, s_x.shape[2])
        if s_tail is not None:
            b_tail = _zeros(BLOCK_N, s_tail.shape[2])
        for i_step in range(steps):
            mbarrier.wait(s_full.index(i_stage), parity)
            s_grad = operand(s_y, i_stage, not PIXELS_INNER)
            pending = hopper.warpgroup_mma(s_grad, s_x.index(i_stage), b_sum, is_async=True)
            if s_tail is None:
                b_sum = hopper.warpgroup_mma_wait(1, deps=(pending,))
            else:
                second = hopper.warpgroup_mma(s_grad, s_tail.index(i_stage), b_tail, is_async=True)
                b_sum, b_tail = hopper.warpgroup_mma_wait(2, deps=(pending, second))
            release_previous(s_empty, i_stage, i_step > 0)
            i_stage, parity = advance(i_stage, parity, s_full.shape[0])
        if s_tail is None:
            b_sum = hopper.warpgroup_mma_wait(0, deps=(b_sum,))
        else:
            b_sum, b_tail = hopper.warpgroup_mma_wait(0, deps=(b_sum, b_tail))
        release_previous(s_empty, i_stage, steps > 0)

        i_chunk = i_columns * (BLOCK_M // CHUNK)
        _store_panel(p_w, b_sum, i_chunk, i_outs * BLOCK_N, i_split, columns, outs, CHUNK)
        if s_tail is not None:
            i_chunk += s_x.shape[2] // CHUNK
            _store_panel(p_w, b_tail, i_chunk, i_outs * BLOCK_N, i_split, columns, outs, CHUNK)


@gluon.jit
def stridewise_conv_hopper_wgrad(
    t_x: "Descriptor",
    t_y: "Descriptor",
    p_w,
    schedule: "SplitSchedule",
    groups: "Groups | None",
    boxes: "Boxes",
    axes: "tuple[Axis, ...]",
    columns: "Columns",
    outs: int,
    BLOCK_M: gl.constexpr,
    TAIL: gl.constexpr,  # columns in the second panel
    STAGES: gl.constexpr,
    PIXELS_INNER: gl.constexpr,  # of y
) -> None:
    CHUNK: gl.constexpr = t_x.block_shape[4]
    s_x, s_x_flat = make_panel(t_x, STAGES, BLOCK_M - TAIL)
    s_y, s_y_flat = make_panel(t_y, STAGES, t_y.block_shape[4])
    if TAIL > 0:
        s_tail, s_tail_flat = make_panel(t_x, STAGES, TAIL)
    else:
        s_tail: gl.constexpr = None  # type: ignore[no-redef]
        s_tail_flat: gl.constexpr = None  # type: ignore[no-redef]
    s_full, s_empty = make_barriers(STAGES), make_barriers(STAGES)
    hopper.fence_async_shared()
    warp_specialize(
        [
            (
                _consumer,
                (
                    p_w,
                    s_x_flat,
                    s_tail_flat,
                    s_y_flat,
                    s_full,
                    s_empty,
                    schedule,
                    columns,
                    outs,
                    BLOCK_M,
                    CHUNK,
                    PIXELS_INNER,
                ),
            ),
            (
                _producer,
                (
                    t_x,
                    t_y,
                    s_x,
                    s_tail,
                    s_y,
                    s_full,
                    s_empty,
                    schedule,
                    groups,
                    boxes,
                    axes,
                    columns,
                    PIXELS_INNER,
                ),
            ),
        ],
        [1],
        [72],
    )
