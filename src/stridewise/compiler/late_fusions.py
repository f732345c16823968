"""The rules for the forward and backward graphs that Inductor is handed.

Nothing in those writes in place, so here a second user or a mutation is no obstacle in itself.
Each rule takes a node, and says whether it fired.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from stridewise.compiler import inductor, operators, verdicts
from stridewise.compiler.nodes import insert_late, value
from stridewise.core.view import dense_strides


def _call(before: Node, function: Callable[..., Any], *arguments: Any) -> Node:
    node = insert_late(before, function, *arguments)
    if function is not operator.getitem:
        inductor.keep_strides(node)
    return node


def statistics(norm: Node) -> bool:
    """The convolution before a norm measures its result, which saves the norm its first pass."""
    target, given = inductor.call_of(norm)
    if target not in (operators.norm, operators.updating_norm):
        return False
    conv, groups = given["x"], given["groups"]
    if conv.target is not operators.convolution or not verdicts.measuring_pays(conv, groups):
        return False
    measuring = _call(conv, operators.measured_convolution, *conv.args, groups)
    y, mean, variance = (_call(conv, operator.getitem, measuring, i) for i in range(3))
    conv.replace_all_uses_with(y)
    conv.graph.erase_node(conv)
    norm.kwargs = {**norm.kwargs, "known_mean": mean, "known_variance": variance}
    inductor.keep_strides(norm)
    return True


def accumulation(add: Node) -> bool:
    """Where a convolution's input has another user, its gradient is added in the epilogue."""
    if add.target is not torch.ops.aten.add.Tensor or add.kwargs or len(add.all_input_nodes) != 2:
        return False
    total, addends = value(add), add.all_input_nodes
    if not all(inductor.is_plain(value(n)) and _alike(value(n), total) for n in addends):
        return False
    for ours, other in (addends[::-1], addends):
        if backward := _as_input_gradient(ours):
            grad, _, w, *geometry, _ = backward.args
            if not verdicts.accumulating_pays(grad, w, other, geometry):
                continue
            fused = _call(add, operators.input_gradient, grad, w, other, *geometry)
            add.replace_all_uses_with(fused)
            add.graph.erase_node(add)
            _drop(backward, 0)
            return True
    return False


def _alike(addend: Any, total: Any) -> bool:
    if total.dim() < 3 or not inductor.same_sizes(addend.shape, total.shape):
        return False
    last = inductor.same_sizes(total.stride(), dense_strides(total.shape, True))
    return last and addend.dtype == total.dtype and inductor.hints(addend.stride())[1] == 1


def _as_input_gradient(item: Any) -> Any:
    """The backward pass whose input gradient it is, if nothing else wants that."""
    if item.target is not operator.getitem or len(item.users) != 1:
        return None
    source, index = item.args
    fits = source.target is operators.convolution_backward and index == 0 and source.args[-1][0]
    return source if fits and [u.args[1] for u in source.users].count(0) == 1 else None


def cancelled_bias(backward: Any) -> bool:
    """A batch or instance norm takes each channel's mean away, and with it the bias before it.
    So that gradient is zero, and summing for it would give only rounding error."""
    if backward.target is not operators.convolution_backward or not backward.args[-1][2]:
        return False
    grad = backward.args[0]
    if grad.target is not operator.getitem or grad.args[1] != 0:
        return False
    target, norm = inductor.call_of(grad.args[0])
    if target is not operators.norm_backward or not norm["wanted"][0]:
        return False
    if type(channels := value(grad).shape[1]) is not int or norm["groups"] not in (None, channels):
        return False
    for item in [user for user in backward.users if user.args[1] == len(value(backward)) - 1]:
        fake = value(item)
        with item.graph.inserting_before(item):
            like = {"dtype": fake.dtype, "device": fake.device}
            zeros = item.graph.call_function(torch.ops.aten.full.default, ([channels], 0), like)
        zeros.meta["val"] = fake
        item.replace_all_uses_with(zeros)
    _drop(backward, 2)
    return True


def _drop(backward: Any, which: int) -> None:
    """Stops asking for one of a convolution's three gradients, which has no user left."""
    wanted = list(backward.args[-1])
    place, wanted[which] = sum(wanted[:which]), False
    for item in list(backward.users):
        if item.args[1] == place:
            backward.graph.erase_node(item)
        elif item.args[1] > place:
            item.update_arg(1, item.args[1] - 1)
    if not backward.users:
        backward.graph.erase_node(backward)
        return
    backward.args = (*backward.args[:-1], wanted)
    backward.meta["val"] = [made for i, made in enumerate(value(backward)) if i != place]
    inductor.keep_strides(backward)


RULES: list[Callable[[Node], bool]] = [statistics, accumulation, cancelled_bias]


def fuse(module: GraphModule) -> Counter[str]:
    """In place. Says how often each rule fired."""
    fired: Counter[str] = Counter()
    for rule in RULES:
        for node in list(module.graph.nodes):
            fired[rule.__name__] += node.op == "call_function" and rule(node)
    if fired := +fired:
        module.graph.lint()
        module.recompile()
    return fired
