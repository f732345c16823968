"""Padding and upsampling by tables of indices."""

from __future__ import annotations

from collections.abc import Iterator
from math import floor

import torch
from torch import Tensor

from stridewise.ops.layout.problem import CONSTANT, NEAREST, REFLECT, RESULT, SAME, Map, Problem
from stridewise.ops.layout.remap import carried_dim
from stridewise.runtime.arch import Arch
from stridewise.runtime.family import Answer, Candidate, Trial
from stridewise.runtime.tensors import random_tensor
from stridewise.runtime.view import resized

_PERIOD = 8  # a kernel is specialised on what its sizes divide by, up to this
_MOST_PADDING = 16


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


def miniatures(
    problem: Problem, arch: Arch, candidate: Candidate
) -> Iterator[tuple[Problem, Candidate]]:
    """Several tiles each way, and every border."""
    inputs, outputs = (view.shape for view in problem.operands[:: -1 if problem.backward else 1])
    carried, closest = carried_dim(problem), len(problem.maps) - 1
    closest -= closest == carried
    for period in (1, _PERIOD):
        found = []
        for dim, (along, size, grown) in enumerate(zip(problem.maps, inputs, outputs, strict=True)):
            least = {carried: candidate.config.carried + 1, closest: 150}.get(dim, 2)
            after = grown - size - along.before
            before, after = (_near(pad, _MOST_PADDING) for pad in (along.before, after))
            if along.kind not in (SAME, NEAREST):
                along, least = (
                    along._replace(before=before),
                    max(least, abs(before) + abs(after) + 1),
                )
            remainder = _PERIOD if dim in (carried, closest) else period
            small = size if size == 1 else least + (size - least) % remainder
            if along.kind == NEAREST:
                small = min(small, size)
                large = grown if small == size else max(1, floor(small / along.scale))
                found.append(
                    (along, small, large - (large - grown) % remainder * (large > _PERIOD))
                )
            elif small + before + after > 0:
                found.append((along, small, small + before + after))
            else:
                found.append((problem.maps[dim], size, grown))
        maps, *shapes = zip(*found, strict=True)
        pairs = zip(problem.operands, shapes[:: -1 if problem.backward else 1], strict=True)
        operands = tuple([resized(view, shape) for view, shape in pairs])
        small_problem = problem._replace(operands=operands, maps=maps, fill=0.5)
        if carried_dim(small_problem) == carried:
            yield small_problem, candidate


def _near(pad: int, most: int) -> int:
    """A padding of no more than about `most` either way, with the same remainder."""
    return pad if abs(pad) <= most else pad % _PERIOD + (most if pad > 0 else -most)
