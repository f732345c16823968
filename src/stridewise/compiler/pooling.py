"""Keeps channels-last tensors out of PyTorch's gradient of padded average pooling.

That kernel is wrong for them. Inductor calls it for large windows, in a layout of its own choosing,
and a C++ wrapper's call does not pass the dispatcher, where our hook would catch it.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule

from stridewise.compiler import inductor
from stridewise.compiler.nodes import insert_late
from stridewise.fusion import fakes
from stridewise.fusion.nodes import value

_aten = torch.ops.aten


def make_channels_first(module: GraphModule) -> None:
    """The input only tells the kernel a shape and a layout, so an empty tensor can stand for it.
    Where Inductor generates the gradient itself, neither that tensor nor the copy is ever made."""
    target = _aten.avg_pool2d_backward.default
    for node in module.graph.find_nodes(op="call_function", target=target):
        given = inductor.call_of(node).arguments
        if value(node).dim() != 4 or not any(given["padding"]):
            continue
        grad, x, *settings = given.values()
        empty = insert_late(
            node, _aten.empty_like.default, x, memory_format=torch.contiguous_format
        )
        dx = insert_late(node, target, grad, empty, *settings)
        if not fakes.same_sizes(value(dx).stride(), value(node).stride()):
            dx = insert_late(node, _aten.clone.default, dx, memory_format=torch.channels_last)
        node.replace_all_uses_with(dx)
        module.graph.erase_node(node)
        module.recompile()
