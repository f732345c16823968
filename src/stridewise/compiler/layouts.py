"""Lets a step's layout travel only as far as the program cannot tell.

Strides decide whether `view` works and whether `reshape` shares memory. So a value gets stock's
strides back as soon as anything uses it that is not known to be blind to them.
"""

from __future__ import annotations

from torch import Tensor
from torch.fx import Graph, Node

from stridewise.compiler import inductor, steps
from stridewise.compiler.nodes import called, overwritten, value
from stridewise.runtime.view import dense_strides

_STEPS = (steps.convolution, steps.norm, steps.attention)
# Each reads values alone, and gives a new tensor unless it is told to work in place.
_BLIND = {
    *("add", "sub", "mul", "div", "truediv", "neg", "pow", "square", "sqrt", "rsqrt", "exp"),
    *("relu", "relu6", "leaky_relu", "silu", "gelu", "elu", "mish", "sigmoid", "tanh", "clamp"),
    *("hardtanh", "hardswish", "hardsigmoid", "cat", "pad", "interpolate", "mean", "sum"),
    *[f"{pool}{rank}d" for pool in ("max_pool", "avg_pool", "adaptive_avg_pool") for rank in "123"],
}


def _is_blind(user: Node, operand: Node) -> bool:
    if user.target in (*_STEPS, steps.frozen_norm) or called(user) == "size":
        return True
    if called(user) not in _BLIND or not inductor.is_plain(value(user)):
        return False
    return overwritten(user) is not operand or len(operand.users) == 1


def _order(stock: Tensor) -> list[int]:
    """Of its dimensions, from the outermost."""
    shape, strides = inductor.hints(stock.shape), inductor.hints(stock.stride())
    dims = list(range(len(shape)))
    if len(shape) > 2 and dense_strides(shape, False) != strides == dense_strides(shape, True):
        return [0, *dims[2:], 1]
    return sorted(dims, key=lambda dim: -strides[dim])


def restore_strides(graph: Graph) -> None:
    loose: set[Node] = set()  # values whose strides may not be stock's
    for node in list(graph.nodes):
        source = overwritten(node)
        inherits = source in loose if source else not loose.isdisjoint(node.all_input_nodes)
        if not (node.target in _STEPS or (inherits and isinstance(value(node), Tensor))):
            continue
        if all(_is_blind(user, node) for user in node.users):
            loose.add(node)
            continue
        users = list(node.users)
        with graph.inserting_after(node):
            restored = graph.call_function(steps.in_order, (node, _order(value(node))))
        restored.meta = dict(node.meta)
        for user in users:
            user.replace_input_with(node, restored)
