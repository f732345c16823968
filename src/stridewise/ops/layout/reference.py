"""Padding and upsampling by tables of indices."""

from __future__ import annotations

from collections.abc import Iterator
from math import floor, prod

import torch
from torch import Tensor

from stridewise.core.family import Answer, Candidate, Trial
from stridewise.core.tensors import random_tensor
from stridewise.core.view import resized
from stridewise.device.arch import Arch
from stridewise.ops.common.miniature import PERIOD, alike
from stridewise.ops.layout.problem import CONSTANT, NEAREST, REFLECT, RESULT, SAME, Map, Problem
from stridewise.ops.layout.remap import carried_dim

_MAX_PADDING = 16
_LARGE = 4_000_000  # elements, past which a miniature is the last to be offered
_MANY_COPIES = 17  # of one input: a gradient with so many terms is not unrolled

Extent = tuple[Map, int, int]  # a dimension's map, its inputs and its outputs


def table(along: Map, inputs: int, outputs: int, device: torch.device) -> Tensor:
    """For each output its input, which is `inputs` itself for the fill."""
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
        shape, given = list(values.shape), values.shape[dim]
        if along.kind == SAME:
            continue
        if problem.backward:
            shape[dim] = size
            copied = table(along, size, given, values.device)
            values = values.new_zeros(shape).index_add_(dim, copied, values)
        else:
            shape[dim] = 1
            values = torch.cat([values, values.new_full(shape, problem.fill)], dim)
            values = values.index_select(dim, table(along, given, size, values.device))
    return values


def make_trial(problem: Problem, device: torch.device, on_host: bool = False) -> Trial:
    generator = torch.Generator(device).manual_seed(0)
    source, result = (random_tensor(view, generator) for view in problem.operands)
    exact = reference(problem, source.cpu().double() if on_host else source.float())
    return Trial([source, result], [Answer(RESULT, exact, 1.0)])


def proxies(
    problem: Problem, arch: Arch, candidate: Candidate
) -> Iterator[tuple[Problem, Candidate]]:
    """Several tiles each way, and every border."""
    inputs, outputs = (view.shape for view in problem.operands[:: -1 if problem.backward else 1])
    carried, closest = carried_dim(problem), len(problem.maps) - 1
    closest -= closest == carried
    smalls = []
    for shrink, row in ((_with_its_map, 150), (_with_a_new_map, 150), (_with_a_new_map, 20)):
        found = []
        for dim, extent in enumerate(zip(problem.maps, inputs, outputs, strict=True)):
            least = {carried: candidate.config.carried + 1, closest: row}.get(dim, 2)
            found.append(shrink(*extent, least, dim in (carried, closest)))
        maps, *shapes = zip(*found, strict=True)
        pairs = zip(problem.operands, shapes[:: -1 if problem.backward else 1], strict=True)
        operands = tuple([resized(view, shape) for view, shape in pairs])
        small_problem = problem._replace(operands=operands, maps=maps, fill=0.5)
        if carried_dim(small_problem) == carried:
            smalls.append(small_problem)
    smalls.sort(key=lambda small: max([prod(view.shape) for view in small.operands]) > _LARGE)
    yield from ((small, candidate) for small in smalls)


def _with_its_map(along: Map, size: int, grown: int, least: int, tiled: bool) -> Extent:
    """Keeps the scale, and a padding that is not wide."""
    remainder, own = PERIOD if tiled else 1, along
    before, after = _near(along.before), _near(grown - size - along.before)
    if along.kind not in (SAME, NEAREST):
        along, least = along._replace(before=before), max(least, abs(before) + abs(after) + 1)
    small = size if size == 1 else least + (size - least) % remainder
    if along.kind == NEAREST:
        small = min(small, size)
        large = grown if small == size else max(1, floor(small / along.scale))
        return along, small, large - (large - grown) % remainder * (large > PERIOD)
    if small + before + after > 0:
        return along, small, small + before + after
    return own, size, grown


def _with_a_new_map(along: Map, size: int, grown: int, least: int, tiled: bool) -> Extent:
    """Scales and paddings are run-time arguments, so each side need only divide as it did."""
    least = max(least, (PERIOD + 1) * tiled)  # the carried dimension has to stay the largest
    if along.kind == SAME:
        return along, alike(size, least), alike(size, least)
    if max(size, grown) < _MANY_COPIES:
        return along, size, grown
    if along.kind != NEAREST:
        small = alike(size, max(least, 6))  # more than a reflection's padding on either side
        large = alike(grown, small + 2)
        return along._replace(before=(large - small) // 2), small, large
    # `most` may be compiled in. It may overstate the copies of an input, and never understate them.
    most = min(along.most, _MANY_COPIES)
    large = alike(grown, least)
    small = alike(size, large // most + 1)
    most = max(most, large) if size == 1 and along.most > 1 else most
    return along._replace(scale=small / large, most=most), small, large


def _near(pad: int) -> int:
    """A padding that is not wide either way, with the same remainder."""
    most = _MAX_PADDING
    return pad if abs(pad) <= most else pad % PERIOD + (most if pad > 0 else -most)
