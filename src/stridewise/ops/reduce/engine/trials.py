"""What the references of the engine's families share."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stridewise.core.tensors import random_tensor
from stridewise.ops.reduce.engine.problem import Problem


def stored(tensor: Tensor) -> Tensor:
    """The elements that a broadcast tensor really stores."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def random_operands(problem: Problem, device: torch.device) -> list[Tensor | None]:
    generator = torch.Generator(device).manual_seed(0)
    return [view and random_tensor(view, generator) for view in problem.operands]


def widened(operands: Sequence[Tensor | None], on_host: bool) -> list[Tensor | None]:
    """Converts to float64: on the CPU with `on_host`, and otherwise on the operands' device."""
    return [
        t if t is None else stored(t).to("cpu" if on_host else None, torch.float64).expand(t.shape)
        for t in operands
    ]


def as_rows(tensor: Tensor, reduced: Sequence[bool]) -> Tensor:
    """Moves the reduced dimensions to the end, and flattens them."""
    kept = [dim for dim, is_reduced in enumerate(reduced) if not is_reduced]
    order = kept + [dim for dim, is_reduced in enumerate(reduced) if is_reduced]
    return tensor.permute(order).reshape(*[tensor.shape[dim] for dim in kept], -1)


def total(tensor: Tensor, reduced: Sequence[bool]) -> Tensor:
    """Sums with `keepdim`. Unlike `Tensor.sum`, it sums nothing if no dimension is marked."""
    dims = [dim for dim, is_reduced in enumerate(reduced) if is_reduced]
    return tensor.sum(dims, keepdim=True) if dims else tensor
