"""Fprop and dgrad from a halo.

    result[pixel, out] = sum over (tap, c) of source[pixel + tap, c] * filter[out, tap, c]

A tile is a box of BLOCK_M positions by BLOCK_N result channels, in blocks of 128 positions. A step
is one row of the filter, for BLOCK_K channels. One warp loads the planes and the filter's rows.
Eight warps multiply, and put each finished block into the result's ring. A last warp stores the
blocks from there, and fetches the residual into the stage that a block is about to take.
"""

from typing import TYPE_CHECKING

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from stridewise.ops.common.epilogue_kernel import activate, add_bias, add_residual
from stridewise.ops.common.indexing_kernel import divide
from stridewise.ops.conv.solvers.halo import ptx_kernel as ptx
from stridewise.ops.conv.solvers.halo import rings_kernel as rings
from stridewise.ops.conv.solvers.halo.gather_kernel import by_positions
from stridewise.runtime.jit.triton_compat import tma_load, tma_store, warp_specialize

if TYPE_CHECKING:
    from stridewise.ops.common.epilogue import Fused
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.pipeline_kernel import Descriptor, Shared
    from stridewise.ops.conv.solvers.halo.arguments import (
        Boxes,
        Halo,
        Operand,
        Ring,
        Schedule,
        Taps,
    )


@gluon.constexpr_function
def _span(channels: int, item: int, pixels_inner: bool) -> int:
    """The bytes in a row of a piece of a block: 32 positions, or as many channels as can be."""
    return 32 * item if pixels_inner else min(128, channels * item & -channels * item)


@gluon.constexpr_function
def _log2(power: int) -> int:
    return power.bit_length() - 1


@gluon.constexpr_function
def _staged_offset(i_sum: int, item: int, span: int, pixels_inner: bool) -> int:
    """Where a thread's sum lies in a block, from its first sum and before swizzling."""
    column, lower = i_sum // 4 * 8 + i_sum % 2, i_sum // 2 % 2
    if pixels_inner:
        return column * span + lower * 32
    return (column * item // span * 128 + lower * 8) * span + column * item % span


@gluon.jit
def _loader(
    t_source: "Descriptor",
    t_filter: "Descriptor",
    s_pages: "Shared",
    s_barriers: "Shared",
    schedule: "Schedule",
    boxes: "Boxes",
    halo: "Halo",
    weights: "Operand",
    planes: "Ring",
    rows: "Ring",
    TAPS: gl.constexpr,
    BLOCK_N: gl.constexpr,
    OUTS_INNER: gl.constexpr,
    PIXELS_INNER: gl.constexpr,
) -> None:
    plane_turn, row_turn, zero = rings.first_turn(1), rings.first_turn(1), gl.to_tensor(0)
    for i_tile in range(gl.program_id(0), schedule.tiles, gl.num_programs(0)):
        i_box, i_outs = divide(i_tile, schedule.out_tiles)
        w, h, d, n = rings.corner_of(boxes, i_box)
        loads = (i_tile < schedule.filter_tiles).to(gl.int32)
        for i_plane in range(schedule.planes):
            rings.wait_empty(planes, plane_turn)
            s_full = rings.expect(s_barriers, planes, plane_turn, planes.nbytes)
            for i in range(1 << boxes.shifts[4]):
                s_page = s_pages.index(rings.page_of(planes, plane_turn) + i * halo.plane_pages)
                corner = (w + (i << boxes.shifts[0]), h, d, n)
                rings.load_plane(t_source, s_page, s_full, halo, corner, i_plane, PIXELS_INNER)
            plane_turn = rings.next_turn(planes, plane_turn)
            i_outer, i_chunk = divide(i_plane, halo.planes[0])
            for i_row in range(schedule.rows):
                rings.wait_empty(rows, row_turn)
                s_row = rings.expect(s_barriers, rows, row_turn, rows.nbytes * loads)
                tap, channel = (i_outer * schedule.rows + i_row) * TAPS, i_chunk * halo.chunk
                for i in range(weights.pieces * loads):
                    out = i_outs * BLOCK_N + i * weights.piece_channels
                    at = (zero, zero, tap) + ((channel, out) if OUTS_INNER else (out, channel))
                    i_page = rings.page_of(rows, row_turn) + i * weights.piece_pages
                    tma_load(t_filter, at, s_row, s_pages.index(i_page))
                row_turn = rings.next_turn(rows, row_turn)


@gluon.jit
def _move_block(
    t_map: "Descriptor",
    s_pages: "Shared",
    s_full: "Shared | None",
    i_page: gl.tensor,
    i_block: gl.tensor,
    schedule: "Schedule",
    boxes: "Boxes",
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    PIXELS_INNER: gl.constexpr,
) -> None:
    """Loads this program's block number `i_block` if a barrier is given, and else stores it."""
    ITEM: gl.constexpr = t_map.dtype.primitive_bitwidth // 8
    SPAN: gl.constexpr = _span(BLOCK_N, ITEM, PIXELS_INNER)
    PIECES: gl.constexpr = 4 if PIXELS_INNER else BLOCK_N * ITEM // SPAN
    i_tile = gl.program_id(0) + i_block // (BLOCK_M // 128) * gl.num_programs(0)
    i_box, i_outs = divide(i_tile, schedule.out_tiles)
    corner = rings.corner_of(boxes, i_box)
    for i in range(PIECES):
        rest, at = i_block % (BLOCK_M // 128) * 128 + (32 * i if PIXELS_INNER else 0), ()
        for axis in gl.static_range(4):
            at = at + (corner[axis] + (rest & ((1 << boxes.shifts[axis]) - 1)),)
            rest = rest >> boxes.shifts[axis]
        at = (at[0] + (rest << boxes.shifts[0]), at[1], at[2], at[3])
        out = i_outs * BLOCK_N + (0 if PIXELS_INNER else i * (SPAN // ITEM))
        s_piece = s_pages.index(i_page + i * (BLOCK_N * ITEM // 8 // PIECES))
        if s_full is None:
            tma_store(t_map, rings.coordinates(at, out, PIXELS_INNER), s_piece)
        else:
            tma_load(t_map, rings.coordinates(at, out, PIXELS_INNER), s_full, s_piece)


@gluon.jit
def _storer(
    t_result: "Descriptor",
    t_residual: "Descriptor | None",
    s_pages: "Shared",
    s_barriers: "Shared",
    schedule: "Schedule",
    boxes: "Boxes",
    results: "Ring",
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    PIXELS_INNER: gl.constexpr,
) -> None:
    tiles = gl.cdiv(schedule.tiles - gl.program_id(0), gl.num_programs(0))
    blocks, turn = tiles * (BLOCK_M // 128), rings.first_turn(1)
    for i_next in range(blocks + results.stages):
        i_page, i_done = rings.page_of(results, turn), i_next - results.stages
        if i_done >= 0:
            rings.wait_empty(results, turn)
            _move_block(
                t_result, s_pages, None, i_page, i_done, schedule, boxes,
                BLOCK_M, BLOCK_N, PIXELS_INNER,
            )  # fmt: skip
            tma.store_wait(0)
        if i_next < blocks:
            s_full = rings.expect(s_barriers, results, turn, results.nbytes)
            if t_residual is not None:
                _move_block(
                    t_residual, s_pages, s_full, i_page, i_next, schedule, boxes,
                    BLOCK_M, BLOCK_N, PIXELS_INNER,
                )  # fmt: skip
        turn = rings.next_turn(results, turn)


@gluon.jit
def _finish(
    b_sum: gl.tensor, b_residual: "gl.tensor | None", table: "Tensors | None", fused: "Fused"
) -> gl.tensor:
    if table is not None:
        b_sum = add_bias(b_sum, table[0], table[1] if fused.SCALED else None)
    if b_residual is not None:
        b_sum = add_residual(b_sum, b_residual, fused.alpha)
    return activate(b_sum, fused.ACTIVATION, fused.slope)


@gluon.jit
def _load_bias(
    p_bias, o_first: gl.tensor, outs: int, fused: "Fused", BLOCK_N: gl.constexpr
) -> "tuple[Tensors, ...]":
    """The bias and the scale of each of a thread's columns."""
    tables = ()
    for i in gl.static_range(BLOCK_N // 4):
        p_own = p_bias + gl.minimum(o_first + (i // 2 * 8 + i % 2), outs - 1) * fused.bias_stride
        b_bias = gl.load(p_own)
        tables = tables + ((b_bias, gl.load(p_own + 1) if fused.SCALED else b_bias),)
    return tables


@gluon.jit
def _stage_block(
    o_first: gl.tensor,
    sums: "Tensors",
    tables: "tuple[Tensors, ...] | None",
    fused: "Fused",
    DTYPE: gl.constexpr,
    RESIDUAL: gl.constexpr,
    PIXELS_INNER: gl.constexpr,
) -> None:
    """Puts a block into its stage, a word at a time, over the residual if there is one."""
    ITEM: gl.constexpr = DTYPE.primitive_bitwidth // 8
    SPAN: gl.constexpr = _span(2 * len(sums), ITEM, PIXELS_INNER)
    # The bit of a sum's index that tells the halves of a word apart.
    HALF: gl.constexpr = 0 if ITEM == 4 else 2 if PIXELS_INNER else 1
    for i in gl.static_range(len(sums)):
        if (i & HALF) == 0:
            _stage_word(
                o_first, sums[i], sums[i + HALF],
                None if tables is None else tables[i // 4 * 2 + i % 2],
                None if tables is None else tables[i // 4 * 2 + (i + HALF) % 2],
                fused, _staged_offset(i, ITEM, SPAN, PIXELS_INNER), SPAN, DTYPE, RESIDUAL,
            )  # fmt: skip


@gluon.jit
def _stage_word(
    o_first: gl.tensor,
    b_low: gl.tensor,
    b_high: gl.tensor,
    low_table: "Tensors | None",
    high_table: "Tensors | None",
    fused: "Fused",
    OFFSET: gl.constexpr,
    SPAN: gl.constexpr,
    DTYPE: gl.constexpr,
    RESIDUAL: gl.constexpr,
) -> None:
    # The swizzle repeats every 8 rows, so few addresses need a register.
    o_at = ptx.swizzled(o_first + OFFSET % (8 * SPAN), SPAN) + (OFFSET - OFFSET % (8 * SPAN))
    ptx.store_word(
        o_at, _finish_word(o_at, b_low, b_high, low_table, high_table, fused, DTYPE, RESIDUAL)
    )


@gluon.jit
def _finish_word(
    o_at: gl.tensor,
    b_low: gl.tensor,
    b_high: gl.tensor,
    low_table: "Tensors | None",
    high_table: "Tensors | None",
    fused: "Fused",
    DTYPE: gl.constexpr,
    RESIDUAL: gl.constexpr,
) -> gl.tensor:
    if RESIDUAL:
        b_old = ptx.load_word(o_at)
    if DTYPE.is_fp32():
        b_low = _finish(
            b_low, b_old.to(DTYPE, bitcast=True) if RESIDUAL else None, low_table, fused
        )
        b_word = b_low.to(gl.int32, bitcast=True)
    else:
        if RESIDUAL:
            b_first = b_old.to(gl.int16).to(DTYPE, bitcast=True)
            b_second = (b_old >> 16).to(gl.int16).to(DTYPE, bitcast=True)
        b_low = _finish(b_low, b_first if RESIDUAL else None, low_table, fused)
        b_high = _finish(b_high, b_second if RESIDUAL else None, high_table, fused)
        b_word = ptx.pack(b_low, b_high, DTYPE)
    return b_word


@gluon.jit
def _multiply_row(
    blocks: "tuple[Tensors, ...]",
    o_blocks: "Tensors",
    o_plane: gl.tensor,
    low: gl.tensor,
    high: gl.tensor,
    halo: "Halo",
    taps: "Taps",
    FIRST: gl.constexpr,
    COUNT: gl.constexpr,
    K_STEP: gl.constexpr,
    BLOCK_K: gl.constexpr,
    DTYPE: gl.constexpr,
    OUTS_INNER: gl.constexpr,
    PIXELS_INNER: gl.constexpr,
) -> "tuple[Tensors, ...]":
    """Starts one wgmma step for each tap of a filter's row, for COUNT of the blocks."""
    ITEM: gl.constexpr = DTYPE.primitive_bitwidth // 8
    BLOCK_N: gl.constexpr = 2 * len(blocks[0])
    # A tap of the filter, and a step within it, in units of 16 bytes.
    ROW: gl.constexpr = _span(BLOCK_N, ITEM, False) // 16
    TAP: gl.constexpr = BLOCK_K * ROW if OUTS_INNER else BLOCK_N * BLOCK_K * ITEM // 16
    STEP: gl.constexpr = 16 * ROW if OUTS_INNER else 2
    fragments = ()
    for i in gl.static_range(FIRST, FIRST + COUNT):
        o_at = o_blocks[i] + o_plane
        fragments = fragments + (
            by_positions(o_at, halo, taps, K_STEP, BLOCK_K * ITEM, ITEM, PIXELS_INNER),
        )
    ptx.begin_products()
    updated = ()
    for i in gl.static_range(len(blocks)):
        sums = blocks[i]
        if i >= FIRST and i < FIRST + COUNT:
            for j in gl.static_range(len(taps.OFFSETS)):
                at = low + (j * TAP + K_STEP * STEP)
                sums = ptx.multiply_add(sums, fragments[i - FIRST][j], at, high, DTYPE, OUTS_INNER)
        updated = updated + (sums,)
    ptx.end_products()
    return updated


@gluon.jit
def _consumer(
    p_bias,
    schedule: "Schedule",
    halo: "Halo",
    taps: "Taps",
    weights: "Operand",
    planes: "Ring",
    rows: "Ring",
    results: "Ring",
    fused: "Fused",
    outs: int,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    AT_ONCE: gl.constexpr,
    DTYPE: gl.constexpr,
    RESIDUAL: gl.constexpr,
    OUTS_INNER: gl.constexpr,
    PIXELS_INNER: gl.constexpr,
) -> None:
    ITEM: gl.constexpr = DTYPE.primitive_bitwidth // 8
    SPAN: gl.constexpr = _span(BLOCK_N, ITEM, PIXELS_INNER)
    o_thread = ptx.threads()
    o_warp, o_g, o_q = o_thread >> 5, (o_thread >> 2) & 7, o_thread & 3
    if PIXELS_INNER:
        o_position, o_lane = o_g * (4 // ITEM), o_q * (4 // ITEM) * halo.channel_stride
        o_staged = ((o_warp >> 1) * BLOCK_N + 2 * o_q) * SPAN + (o_warp & 1) * (SPAN // 2) + 4 * o_g
    else:
        o_position, o_lane = o_thread & 15, o_thread & 16
        o_staged = (16 * o_warp + o_g) * SPAN + 2 * ITEM * o_q
    o_blocks = ()
    for i in gl.static_range(BLOCK_M // 128):
        o_index = 128 * i + 16 * o_warp + o_position
        o_block = rings.offset_of(o_index, halo.bit_strides, 0, _log2(BLOCK_M))
        o_blocks = o_blocks + (o_block + o_lane + halo.first_tap,)

    plane_turn, row_turn, turn = rings.first_turn(0), rings.first_turn(0), rings.first_turn(0)
    for i_tile in range(gl.program_id(0), schedule.tiles, gl.num_programs(0)):
        blocks, i_row = ptx.zeros(BLOCK_M // 128, BLOCK_N), gl.to_tensor(0)
        # If the loop might not run, ptxas would serialise the wgmma instructions.
        for i_step in range(gl.maximum(schedule.planes * schedule.rows, 1)):
            o_plane = rings.wait_full(planes, plane_turn) + i_row * halo.tap_strides[1]
            low = weights.low + (rings.wait_full(rows, row_turn) >> 4)
            for k in gl.static_range(BLOCK_K * ITEM // 32):
                for i in gl.static_range(0, BLOCK_M // 128, AT_ONCE):
                    blocks = _multiply_row(
                        blocks, o_blocks, o_plane, low, weights.high, halo, taps,
                        i, AT_ONCE, k, BLOCK_K, DTYPE, OUTS_INNER, PIXELS_INNER,
                    )  # fmt: skip
                    if i + k == 0:  # the last step's products have now finished
                        rings.release_previous(rows, row_turn, i_step > 0)
            row_turn = rings.next_turn(rows, row_turn)
            ends = i_row == schedule.rows - 1
            rings.release(planes, plane_turn, ends)
            i_stage, parity = rings.next_turn(planes, plane_turn)
            plane_turn = (
                gl.where(ends, i_stage, plane_turn[0]),
                gl.where(ends, parity, plane_turn[1]),
            )
            i_row = gl.where(ends, 0, i_row + 1)
        if p_bias is not None:
            o_first = divide(i_tile, schedule.out_tiles)[1] * BLOCK_N + 2 * o_q
            tables = _load_bias(p_bias, o_first, outs, fused, BLOCK_N)
        blocks = ptx.finished(blocks)
        rings.release_previous(rows, row_turn, True)

        for i in gl.static_range(BLOCK_M // 128):
            _stage_block(
                rings.wait_full(results, turn) + o_staged, blocks[i],
                None if p_bias is None else tables, fused, DTYPE, RESIDUAL, PIXELS_INNER,
            )  # fmt: skip
            ptx.run("fence.proxy.async.shared::cta;", "=r", ())
            rings.release(results, turn, True)
            turn = rings.next_turn(results, turn)


@gluon.jit
def stridewise_conv_halo_fprop_dgrad(
    t_source: "Descriptor",
    t_filter: "Descriptor",
    t_result: "Descriptor",
    t_residual: "Descriptor | None",
    p_bias,
    schedule: "Schedule",
    boxes: "Boxes",
    halo: "Halo",
    taps: "Taps",
    weights: "Operand",
    planes: "Ring",
    rows: "Ring",
    results: "Ring",
    fused: "Fused",
    outs: int,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    AT_ONCE: gl.constexpr,  # blocks whose fragments are gathered together
    PAGES: gl.constexpr,
    OUTS_INNER: gl.constexpr,  # of the filter
    PIXELS_INNER: gl.constexpr,  # of the source and the result
) -> None:
    s_pages, s_barriers = rings.make_pages(t_source, PAGES)
    RESIDUAL: gl.constexpr = t_residual is not None
    TAPS: gl.constexpr = len(taps.OFFSETS)
    warp_specialize(
        [
            (_consumer, (
                p_bias, schedule, halo, taps, weights, planes, rows, results, fused, outs, BLOCK_M,
                BLOCK_N, BLOCK_K, AT_ONCE, t_source.dtype, RESIDUAL, OUTS_INNER, PIXELS_INNER,
            )),
            (_loader, (
                t_source, t_filter, s_pages, s_barriers, schedule, boxes, halo, weights, planes,
                rows, TAPS, BLOCK_N, OUTS_INNER, PIXELS_INNER,
            )),
            (_storer, (
                t_result, t_residual, s_pages, s_barriers, schedule, boxes, results,
                BLOCK_M, BLOCK_N, PIXELS_INNER,
            )),
        ],
        [1, 1],
        [56, 56],
    )  # fmt: skip
