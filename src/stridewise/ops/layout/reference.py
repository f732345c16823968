"""Padding and upsampling by tables of indices."""

from __future__ import annotations

from collections.abc import Iterator
from math import floor, prod
from typing import cast

import torch
from torch import Tensor

from stridewise.core.family import Answer, Candidate, Trial
from stridewise.core.tensors import random_tensor
from stridewise.core.view import PERIOD, alike, resized
from stridewise.device.arch import Arch
from stridewise.ops.layout.problem import CONSTANT, NEAREST, REFLECT, RESULT, SAME, Map, Problem
from stridewise.ops.layout.remap import Tile, carried_dim

_MAX_PADDING = 16
_LARGE = 4_000_000  # elements; a larger proxy problem is offered last
_MANY_COPIES = 17  # of one input: a gradient with so many terms is not unrolled

Extent = tuple[Map, int, int]  # a dimension's map, its inputs and its outputs


def table(along: Map, inputs: int, outputs: int, device: torch.device) -> Tensor:
    """The input index of each output. The index `inputs`, one past the end, stands for the fill."""
    at = torch.arange(outputs, device=device) - along.before
    if along.kind == NEAREST:
        at = ((at.float() + along.centre) * along.scale).long()
    elif along.kind == REFLECT:
        at = torch.where(at.abs() < inputs, at.abs(), 2 * (inputs - 1) - at)
    elif along.kind == CONSTANT:
        return torch.where((at < 0) | (at >= inputs), inputs, at)
    return at.clamp(0, inputs - 1)


def reference(problem: Problem, values: Tensor) -> Tensor:
    for dim, (along, size) in enumerate(zip(problem.maps, problem.operands[1].shape, strict=True)):
        shape, length = list(values.shape), values.shape[dim]
        if along.kind == SAME:
            continue
        if problem.backward:
            shape[dim] = size
            copied = table(along, size, length, values.device)
            values = values.new_zeros(shape).index_add_(dim, copied, values)
        else:
            shape[dim] = 1
            values = torch.cat([values, values.new_full(shape, problem.fill)], dim)
            values = values.index_select(dim, table(along, length, size, values.device))
    return values


def make_trial(problem: Problem, device: torch.device, on_host: bool = False) -> Trial:
    generator = torch.Generator(device).manual_seed(0)
    source, result = (random_tensor(view, generator) for view in problem.operands)
    exact = reference(problem, source.cpu().double() if on_host else source.float())
    return Trial([source, result], [Answer(RESULT, exact, 1.0)])


def proxies(
    problem: Problem, arch: Arch, candidate: Candidate
) -> Iterator[tuple[Problem, Candidate]]:
    """A proxy has several tiles along each axis, and every border of the real problem."""
    inputs, outputs = (view.shape for view in problem.operands[:: -1 if problem.backward else 1])
    carried, closest = carried_dim(problem), len(problem.maps) - 1
    closest -= closest == carried
    smalls = []
    for shrink, row in ((_with_its_map, 150), (_with_a_new_map, 150), (_with_a_new_map, 20)):
        extents = []
        for dim, extent in enumerate(zip(problem.maps, inputs, outputs, strict=True)):
            minimum = {carried: cast(Tile, candidate.config).carried + 1, closest: row}.get(dim, 2)
            extents.append(shrink(*extent, minimum, dim in (carried, closest)))
        maps, *shapes = zip(*extents, strict=True)
        pairs = zip(problem.operands, shapes[:: -1 if problem.backward else 1], strict=True)
        operands = tuple([resized(view, shape) for view, shape in pairs])
        small_problem = problem._replace(operands=operands, maps=maps, fill=0.5)
        if carried_dim(small_problem) == carried:
            smalls.append(small_problem)
    smalls.sort(key=lambda small: max([prod(view.shape) for view in small.operands]) > _LARGE)
    yield from ((small, candidate) for small in smalls)


def _with_its_map(along: Map, size: int, grown: int, minimum: int, tiled: bool) -> Extent:
    """Shrinks a dimension, but keeps its scale, and its padding unless that is wide."""
    remainder, own = PERIOD if tiled else 1, along
    before, after = _near(along.before), _near(grown - size - along.before)
    if along.kind not in (SAME, NEAREST):
        along, minimum = along._replace(before=before), max(minimum, abs(before) + abs(after) + 1)
    small = size if size == 1 else minimum + (size - minimum) % remainder
    if along.kind == NEAREST:
        small = min(small, size)
        large = grown if small == size else max(1, floor(small / along.scale))
        return along, small, large - (large - grown) % remainder * (large > PERIOD)
    if small + before + after > 0:
        return along, small, small + before + after
    return own, size, grown


def _with_a_new_map(along: Map, size: int, grown: int, minimum: int, tiled: bool) -> Extent:
    """Shrinks a dimension freely. Scales and paddings are run-time arguments, so the kernel stays
    the same as long as each size keeps its divisibility."""
    minimum = max(minimum, (PERIOD + 1) * tiled)  # the carried dimension has to stay the largest
    if along.kind == SAME:
        return along, alike(size, minimum), alike(size, minimum)
    if max(size, grown) < _MANY_COPIES:
        return along, size, grown
    if along.kind != NEAREST:
        small = alike(size, max(minimum, 6))  # more than a reflection's padding on either side
        large = alike(grown, small + 2)
        return along._replace(before=(large - small) // 2), small, large
    # `max_copies` may be compiled in. It may overstate an input's copies, never understate them.
    max_copies = min(along.max_copies, _MANY_COPIES)
    large = alike(grown, minimum)
    small = alike(size, large // max_copies + 1)
    max_copies = max(max_copies, large) if size == 1 and along.max_copies > 1 else max_copies
    return along._replace(scale=small / large, max_copies=max_copies), small, large


def _near(pad: int) -> int:
    """Shrinks a wide padding or crop, keeping its remainder modulo PERIOD."""
    limit = _MAX_PADDING
    return pad if abs(pad) <= limit else pad % PERIOD + (limit if pad > 0 else -limit)
