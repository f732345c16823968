"""Pooling and interpolation by tables of each output's inputs and weights, one axis at a time."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from stridewise.core.family import Answer, Trial
from stridewise.core.tensors import random_tensor
from stridewise.ops.gather.problem import (
    ADAPTIVE,
    INDICES,
    LINEAR,
    REACH,
    RESULT,
    SAME,
    Map,
    Problem,
)


class _Table(NamedTuple):
    """Each is [outputs, taps]. A tap that is not read has some valid position, and no weight."""

    positions: Tensor
    is_read: Tensor
    weights: Tensor


def cubic(distance: Tensor) -> Tensor:
    near, far = (distance - 1) * (1.25 * distance**2 - distance - 1), (distance - 2) ** 2
    return torch.where(distance <= 1, near, -0.75 * (distance - 1) * far)


def _table(along: Map, inputs: int, outputs: int, device: torch.device) -> _Table:
    at = torch.arange(outputs, device=device)[:, None]
    if along.kind in REACH:
        place = ((at.double() + along.centre) * along.scale - along.centre).float().double()
        place, reach = place.clamp(min=0) if along.kind == LINEAR else place, REACH[along.kind]
        positions = place.floor() + torch.arange(1 - reach, 1 + reach, device=device)
        distance = (positions - place).abs()
        weights = 1 - distance if along.kind == LINEAR else cubic(distance)
        return _Table(positions.long().clamp(0, inputs - 1), distance >= 0, weights)
    if along.kind == ADAPTIVE:
        start, end = at * inputs // outputs, -(-(at + 1) * inputs // outputs)
        positions = start + torch.arange(inputs // outputs + 2, device=device)
        is_read = counts = positions < end
    else:
        offsets = torch.arange(along.size, device=device) * along.dilation - along.padding
        positions = at * along.stride + offsets
        is_read = (positions >= 0) & (positions < inputs)
        counts = positions < inputs + along.padding if along.counts_padding else is_read
    weights = is_read.double() / (counts.sum(1, keepdim=True) if along.divides else 1)
    return _Table(positions.clamp(0, inputs - 1), is_read, weights)


def _tables(problem: Problem, device: torch.device) -> dict[int, _Table]:
    """By dimension, innermost first."""
    dims = [dim for dim, along in enumerate(problem.maps) if along.kind != SAME]
    return {dim: _table(problem.maps[dim], *problem.sizes(dim), device) for dim in dims[::-1]}


def weighted_sum(problem: Problem, values: Tensor) -> Tensor:
    for dim, table in _tables(problem, values.device).items():
        values = values.movedim(dim, -1)
        total = values.new_zeros(*values.shape[:-1], problem.result.shape[dim])
        for positions, weights in zip(table.positions.T, table.weights.T.to(values), strict=True):
            if problem.backward:
                total.index_add_(-1, positions, values * weights)
            else:
                total += values[..., positions] * weights
        values = total.movedim(-1, dim)
    return values / problem.divisor


def maxima(problem: Problem, values: Tensor, by_pitch: bool = True) -> tuple[Tensor, Tensor]:
    """The maxima of finite inputs, and their indices, or else their places in all of `values`."""
    places = torch.arange(values.numel(), device=values.device).view(values.shape) * (not by_pitch)
    for dim, table in _tables(problem, values.device).items():
        values, places = values.movedim(dim, -1), places.movedim(dim, -1)
        values, taps = values[..., table.positions].where(table.is_read, -torch.inf).max(-1)
        winners = table.positions[torch.arange(taps.shape[-1], device=taps.device), taps]
        places = places.gather(-1, winners) + winners * (problem.maps[dim].pitch * by_pitch)
        values, places = values.movedim(-1, dim), places.movedim(-1, dim)
    return values, places


def make_trial(problem: Problem, device: torch.device, on_host: bool = False) -> Trial:
    generator = torch.Generator(device).manual_seed(0)
    source, result = (random_tensor(view, generator) for view in (problem.source, problem.result))
    indices = random_tensor(problem.indices, generator) if problem.indices else None
    values = source.cpu().double() if on_host else source.float()
    if not problem.maximum:
        answers = [Answer(RESULT, weighted_sum(problem, values))]
    elif problem.backward:
        assert indices is not None
        x = result.to(values)
        indices.copy_(maxima(problem, x)[1])
        places = maxima(problem, x, by_pitch=False)[1].flatten()
        exact = x.new_zeros(x.numel()).index_add_(0, places, values.flatten())
        answers = [Answer(RESULT, exact.view(x.shape))]
    else:
        largest, winners = maxima(problem, values)
        answers = [Answer(RESULT, largest), *[Answer(INDICES, winners)] * (indices is not None)]
    return Trial([source, result, indices], answers)
