"""Ranks and launches the narrow kernels. `narrow_kernel.py` says what M, N and K are.

A tile's `strip_length` is either a length, or SLIDING or SHIFTING for the sliding kernel.
"""

from __future__ import annotations

from math import prod
from typing import cast

from stridewise.core.errors import require
from stridewise.core.recipe import WORKSPACE_LIMIT, Const
from stridewise.core.view import make_view
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Work
from stridewise.ops.common.options import block_sizes
from stridewise.ops.common.walks import divisor
from stridewise.ops.conv.common.nan_fixup import add_nan_fixup, flag_of
from stridewise.ops.conv.common.wgrad_nan_fixup import add_overhang_fixup
from stridewise.ops.conv.configs import Tile, tiles_for
from stridewise.ops.conv.problem import PACKED_W, ConvProblem
from stridewise.ops.conv.solvers import interface
from stridewise.ops.conv.solvers.interface import Choices, Launcher, MayWin, one_split
from stridewise.ops.conv.solvers.narrow.packing import SLIDING, Packing, packing_of
from stridewise.ops.layout.repack import pixels_inner

NAME = "narrow"

_PACKAGE = "stridewise.ops.conv.solvers.narrow"
_SLIDING = f"{_PACKAGE}.slide_kernel:stridewise_conv_narrow_sliding_fprop_dgrad"
_WIDEST_GROUP, _FEW, _SLIM = 64, 8, 96
_PLANES = 2.0  # scalar loads from a pack's many planes cost this many of those from a stem's few
_STRADDLING = 0.2  # the cost of each further read of a gradient that is not in whole sectors
_SPILLING = 1.3  # the slowdown when a block's tiles exceed its share of registers
_INTERLEAVED = 12.0  # the slowdown of phases that each write a part of every sector


def _is_slim(problem: ConvProblem) -> bool:
    """Whether a dense layer is bound by its loads, and has taps across rows to share them."""
    outs, channels, *outer, inner = problem.w.shape
    shared = prod(outer) > 1 and inner <= 3 and max(problem.stride) == 1
    return shared and max(outs, channels) <= _SLIM


def require_class(problem: ConvProblem, arch: Arch) -> None:
    outs, ins = problem.filter.shape[:2]
    fewest = min(ins, outs) if problem.is_wgrad else ins  # wgrad may exchange x and y (`MIRROR`)
    thin = problem.groups == 1 and (fewest <= _FEW or _is_slim(problem)) and problem.taps > 1
    narrow = problem.groups > 1 and 1 < max(ins, outs) <= _WIDEST_GROUP
    require(thin or narrow, "it takes narrow groups, or sources of a few channels")


def _work(problem: ConvProblem, arch: Arch, tile: Tile, packing: Packing) -> Work | None:
    """The tile's work, or None if it does not fit in shared memory, registers or workspace."""
    is_wgrad, item = problem.is_wgrad, problem.y.item_bytes
    strips, chunks, windows = packing.strips, packing.chunks, packing.windows
    slides = tile.strip_length <= SLIDING
    taps, length = strips.strip.TAPS.number, 0 if slides else strips.strip.LENGTH.number
    rows, products = (chunks, chunks * taps) if slides else (strips.rows, strips.products)
    in_vec, out_vec = packing.packs.IN_VEC.number, packing.packs.OUT_VEC.number
    if windows:
        rows, products, in_vec = 1, products + 2 * chunks, max(in_vec, windows.IN_VEC.number)
    target_vec = windows.OUT_VEC.number if windows else strips.vector_width(problem.target)
    out_vec = max(out_vec, target_vec)
    row, factor = tile.block_m * tile.block_k, tile.block_n * tile.block_k
    shared = (rows * row + (length if is_wgrad else taps * (not slides)) * factor) * tile.num_stages
    shared += chunks * (taps * factor * slides + tile.block_m**2 * bool(windows))
    held = (taps if is_wgrad else length or taps + 1) * tile.block_n * tile.block_m
    held += rows * row // 2 if in_vec * item < 4 or problem.tf32 else 0  # through registers
    if not interface.fits_on_sm(arch, tile, shared * item + 4 * tile.block_n * tile.block_m, held):
        return None
    misalignment = rows * (problem.y.vector_width / in_vec - 1) / 7 / products
    misalignment *= _PLANES if problem.groups > 1 and in_vec == 1 and not is_wgrad else 1
    slowdown, blocks = (products + 2 * rows) / 24 * item / 2, prod(packing.order)
    if problem.tf32:  # operands are rounded and transposed in registers
        slowdown *= 2.0 if is_wgrad else 1.5
    unpacked = held + rows * row // 2 * (in_vec * item < 4)  # a scalar takes a whole register
    slowdown *= _SPILLING if unpacked * tile.blocks_per_sm > arch.registers else 1
    narrowness = (problem.y.vector_width / out_vec - 1) / 7
    if is_wgrad:
        misalignment += length * narrowness / products
        straddles = problem.groups > 1 and packing.groups * problem.filter.shape[0] * item % 32
        slowdown *= 1 + _STRADDLING * (chunks - 1) * bool(straddles)
        steps, split_bytes = packing.strip_tiles, 4 * prod(problem.w.shape)
        work = Work(blocks * chunks, steps, problem.nbytes, misalignment, slowdown, split_bytes)
        return work._replace(step_terms=prod(problem.y.shape) // problem.y.shape[1] // steps)
    if blocks * chunks * taps * factor * item > WORKSPACE_LIMIT:
        return None
    stores = (0.1 + narrowness) * problem.result.nbytes * pixels_inner(problem.result)
    stores *= _INTERLEAVED if strips.across.phases[0] > 1 else 1
    # A sliding strip's length is a run-time argument, and not a `Const`.
    steps = cast(int, strips.strip.LENGTH) + taps - 1 if slides else chunks
    blocks *= packing.strip_tiles
    return Work(blocks, steps, problem.nbytes, misalignment, slowdown, store_bytes=stores)


def choices(problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices:
    interface.require_limits(problem)
    few = problem.groups > 1 or problem.filter.shape[1] <= _FEW or _is_slim(problem)
    require(few, "the source has too many channels")
    for tile, cost in tiles_for(arch, NAME, problem.kernel):
        packing = packing_of(problem, tile, arch.num_sms)
        if (work := packing and _work(problem, arch, tile, packing)) and work.blocks < 1 << 30:
            yield tile, cost, work


def build(launcher: Launcher) -> None:
    packing = packing_of(launcher.problem, launcher.tile, launcher.arch.num_sms)
    assert packing is not None
    (_add_wgrad if launcher.problem.is_wgrad else _add_fprop_dgrad)(launcher, packing)


def _add_fprop_dgrad(launcher: Launcher, packing: Packing) -> None:
    recipe, problem, tile = launcher.recipe, launcher.problem, launcher.tile
    strips, packs, steps, order = packing.strips, packing.packs, packing.chunks, packing.order
    across, slides = strips.across, tile.strip_length <= SLIDING
    count = (taps := strips.strip.TAPS.number) * steps * prod(order)
    tiles = make_view(PACKED_W, problem.w.dtype, (count * tile.block_n * tile.block_k,), (1,))
    recipe.reserve(tiles)
    flag = flag_of(recipe) if packing.groups > 1 or packing.windows else None
    recipe.launch(
        f"{_PACKAGE}.packs_kernel:stridewise_conv_narrow_pack_filter",
        count,
        {"num_warps": 4},
        p_w=problem.w._replace(aligned=False),
        p_tiles=tiles,
        p_flag=flag,
        order=tuple(map(divisor, (taps, steps, packing.out_tiles, packing.pack_count))),
        axes=across.axes,
        phasings=across.phasings,
        packs=packs,
        w=strips.filter(problem.filter, problem.group_stride, promises=False),
        **block_sizes(tile, "NK"),
    )
    launcher.fprop_dgrad(
        _SLIDING if slides else f"{_PACKAGE}.narrow_kernel:stridewise_conv_narrow_fprop_dgrad",
        prod(order) * packing.strip_tiles,
        {"p_tiles": tiles},
        p_flag=flag,
        order=tuple(map(divisor, order)),
        **strips.arguments(None if packing.windows else problem.result),
        packs=packs,
        source=strips.strides(problem.source),
        result=strips.strides(problem.result),
        fused=problem.epilogue.fused,
        steps=Const(steps) if slides else steps,
        **({"windows": packing.windows} if slides else {}),
        **block_sizes(tile),
        SWAP_AB=tile.swap_ab,
        TF32=problem.tf32,
    )
    if flag:
        add_nan_fixup(recipe, problem, launcher.arch, flag)


def _add_wgrad(launcher: Launcher, packing: Packing) -> None:
    problem, tile, strips = launcher.problem, launcher.tile, packing.strips
    inner = one_split(problem, launcher.num_splits)
    launcher.wgrad(
        f"{_PACKAGE}.narrow_kernel:stridewise_conv_narrow_wgrad",
        (packing.chunks, packing.out_tiles, packing.pack_count),
        packing.strip_tiles,
        frame=strips.frame_for(problem.y),
        strip=strips.strip,
        axes=strips.across.axes,
        packs=packing.packs,
        x=strips.strides(problem.x),
        y=strips.strides(problem.y),
        w=strips.filter(inner.filter, inner.group_stride, promises=False),
        **block_sizes(tile, "KNM"),
        SWAP_AB=tile.swap_ab,
        TF32=problem.tf32,
    )
    if strips.strip.TAPS.number > 1:  # `last_read` keeps a single tap's overhang off x
        add_overhang_fixup(launcher.recipe, problem, launcher.arch, [(strips.along, strips.span)])
