"""What the references of the engine's families share."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stridewise.core.tensors import random_tensor
from stridewise.ops.reduce.engine.problem import Problem


def stored(tensor: Tensor) -> Tensor:
    """An expanded tensor's own elements."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def random_operands(problem: Problem, device: torch.device) -> list[Tensor | None]:
    generator = torch.Generator(device).manual_seed(0)
    return [view and random_tensor(view, generator) for view in problem.operands]


def widened(operands: Sequence[Tensor | None], on_host: bool) -> list[Tensor | None]:
    """In float64. A full-sized trial stays on its device."""
    return [
        t if t is None else stored(t).to("cpu" if on_host else None, torch.float64).expand(t.shape)
        for t in operands
    ]


def as_rows(tensor: Tensor, summed: Sequence[bool]) -> Tensor:
    """The summed dimensions, flattened, go last."""
    kept = [dim for dim, is_summed in enumerate(summed) if not is_summed]
    order = kept + [dim for dim, is_summed in enumerate(summed) if is_summed]
    return tensor.permute(order).reshape(*[tensor.shape[dim] for dim in kept], -1)


def total(tensor: Tensor, summed: Sequence[bool]) -> Tensor:
    """The sum over some dimensions, or none, which keep a size of 1."""
    dims = [dim for dim, is_summed in enumerate(summed) if is_summed]
    return tensor.sum(dims, keepdim=True) if dims else tensor
