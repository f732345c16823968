"""Wgrad from a halo.

    w[out, tap, channel] = sum over pixels of y[pixel, out] * x[pixel + tap, channel]

A tile is the units of a set of planes by BLOCK_N output channels, summed over one split of the
boxes. One warp loads a box of y and its planes of x. Eight warps multiply, each with UNITS units.
"""

from typing import TYPE_CHECKING

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from stridewise.ops.common.indexing_kernel import digits
from stridewise.ops.conv.solvers.halo import ptx_kernel as ptx
from stridewise.ops.conv.solvers.halo import rings_kernel as rings
from stridewise.ops.conv.solvers.halo.gather_kernel import by_channels
from stridewise.runtime.jit.triton_compat import tma_load, warp_specialize

if TYPE_CHECKING:
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.pipeline_kernel import Descriptor, Shared
    from stridewise.ops.conv.solvers.halo.arguments import (
        Boxes,
        Halo,
        Operand,
        Ring,
        SplitSchedule,
        Taps,
        Units,
    )


@gluon.jit
def _loader(
    t_x: "Descriptor",
    t_y: "Descriptor",
    s_pages: "Shared",
    s_barriers: "Shared",
    schedule: "SplitSchedule",
    boxes: "Boxes",
    halo: "Halo",
    grads: "Operand",
    ring: "Ring",
    BLOCK_N: gl.constexpr,
    PIXELS_INNER: gl.constexpr,
) -> None:
    """Each segment in a stage has the pieces of y, and then the planes."""
    turn = rings.first_turn(1)
    for i_tile in range(gl.program_id(0), schedule.tiles, gl.num_programs(0)):
        i_outs, i_set, i_split = digits(i_tile, schedule.order)
        i_first = i_split * schedule.split_boxes
        for i_box in range(i_first, gl.minimum(i_first + schedule.split_boxes, schedule.boxes)):
            w, h, d, n = rings.corner_of(boxes, i_box)
            rings.wait_empty(ring, turn)
            s_full = rings.expect(s_barriers, ring, turn, ring.nbytes)
            i_page = rings.page_of(ring, turn)
            for i_segment in range(1 << boxes.shifts[4]):
                corner = (w + (i_segment << boxes.shifts[0]), h, d, n)
                for i in range(grads.pieces):
                    out = i_outs * BLOCK_N + i * grads.piece_channels
                    at = rings.coordinates(corner, out, PIXELS_INNER)
                    tma_load(t_y, at, s_full, s_pages.index(i_page))
                    i_page += grads.piece_pages
                for i in range(i_set * schedule.planes, (i_set + 1) * schedule.planes):
                    s_page = s_pages.index(i_page)
                    rings.load_plane(t_x, s_page, s_full, halo, corner, i, PIXELS_INNER)
                    i_page += halo.plane_pages
            turn = rings.next_turn(ring, turn)


@gluon.jit
def _store(
    p_w,
    blocks: "tuple[Tensors, ...]",
    i_tile: gl.tensor,
    schedule: "SplitSchedule",
    halo: "Halo",
    units: "Units",
    outs: int,
    TAPS: gl.constexpr,
) -> None:
    """The result is dense, [split, out, tap, channel]."""
    i_outs, i_set, i_split = digits(i_tile, schedule.order)
    o_thread, taps = ptx.threads(), units.taps
    o_out = i_outs * (2 * len(blocks[0])) + 2 * (o_thread & 3)
    out_stride = taps[0] * taps[1] * taps[2] * units.channels
    for i in gl.static_range(len(blocks)):
        j_w, j_h, o_run, o_plane = digits(i // TAPS * 8 + (o_thread >> 5), units.order)
        o_chunk, outer_h, j_d, o_past = digits(i_set * schedule.planes + o_plane, halo.planes)
        o_channel = o_chunk * halo.chunk + 16 * o_run + ((o_thread >> 2) & 7)
        o_tap = (j_d * taps[1] + outer_h + j_h) * taps[0] + j_w + i % TAPS
        o_first = (i_split * outs + o_out) * out_stride + o_tap * units.channels + o_channel
        o_room = gl.where((o_plane < schedule.planes) & (o_past == 0), outs - o_out, 0)
        for j in gl.static_range(len(blocks[i])):
            m_entry = (j // 4 * 8 + j % 2 < o_room) & (o_channel + j % 4 // 2 * 8 < units.channels)
            p_entry = p_w + (o_first + (j // 4 * 8 + j % 2) * out_stride) + j % 4 // 2 * 8
            gl.store(p_entry, blocks[i][j].to(p_w.dtype.element_ty), m_entry)


@gluon.jit
def _step(
    blocks: "tuple[Tensors, ...]",
    o_units: "Tensors",
    o_x: gl.tensor,
    low: gl.tensor,
    high: gl.tensor,
    halo: "Halo",
    taps: "Taps",
    AT_ONCE: gl.constexpr,
    DTYPE: gl.constexpr,
    PIXELS_INNER: gl.constexpr,
    SWIZZLED: gl.constexpr,
) -> "tuple[Tensors, ...]":
    """Starts one wgmma step for each block."""
    ITEM: gl.constexpr = DTYPE.primitive_bitwidth // 8
    TAPS: gl.constexpr = len(taps.OFFSETS)
    fragments, updated = (), ()
    for i in gl.static_range(len(blocks)):
        if i % AT_ONCE == 0:
            for j in gl.static_range(i, i + AT_ONCE):
                if j % TAPS == 0 and j < len(blocks):
                    o_at = o_units[j // TAPS] + o_x
                    fragments = fragments + by_channels(
                        o_at, halo, taps, ITEM, PIXELS_INNER, SWIZZLED
                    )
            ptx.begin_products()
        sums = ptx.multiply_add(blocks[i], fragments[i], low, high, DTYPE, not PIXELS_INNER)
        updated = updated + (sums,)
        if (i + 1) % AT_ONCE == 0 or i + 1 == len(blocks):
            ptx.end_products()
    return updated


@gluon.jit
def _consumer(
    p_w,
    schedule: "SplitSchedule",
    halo: "Halo",
    taps: "Taps",
    units: "Units",
    grads: "Operand",
    grad_strides: "Tensors",
    ring: "Ring",
    outs: int,
    BLOCK_N: gl.constexpr,
    UNITS: gl.constexpr,
    AT_ONCE: gl.constexpr,
    DTYPE: gl.constexpr,
    PIXELS_INNER: gl.constexpr,
    SWIZZLED: gl.constexpr,
) -> None:
    ITEM: gl.constexpr = DTYPE.primitive_bitwidth // 8
    TAPS: gl.constexpr = len(taps.OFFSETS)
    BIT: gl.constexpr = 4 if ITEM == 2 else 3  # of a position's index: the first past a wgmma step
    BITS: gl.constexpr = len(grad_strides)
    o_thread = ptx.threads()
    if PIXELS_INNER and SWIZZLED:
        o_lane = (o_thread & 15) * halo.channel_stride + (o_thread & 16)
    elif PIXELS_INNER:
        o_lane = ((o_thread >> 2) & 7) * halo.channel_stride + (o_thread & 3) * (4 * taps.STEP)
    else:
        o_position = (o_thread & 7) + ((o_thread >> 1) & 8)
        o_lane = rings.offset_of(o_position, halo.bit_strides, 0, BIT) + 2 * (o_thread & 8)
    o_lane += halo.first_tap + 1024 * grads.pieces * grads.piece_pages
    o_units = ()
    for i in gl.static_range(UNITS):
        j_w, j_h, o_run, o_plane = digits(8 * i + (o_thread >> 5), units.order)
        o_plane = gl.minimum(o_plane, schedule.planes - 1)  # a spare unit is never stored
        o_unit = 1024 * halo.plane_pages * o_plane + 16 * halo.channel_stride * o_run
        o_units = o_units + (
            o_lane + o_unit + j_w * halo.tap_strides[0] + j_h * halo.tap_strides[1],
        )

    turn = rings.first_turn(0)
    for i_tile in range(gl.program_id(0), schedule.tiles, gl.num_programs(0)):
        left = schedule.boxes - digits(i_tile, schedule.order)[2] * schedule.split_boxes
        blocks = ptx.zeros(UNITS * TAPS, BLOCK_N)
        for _ in range(gl.minimum(schedule.split_boxes, left)):
            o_stage = rings.wait_full(ring, turn)
            # If the loop might not run, ptxas would serialise the wgmma instructions.
            for i_pair in range(gl.maximum(schedule.steps, 1)):
                index = i_pair << (BIT + 1)
                o_x = o_stage + rings.offset_of(index, halo.bit_strides, BIT + 1, BITS)
                o_y = o_stage + rings.offset_of(index, grad_strides, BIT + 1, BITS)
                for k in gl.static_range(2):  # each gathers while the other multiplies
                    low = grads.low + ((o_y + k * grad_strides[BIT]) >> 4)
                    blocks = _step(
                        blocks, o_units, o_x + k * halo.bit_strides[BIT], low, grads.high, halo,
                        taps, AT_ONCE, DTYPE, PIXELS_INNER, SWIZZLED,
                    )  # fmt: skip
            blocks = ptx.finished(blocks)
            rings.release(ring, turn, True)
            turn = rings.next_turn(ring, turn)
        _store(p_w, blocks, i_tile, schedule, halo, units, outs, TAPS)


@gluon.jit
def stridewise_conv_halo_wgrad(
    t_x: "Descriptor",
    t_y: "Descriptor",
    p_w,
    schedule: "SplitSchedule",
    boxes: "Boxes",
    halo: "Halo",
    taps: "Taps",
    units: "Units",
    grads: "Operand",
    grad_strides: "Tensors",  # as `halo.bit_strides`, for y
    ring: "Ring",
    outs: int,
    BLOCK_N: gl.constexpr,
    UNITS: gl.constexpr,
    AT_ONCE: gl.constexpr,  # fragments that are gathered together
    PAGES: gl.constexpr,
    PIXELS_INNER: gl.constexpr,  # of x and y
    SWIZZLED: gl.constexpr,  # the rows of x
) -> None:
    s_pages, s_barriers = rings.make_pages(t_x, PAGES)
    warp_specialize(
        [
            (_consumer, (
                p_w, schedule, halo, taps, units, grads, grad_strides, ring, outs,
                BLOCK_N, UNITS, AT_ONCE, t_x.dtype, PIXELS_INNER, SWIZZLED,
            )),
            (_loader, (
                t_x, t_y, s_pages, s_barriers, schedule, boxes, halo, grads, ring,
                BLOCK_N, PIXELS_INNER,
            )),
        ],
        [1],
        [40],
    )  # fmt: skip
