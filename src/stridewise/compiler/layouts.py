"""Lets a step's layout travel only as far as the program cannot tell.

Strides decide whether `view` works and whether `reshape` shares memory. So a value gets stock's
strides back as soon as anything uses it that is not known to be blind to them. Gradients
get them back where they leave.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from stridewise.compiler import inductor, steps
from stridewise.compiler.nodes import called, overwritten, value
from stridewise.core.view import dense_strides
from stridewise.ops.common.activations import ACTIVATIONS

_STEPS = (steps.convolution, steps.norm, steps.attention, steps.pool)
# Each reads values alone, and gives a new tensor unless it is told to work in place.
_BLIND = {
    *("add", "sub", "mul", "div", "truediv", "neg", "pow", "square", "sqrt", "rsqrt", "exp"),
    *[function for activation in ACTIVATIONS.values() for function in activation.calls],
    *("mish", "tanh", "clamp", "hardsigmoid", "cat", "pad", "interpolate", "mean", "sum"),
    *[f"{pool}{rank}d" for pool in ("max_pool", "avg_pool", "adaptive_avg_pool") for rank in "123"],
}


def _is_blind(user: Node, operand: Node) -> bool:
    if user.target in (*_STEPS, steps.frozen_norm, steps.interpolate) or called(user) == "size":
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


class _GradientInOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: list[int]) -> Tensor:
        ctx.order = order
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return steps.in_order(grad, ctx.order), None


def gradient_in_order(x: Tensor, order: list[int]) -> Tensor:
    return _GradientInOrder.apply(x, order) if torch.is_grad_enabled() else x  # type: ignore[no-any-return]


def _guard_gradients(node: Node, loose: set[Node]) -> None:
    """Of the operands that come from the rest of the program, and so may have its hooks."""
    for operand in node.all_input_nodes:
        stock = value(operand)
        if operand in loose or operand is overwritten(node) or not inductor.is_plain(stock):
            continue
        if stock.requires_grad and stock.dim() > 2:
            with node.graph.inserting_before(node):
                guarded = node.graph.call_function(gradient_in_order, (operand, _order(stock)))
            guarded.meta = dict(operand.meta)
            node.replace_input_with(operand, guarded)


def restore_strides(graph: Graph) -> None:
    loose: set[Node] = set()  # values whose strides may not be stock's
    for node in list(graph.nodes):
        source = overwritten(node)
        inherits = source in loose if source else not loose.isdisjoint(node.all_input_nodes)
        if not (node.target in _STEPS or (inherits and isinstance(value(node), Tensor))):
            continue
        _guard_gradients(node, loose)
        if all(_is_blind(user, node) for user in node.users):
            loose.add(node)
            continue
        users = list(node.users)
        with graph.inserting_after(node):
            restored = graph.call_function(steps.in_order, (node, _order(value(node))))
        restored.meta = dict(node.meta)
        for user in users:
            user.replace_input_with(node, restored)
