"""The pages of shared memory, the rings in them, and the boxes that TMA moves there.

The first page holds the barriers. A turn is a ring's (stage, parity), as one side counts them.
"""

from typing import TYPE_CHECKING

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from stridewise.ops.common.indexing_kernel import digits
from stridewise.ops.common.pipeline_kernel import ring_shape
from stridewise.ops.conv.solvers.halo.ptx_kernel import first_page, run, threads
from stridewise.runtime.jit.triton_compat import barrier, reinterpret, tma_load

if TYPE_CHECKING:
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.pipeline_kernel import Descriptor, Shared
    from stridewise.ops.conv.solvers.halo.arguments import Boxes, Halo, Ring


@gluon.jit
def make_pages(t_any: "Descriptor", PAGES: gl.constexpr) -> "tuple[Shared, Shared]":
    """The pages and the barriers. Every descriptor is compiled for a block of one page, whatever
    its box. One arrival fills a stage, and the 8 consumer warps empty it."""
    s_pages = gl.allocate_shared_memory(
        t_any.dtype, ring_shape(PAGES, t_any.block_shape), t_any.layout
    )
    o_thread = threads()
    run(
        "{ .reg .pred p; setp.lt.s32 p, $1, 128; @p mbarrier.init.shared::cta.b64 [$2], $3; }",
        "=r,r,r,r",
        (o_thread, first_page() + 8 * o_thread, gl.where((o_thread & 16) == 0, 1, 8)),
    )
    hopper.fence_async_shared()
    barrier()
    return s_pages, reinterpret(s_pages.index(0), gl.int64, [128, 1], mbarrier.MBarrierLayout())


@gluon.jit
def first_turn(PARITY: gl.constexpr) -> "Tensors":
    """With a parity of 1, the first wait for each stage passes at once."""
    return gl.to_tensor(0), gl.to_tensor(PARITY)


@gluon.jit
def next_turn(ring: "Ring", turn: "Tensors") -> "Tensors":
    wraps = turn[0] == ring.stages - 1
    return gl.where(wraps, 0, turn[0] + 1), gl.where(wraps, turn[1] ^ 1, turn[1])


@gluon.jit
def page_of(ring: "Ring", turn: "Tensors") -> gl.tensor:
    return ring.first_page + turn[0] * ring.pages


@gluon.jit
def _barrier(ring: "Ring", turn: "Tensors", EMPTY: gl.constexpr) -> gl.tensor:
    return first_page() + 8 * (ring.barriers + 16 * EMPTY + turn[0])


@gluon.jit
def _wait(ring: "Ring", turn: "Tensors", EMPTY: gl.constexpr) -> None:
    run(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2;"
        " @!p bra.uni again; }",
        "=r,r,r",
        (_barrier(ring, turn, EMPTY), turn[1]),
    )


@gluon.jit
def wait_empty(ring: "Ring", turn: "Tensors") -> None:
    _wait(ring, turn, 1)


@gluon.jit
def wait_full(ring: "Ring", turn: "Tensors") -> gl.tensor:
    """Returns the stage's address."""
    _wait(ring, turn, 0)
    return first_page() + 1024 * page_of(ring, turn)


@gluon.jit
def expect(s_barriers: "Shared", ring: "Ring", turn: "Tensors", nbytes: gl.tensor) -> "Shared":
    """Marks the stage as full once its bytes have come. Returns the barrier for their loads."""
    run(
        "{ .reg .pred p; elect.sync _|p, -1;"
        " @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2; }",
        "=r,r,r",
        (_barrier(ring, turn, 0), nbytes),
    )
    return s_barriers.index(ring.barriers + turn[0])


@gluon.jit
def release(ring: "Ring", turn: "Tensors", wanted: "gl.tensor | bool") -> None:
    """This warp has done with the stage."""
    run(
        "{ .reg .pred p; bar.warp.sync -1; elect.sync _|p, -1; setp.ne.and.s32 p, $2, 0, p;"
        " @p mbarrier.arrive.shared::cta.b64 _, [$1]; }",
        "=r,r,r",
        (_barrier(ring, turn, 1), gl.where(wanted, 1, 0)),
    )


@gluon.jit
def release_previous(ring: "Ring", turn: "Tensors", wanted: "gl.tensor | bool") -> None:
    release(ring, (gl.where(turn[0] == 0, ring.stages, turn[0]) - 1,), wanted)


@gluon.jit
def corner_of(boxes: "Boxes", i_box: gl.tensor) -> "Tensors":
    i_w, i_h, i_d, i_n = digits(i_box, boxes.counts)
    shifts = boxes.shifts
    return i_w << (shifts[0] + shifts[4]), i_h << shifts[1], i_d << shifts[2], i_n << shifts[3]


@gluon.jit
def coordinates(at: "Tensors", channel: gl.tensor, PIXELS_INNER: gl.constexpr) -> "Tensors":
    w, h, d, n = at
    return (n, d, h, channel, w) if PIXELS_INNER else (n, d, h, w, channel)


@gluon.jit
def load_plane(
    t_source: "Descriptor",
    s_page: "Shared",
    s_full: "Shared",
    halo: "Halo",
    corner: "Tensors",
    i_plane: gl.tensor,
    PIXELS_INNER: gl.constexpr,
) -> None:
    """An `i_plane` past the last wraps around: zero fill would be slower."""
    i_chunk, j_h, j_d, _ = digits(i_plane, halo.planes)
    slides = halo.slides
    w = corner[0] * slides[0].step + slides[0].origin
    h = corner[1] * slides[1].step + slides[1].origin + j_h * slides[1].reach
    d = corner[2] * slides[2].step + slides[2].origin + j_d * slides[2].reach
    at = coordinates((w, h, d, corner[3]), i_chunk * halo.chunk, PIXELS_INNER)
    tma_load(t_source, at, s_full, s_page)


@gluon.jit
def offset_of(
    index: gl.tensor, bit_strides: "Tensors", LOW: gl.constexpr, HIGH: gl.constexpr
) -> gl.tensor:
    """The offset of a position in its box, from bits LOW up to HIGH of its index."""
    offset = index * 0
    for bit in gl.static_range(LOW, HIGH):
        offset += ((index >> bit) & 1) * bit_strides[bit]
    return offset
