"""Ranks and launches the band kernels. `band_kernel.py` says what M, N and K are."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from stridewise.core.errors import require
from stridewise.core.recipe import WORKSPACE_LIMIT, Const
from stridewise.core.view import View, cdiv, make_view, next_power_of_2
from stridewise.device.arch import Arch
from stridewise.ops.common.costs import Work
from stridewise.ops.common.options import block_sizes
from stridewise.ops.common.walks import Addressing, divisor, vector_width_of
from stridewise.ops.conv.common.geometry import Across, across
from stridewise.ops.conv.common.nan_fixup import add_nan_fixup, flag_of
from stridewise.ops.conv.common.wgrad_nan_fixup import add_overhang_fixup
from stridewise.ops.conv.configs import Tile, tiles_for
from stridewise.ops.conv.problem import INPUT_GRAD, PACKED_W, ConvProblem
from stridewise.ops.conv.solvers import interface
from stridewise.ops.conv.solvers.band.arguments import Band, Plane, Rows
from stridewise.ops.conv.solvers.interface import Choices, Launcher, MayWin, one_split

NAME = "band"

_KERNELS = "stridewise.ops.conv.solvers.band.band_kernel"
_WIDEST_WINDOW, _MAX_TAPS = 512, 128


def require_class(problem: ConvProblem, arch: Arch) -> None:
    takes = problem.w.shape[:2] == (problem.groups, 1) and problem.source.strides[-1] == 1
    require(takes, "it takes channels-first depthwise convolutions")


class _Pieces(NamedTuple):
    across: Across
    band: Band
    pieces: int  # in a row
    rows: int  # pieces in a channel, of one phase
    start: int  # of the first window
    advance: int
    chunks: int  # of a window


def _vector_width(view: View) -> int:
    return vector_width_of(view, view.strides[-1], view.shape[-1])


def _pieces(problem: ConvProblem, tile: Tile) -> _Pieces | None:
    source, target, taps = problem.source, problem.target, problem.w.shape[-1]
    step, phases, padding, reach = problem.stride[-1], 1, problem.padding[-1], problem.dilation[-1]
    if problem.direction == INPUT_GRAD:
        step, phases, padding, reach = 1, step, -padding, -reach
    vector_width, pieces = _vector_width(source), cdiv(target.shape[-1], tile.block_n)
    ends = (-padding, (taps - 1) * reach - padding)
    start = cdiv(min(ends), phases)
    stop = (max(ends) + (min(tile.block_n, target.shape[-1]) - 1) * step) // phases + 1
    if pieces == 1:  # the window needs no padding
        start, stop = max(start, 0), min(stop, source.shape[-1])
    elif tile.block_n * step % (phases * vector_width):
        return None
    start = start // vector_width * vector_width
    columns = tile.block_m if problem.is_wgrad else tile.block_k
    if not 0 < stop - start <= _WIDEST_WINDOW:
        return None
    others = across(problem, range(len(source.shape) - 2, 1, -1))
    band = Band(phases, step, start * phases + padding, reach, taps)
    rows = pieces * prod(others.positions) * source.shape[0]
    advance = tile.block_n * step // phases
    return _Pieces(others, band, pieces, rows, start, advance, cdiv(stop - start, columns))


def _band_elements(problem: ConvProblem, pieces: _Pieces, tile: Tile) -> int:
    return prod(problem.w.shape[:-1]) * pieces.chunks * tile.block_n * tile.block_k


def choices(problem: ConvProblem, arch: Arch, may_win: MayWin) -> Choices:
    interface.require_limits(problem)
    source, target, is_wgrad = problem.source, problem.target, problem.is_wgrad
    item, nbytes = source.item_bytes, problem.nbytes
    narrowest = min(map(_vector_width, (source, target) if is_wgrad else (source,)))
    vectors = narrowest * item >= 4 and target.strides[-1] == 1
    require(vectors, "the rows are not contiguous, in vectors")
    widest_step = max(*problem.stride, *map(abs, problem.dilation))
    require(problem.w.shape[-1] <= _MAX_TAPS and widest_step <= 1024, "the filter is too long")
    largest = max(*source.shape, *target.shape, *map(abs, problem.padding))
    require(largest < 1 << (28 if len(source.shape) == 3 else 20), "the tensor is too large")
    misalignment = (source.vector_width / narrowest - 1) / 3
    for tile, cost in tiles_for(arch, NAME, problem.kernel):
        pieces = _pieces(problem, tile)
        shared = (tile.block_n + tile.block_m) * tile.block_k * item * tile.num_stages
        if not pieces or pieces.rows >= 1 << 30 or shared > arch.shared_bytes:
            continue
        if is_wgrad:
            workspace = 4 * prod(problem.w.shape) * pieces.chunks
            blocks = prod(problem.w.shape[:-1]) * pieces.chunks
            steps, finished = cdiv(pieces.rows, tile.block_k), pieces.chunks > 1
            work = Work(blocks, steps, nbytes, misalignment, item / 2, workspace, finished)
        else:
            blocks = problem.groups * prod(pieces.across.phases) * cdiv(pieces.rows, tile.block_m)
            steps = pieces.chunks * prod(pieces.across.taps)
            workspace = _band_elements(problem, pieces, tile) * item
            narrowness = (target.vector_width / _vector_width(target) - 1) / 7
            stores = 2 * workspace + narrowness * target.nbytes
            work = Work(blocks, steps, nbytes + workspace, misalignment, item / 2, 0, False, stores)
        if blocks < 1 << 30 and workspace <= WORKSPACE_LIMIT:
            yield tile, cost, work


def _plane(view: View, pieces: _Pieces, start: int, advance: int) -> Plane:
    strides = (*pieces.across.of(view.strides), *view.strides[:2])
    vector_width = _vector_width(view)
    first, second, sample, channel = map(Addressing(view).stride, strides)
    numbers = (view.shape[-1] // vector_width, start // vector_width, advance // vector_width)
    return Plane(first, second, sample, channel, *numbers, Const(vector_width))


def _tap_strides(w: View, pieces: _Pieces) -> tuple[int, ...]:
    return (w.strides[-1], *pieces.across.of(w.strides), w.strides[0])


def _rows(pieces: _Pieces) -> Rows:
    return Rows(pieces.rows, tuple(map(divisor, (pieces.pieces, *pieces.across.positions))))


def build(launcher: Launcher) -> None:
    pieces = _pieces(launcher.problem, launcher.tile)
    assert pieces is not None
    (_add_wgrad if launcher.problem.is_wgrad else _add_fprop_dgrad)(launcher, pieces)


def _add_fprop_dgrad(launcher: Launcher, pieces: _Pieces) -> None:
    recipe, problem, tile = launcher.recipe, launcher.problem, launcher.tile
    taps = pieces.across.of(problem.w.shape, 1)
    bands = make_view(PACKED_W, problem.w.dtype, (_band_elements(problem, pieces, tile),), (1,))
    recipe.reserve(bands)
    flag, order = flag_of(recipe), (prod(pieces.across.phases), cdiv(pieces.rows, tile.block_m))
    recipe.launch(
        f"{_KERNELS}:stridewise_conv_band_pack_filter",
        pieces.chunks * prod(taps) * problem.groups,
        {"num_warps": 4},
        p_w=problem.w._replace(aligned=False),
        p_bands=bands,
        p_flag=flag,
        order=tuple(map(divisor, (pieces.chunks, *taps))),
        band=pieces.band,
        w=_tap_strides(problem.w, pieces),
        **block_sizes(tile, "NK"),
    )
    launcher.fprop_dgrad(
        f"{_KERNELS}:stridewise_conv_band_fprop_dgrad",
        prod(order) * problem.groups,
        {"p_bands": bands},
        p_flag=flag,
        order=tuple(map(divisor, order)),
        steps=(divisor(pieces.chunks), divisor(pieces.across.taps[0])),
        rows=_rows(pieces),
        axes=pieces.across.axes,
        phasings=pieces.across.phasings,
        source=_plane(problem.source, pieces, pieces.start, pieces.advance),
        result=_plane(problem.target, pieces, 0, tile.block_n),
        taps=taps,
        fused=problem.epilogue.fused,
        **block_sizes(tile),
        TF32=problem.tf32,
    )
    add_nan_fixup(recipe, problem, launcher.arch, flag)


def _add_wgrad(launcher: Launcher, pieces: _Pieces) -> None:
    problem, tile = launcher.problem, launcher.tile
    inner = one_split(problem, launcher.num_splits * pieces.chunks)
    order = (pieces.chunks, *pieces.across.of(problem.w.shape, 1), problem.groups)
    launcher.wgrad(
        f"{_KERNELS}:stridewise_conv_band_wgrad",
        order,
        cdiv(pieces.rows, tile.block_k),
        pieces.chunks,
        rows=_rows(pieces),
        axes=pieces.across.axes,
        band=pieces.band,
        x=_plane(problem.source, pieces, pieces.start, pieces.advance),
        y=_plane(problem.target, pieces, 0, tile.block_n),
        w=_tap_strides(inner.w, pieces),
        **block_sizes(tile, "KNM"),
        TAPS=Const(max(8, next_power_of_2(pieces.band.taps))),
        TF32=problem.tf32,
    )
    # The kernel itself leaves out the overhang of a row that is one piece.
    sides = [(len(problem.y.shape) - 1, tile.block_n)] * (pieces.pieces > 1)
    add_overhang_fixup(launcher.recipe, problem, launcher.arch, sides)
