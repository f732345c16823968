"""The mean of each map, whose gradient stock writes out in full, and in channels-first."""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stridewise.core import torch_api
from stridewise.fusion import fakes
from stridewise.fusion.nodes import called, read_as, value


def is_trained_mean_of_maps(node: Node) -> bool:
    """As squeeze-and-excitation takes it, or a classifier's head."""
    if not (fakes.is_plain(value(node)) and value(node).requires_grad and value(node).dim() > 2):
        return False
    name, rank = called(node), value(node).dim()

    def pools(input: Node, output_size: Any) -> bool:
        return output_size in (1, (1,) * (rank - 2), [1] * (rank - 2))

    def averages(input: Node, dim: Any, keepdim: bool = False) -> bool:
        dims = dim if isinstance(dim, tuple | list) else [dim]
        return keepdim and None not in dims and sorted(d % rank for d in dims) == [*range(2, rank)]

    reader: Any = {"mean": averages, f"adaptive_avg_pool{rank - 2}d": pools}.get(name)
    is_found = reader and node.args and read_as(reader, node)
    return bool(is_found) and value(node).dtype == value(node.args[0]).dtype


class _MeanOfMaps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return x.mean(tuple(range(2, x.dim())), keepdim=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.div(grad, prod(ctx.shape[2:])).expand(ctx.shape)


_apply = torch_api.direct_apply(_MeanOfMaps)


def mean_of_maps(x: Tensor) -> Tensor:
    """Its gradient is one value for each map, expanded."""
    return _apply(x)  # type: ignore[no-any-return]
