"""The channels and weights of a pack."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from stridewise.ops.common.indexing_kernel import digits, divide, line
from stridewise.ops.conv.common.phases_kernel import resolve_phase

if TYPE_CHECKING:
    from stridewise.ops.common.indexing_kernel import Tensors
    from stridewise.ops.common.walks import Divisor
    from stridewise.ops.conv.common.geometry import Axis, Phasing
    from stridewise.ops.conv.common.strips.arguments import Filter
    from stridewise.ops.conv.solvers.narrow.arguments import Packs


@triton.jit
def terms_of(
    packs: "Packs", counts: "Tensors", i_pack: tl.tensor, i_block: tl.tensor, o_block: tl.tensor
) -> "Tensors":
    """For a block of terms: the source channels, the taps along each axis across, and the mask."""
    VEC: tl.constexpr = packs.IN_VEC
    o_term = o_block // VEC + i_block * (o_block.numel // VEC)
    o_run, o_i, o_j, o_past = digits(o_term, packs.terms)
    if packs.pack_in_runs is None:
        m_own, o_run = o_past == 0, o_run + i_pack * packs.terms[0].value
    else:
        m_own, o_run = (
            (o_past == 0) & (o_run < packs.pack_in_runs),
            o_run + i_pack * packs.pack_in_runs,
        )
    m_term = m_own & (o_run < packs.in_runs) & (o_i < counts[0]) & (o_j < counts[1])
    return o_run * VEC + o_block % VEC, o_i, o_j, m_term


@triton.jit
def outs_of(packs: "Packs", i_pack: tl.tensor, i_block: tl.tensor, o_block: tl.tensor) -> "Tensors":
    VEC: tl.constexpr = packs.OUT_VEC
    o_own = i_block * (o_block.numel // VEC) + o_block // VEC
    o_run = i_pack * packs.pack_out_runs + o_own
    return o_run * VEC + o_block % VEC, (o_own < packs.pack_out_runs) & (o_run < packs.out_runs)


@triton.jit
def entries_of(
    packs: "Packs", w: "Filter", o_in: tl.tensor, o_out: tl.tensor, o_i: tl.tensor, o_j: tl.tensor
) -> "Tensors":
    """The offsets of the weights that join these channels, and where they share a group."""
    o_in_group, o_source = divide(o_in, packs.group[0])
    o_group, o_result = divide(o_out, packs.group[1])
    o_term = o_source * w.source + o_i * w.first + o_j * w.second + w.start
    return o_term + (o_group * w.group + o_result * w.result), o_in_group == o_group


@triton.jit
def stridewise_conv_narrow_pack_filter(
    p_w,
    p_tiles,  # [phase, pack, out tile, step, tap along, BLOCK_N, BLOCK_K]
    p_flag,
    order: "tuple[Divisor, ...]",  # the leading dimensions of `p_tiles`, innermost first
    axes: "tuple[Axis, ...]",
    phasings: "tuple[Phasing, ...]",
    packs: "Packs",
    w: "Filter",
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Lays the filter out as the tiles that fprop and dgrad multiply by, zeros included."""
    i_tap, i_step, i_outs, i_pack, i_phase = digits(tl.program_id(0), order)
    _, counts, firsts, periods, _ = resolve_phase(axes, phasings, i_phase)
    o_in, o_i, o_j, m_term = terms_of(packs, counts, i_pack, i_step, line(BLOCK_K, True))
    o_out, m_out = outs_of(packs, i_pack, i_outs, line(BLOCK_N, False))
    o_i, o_j = firsts[0] + o_i * periods[0], firsts[1] + o_j * periods[1]
    o_entry, m_joined = entries_of(packs, w, o_in, o_out, o_i, o_j)
    b_tile = tl.load(p_w + (o_entry + i_tap * w.along), m_joined & m_term & m_out, 0.0)
    o_tile = (
        tl.program_id(0) * (BLOCK_N * BLOCK_K)
        + line(BLOCK_N, False) * BLOCK_K
        + line(BLOCK_K, True)
    )
    tl.store(p_tiles + o_tile, b_tile)
    if p_flag is not None:
        tl.store(p_flag, 0)
