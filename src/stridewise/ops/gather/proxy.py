"""Small gathers that run on the kernels of a large one. Windows and scales are run-time arguments,
so a proxy keeps only each size's divisibility, and no more taps than were unrolled."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from typing import cast

from stridewise.core.dtypes import to_fp32
from stridewise.core.family import Candidate
from stridewise.core.view import PERIOD, alike, resized
from stridewise.device.arch import Arch
from stridewise.ops.gather.problem import REACH, SAME, WINDOW, Map, Problem, max_taps
from stridewise.ops.gather.solver import Config

_MAX_WINDOW = 19  # past the longest that is unrolled
_MAX_RATIO = 7  # of a dimension's two sizes


def proxies(
    problem: Problem, arch: Arch, candidate: Candidate
) -> Iterator[tuple[Problem, Candidate]]:
    config = cast(Config, candidate.config)
    for row, planes in (
        (40, max(tile.carried * tile.repeats for tile in config.tiles) + 1),
        (3, 2),
    ):
        small = _shrunk(problem, row, planes)
        yield small, candidate


def _shrunk(problem: Problem, row: int, planes: int) -> Problem:
    plain = [dim for dim, along in enumerate(problem.maps) if along.kind == SAME]
    mapped = [dim for dim in range(len(problem.maps)) if dim not in plain]
    widest = max(plain, key=lambda dim: problem.result.shape[dim])
    maps, inputs, outputs, pitch = [], [], [], 1
    for dim, along in reversed(list(enumerate(problem.maps))):
        n, m = problem.sizes(dim)
        if along.kind == SAME:
            n = m = alike(n, planes if dim == widest else 2)
        elif along.kind == WINDOW:
            along, n, m = _window(along, n, m, row if dim == mapped[-1] else 3)
        else:
            along, n, m = _by_ratio(problem, dim, row if dim == mapped[-1] else 3)
        if along.pitch:
            along, pitch = along._replace(pitch=pitch), pitch * n
        maps.append(along)
        inputs.append(n)
        outputs.append(m)
    read, written = (outputs, inputs) if problem.backward else (inputs, outputs)
    return problem._replace(
        source=resized(problem.source, read[::-1]),
        result=resized(problem.result, written[::-1]),
        indices=problem.indices and resized(problem.indices, outputs[::-1]),
        maps=tuple(maps[::-1]),
    )


def _window(along: Map, inputs: int, outputs: int, least: int) -> tuple[Map, int, int]:
    """The kernel needs no relation between the sizes, except that no window is empty."""
    if max(inputs, outputs) <= max(least, _MAX_WINDOW):
        return along, inputs, outputs
    small = along._replace(size=min(along.size, _MAX_WINDOW), dilation=min(along.dilation, 2))
    stride, padding = min(along.stride, small.extent + 1), min(along.padding, small.extent // 2)
    count = min(outputs, alike(outputs, max(2, least // stride)))
    needed = max((count - 1) * stride - padding + small.dilation, small.extent - padding)
    return small._replace(stride=stride, padding=padding), alike(inputs, needed), count


def _by_ratio(problem: Problem, dim: int, least: int) -> tuple[Map, int, int]:
    along, taps = problem.maps[dim], problem.taps_along(dim)
    read, written = problem.source.shape[dim], problem.result.shape[dim]
    if max(read, written) <= max(least, _MAX_WINDOW):
        return along, *problem.sizes(dim)
    ratio = max(1 / _MAX_RATIO, min(read / written, _MAX_RATIO if written > 1 else inf))
    few = alike(written, max(2, int(least / max(ratio, 1))))
    many = alike(read, int(min(few * ratio, max(least, _MAX_WINDOW))))
    for minimum in range(few, few + PERIOD * many * _MAX_RATIO):
        inputs, outputs = (many, alike(written, minimum))[:: -1 if problem.backward else 1]
        if along.kind in REACH:
            ends = 0 if along.centre else 1
            along = along._replace(scale=to_fp32((inputs - ends) / max(outputs - ends, 1)))
        if max_taps(along, inputs, outputs, problem.backward) <= taps:
            return along, inputs, outputs
    return problem.maps[dim], *problem.sizes(dim)
