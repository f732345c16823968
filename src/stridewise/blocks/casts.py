"""Autocast's copies of the convolutions' parameters, made several at a time.

One by one, each costs the host a launch in the forward pass, and a node and a launch in the
backward pass. In a small ConvNet that is a fifth of all launches.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from stridewise.blocks import calls, joint_backward
from stridewise.blocks.edits import insert
from stridewise.core import torch_api
from stridewise.fusion.nodes import only_user, value

# Of a group. Its gradients arrive together, so this bounds their memory and DDP's wait for them.
_MAX_ELEMENTS, _MIN_COUNT = 1 << 21, 4


def _copies(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    if torch.is_grad_enabled() or not tensors or not torch_api.are_plain(*tensors):
        return [tensor.to(dtype) for tensor in tensors]
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return copies


class _Casts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype = tensors[0].dtype
        ctx.set_materialize_grads(False)
        return tuple(_copies(tensors, dtype))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        copies = iter(_copies([grad for grad in grads if grad is not None], ctx.dtype))
        return None, *[grad if grad is None else next(copies) for grad in grads]


cast_together = torch_api.direct_apply(_Casts)


def _outputs_reached(graph: Graph) -> dict[Node, frozenset[Node]]:
    """The outputs whose gradients reach each node."""
    reached = dict[Node, frozenset[Node]]()
    for node in reversed(graph.nodes):
        found = [reached[user] if user.op != "output" else {node} for user in node.users]
        has_gradient = getattr(value(node), "requires_grad", True)
        reached[node] = frozenset().union(*found) if has_gradient else frozenset()
    return reached


def _parameters_cast(graph: Graph) -> Iterator[tuple[Node, torch.dtype]]:
    for node in graph.nodes:
        given = list[Any](node.args)
        if node.target is calls.convolution:
            tensors, dtype = given[1:3], given[4].dtype
        elif node.target is joint_backward.norm_and_convolution:
            tensors, dtype = given[1:2], given[2].dtype
        else:
            continue
        for tensor in tensors:
            is_own = tensor and tensor.op == "placeholder" and only_user(tensor) is node
            if is_own and value(tensor).dtype != dtype:
                yield tensor, dtype


def share_casts(graph: Graph) -> None:
    """A group's parameters get a gradient all or none, so no hook of one is called without it."""
    reached, alike = _outputs_reached(graph), defaultdict[Any, list[list[Node]]](lambda: [[]])
    for node, dtype in _parameters_cast(graph):
        fake = value(node)
        groups = alike[dtype, fake.dtype, fake.device, fake.requires_grad, reached[node]]
        if sum(value(each).numel() for each in (*groups[-1], node)) > _MAX_ELEMENTS:
            groups.append([])
        groups[-1].append(node)
    for (dtype, *_), groups in alike.items():
        for group in [group for group in groups if len(group) >= _MIN_COUNT]:
            users = [next(iter(node.users)) for node in group]
            copies = insert(users[0], cast_together, dtype, *group)
            for index, (node, user) in enumerate(zip(group, users, strict=True)):
                user.replace_input_with(node, insert(user, operator.getitem, copies, index))
