"""Joins calls of a lowered graph, where that saves launches or a pass over memory."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from stridewise.blocks import calls, joint_backward
from stridewise.blocks.edits import become, handle_of, insert
from stridewise.fusion import filters, gains
from stridewise.fusion.nodes import (
    called,
    is_undisturbed,
    is_written_after,
    only_user,
    stand_in,
    value,
)
from stridewise.ops.conv.into_norm import IntoNormArgs

_LIKE_ANOTHER = ("expand_as", "view_as", "reshape_as", "type_as", "to")


def _calls_of(graph: Graph, function: Any) -> list[Node]:
    return [node for node in graph.nodes if node.target is function]


def _outputs_reached(graph: Graph) -> dict[Node, frozenset[Node]]:
    """The outputs whose gradients reach each node."""
    reached = dict[Node, frozenset[Node]]()
    for node in reversed(graph.nodes):
        users = [u for u in node.users if u.args[:1] == (node,) or called(u) not in _LIKE_ANOTHER]
        found = [reached[user] if user.op != "output" else {node} for user in users]
        has_gradient = getattr(value(node), "requires_grad", True)
        reached[node] = frozenset().union(*found) if has_gradient else frozenset()
    return reached


def _norm_and_convolution(norm: Node, reached: dict[Node, frozenset[Node]]) -> str | None:
    """Says which fusion of `joint_backward.py` fired. The convolution moves up to the norm."""
    x, weight, bias, *_, template = given = list[Any](norm.args)
    kind = template.args.norm
    is_batch_norm = not (kind.groups or kind.sizes or kind.frozen) and template.args.saves_output
    if not (
        is_batch_norm and template.args.alpha == 1 and weight and bias and value(x).requires_grad
    ):
        return None
    conv = min(
        [user for user in norm.users if user.target is not calls.channels_last] or norm.users,
        default=None,
    )
    if conv is None or conv.target is not calls.convolution or conv.args[0] is not norm:
        return None
    if reached[norm] != reached[conv]:  # the weight's hooks could be called without a gradient
        return None
    _, w, *rest, settings = list[Any](conv.args)
    is_plain = not any(rest) and not settings.args.activation and w.op == "placeholder"
    fits = (
        value(weight).dtype == value(bias).dtype
        and value(x).dtype == template.dtype == settings.dtype
    )
    if not (is_plain and fits and is_undisturbed(norm, conv)):
        return None
    y, result = stand_in(norm, None, True, "meta"), min(conv.users, key=lambda item: item.args[1])  # type: ignore[arg-type, return-value]
    stats = torch.empty(y.shape[1], dtype=torch.float32, device="meta")
    addend = y if len(norm.users) > 1 else None
    args = IntoNormArgs(
        stand_in(result, None, True, "meta"),
        y,
        stand_in(w, y.dtype, False, "meta"),
        settings.args.geometry,
        addend,
        y,
        stats,
        stats,
        0.0,
    )
    takes_sums = gains.norm_sums_pay(args, handle_of(norm))
    adds = addend is not None and gains.addend_pays(args.plain, handle_of(norm))
    if not (takes_sums or adds):
        return None
    both = insert(norm, joint_backward.norm_and_convolution, given, w, settings, takes_sums)
    for item in list(conv.users):
        become(item, operator.getitem, both, item.args[1] + 1)  # type: ignore[operator]
    conv.graph.erase_node(conv)
    become(norm, operator.getitem, both, 0)
    return "norm_sums" if takes_sums else "accumulation"


def _cached_frames(cat: Node) -> str | None:
    """In inference, a convolution reads cached frames and a norm's result from one tensor, into
    which the norm writes."""
    pieces, dim = list[Any](cat.args)
    user, norm = only_user(cat), pieces[-1]
    if (
        len(pieces) != 2
        or norm.target is not calls.norm
        or not pieces[0] < norm
        or value(cat).requires_grad
    ):
        return None
    x, weight, bias, residual, *_, template = norm.args
    dtypes = {value(each).dtype for each in (x, cat, *pieces)}
    is_plain = template.args.norm.first == 1 and not (bias or residual) and len(dtypes) == 1
    is_read = user is not None and user.target is calls.convolution and user.args[0] is cat
    if not (is_plain and is_read and is_undisturbed(norm, cat)) or is_written_after(norm, norm):
        return None
    if any(
        user.op == "output"
        or (user.target in (calls.in_order, calls.with_strides) and not user.args[2])
        for user in norm.users
    ):
        return None
    both = insert(norm, calls.frames_and_norm, pieces[0], x, weight, dim, template)
    become(cat, operator.getitem, both, 0)
    become(norm, operator.getitem, both, 1)
    return "cached_frames"


def _tables(eps: float, *columns: list[Tensor] | None) -> Sequence[Tensor]:
    """Each column has one of `shift_and_scale`'s operands for all the norms."""
    joined: list[Any] = [column and torch.cat(column) for column in columns]
    bias, mean, variance, weight, shift = joined
    table = filters.shift_and_scale(bias, mean, variance, weight, shift, eps)
    return torch.split(table, [len(each) for each in columns[1] or ()])


def _share_tables(graph: Graph) -> None:
    """Alone, the table of each frozen norm would take more launches than the norm did."""
    alike = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=filters.shift_and_scale):
        operands = node.all_input_nodes
        if all(n.op == "placeholder" and only_user(n) is node for n in operands):
            kinds = [n and (value(n).dtype, value(n).device) for n in node.args[:-1]]
            alike[node.args[-1], tuple(kinds)].append(node)
    for (eps, present), nodes in alike.items():
        columns = [kind and [node.args[i] for node in nodes] for i, kind in enumerate(present)]
        tables = insert(nodes[0], _tables, eps, *columns)
        for index, node in enumerate(nodes):
            become(node, operator.getitem, tables, index)


def _share_counting(graph: Graph) -> None:
    """Every batch norm counts its batches, which one launch can do."""
    nodes = [
        n
        for n in graph.find_nodes(op="call_method", target="add_")
        if n.args[1:] == (1,) and not n.kwargs
    ]
    nodes = [
        n
        for n in nodes
        if n.args[0].op == "placeholder"
        and only_user(n.args[0])
        and not n.users
        and value(n).dim() == 0
    ]
    if len(nodes) > 1:
        insert(nodes[0], torch._foreach_add_, [node.args[0] for node in nodes], 1)
        for node in nodes:
            graph.erase_node(node)


def merge(graph: Graph) -> Counter[str]:
    """In place. Says how often each fusion fired."""
    _share_tables(graph)
    _share_counting(graph)
    reached = _outputs_reached(graph)
    fired = [_norm_and_convolution(norm, reached) for norm in _calls_of(graph, calls.norm)]
    fired += map(_cached_frames, _calls_of(graph, calls.cat))
    return Counter(filter(None, fired))
