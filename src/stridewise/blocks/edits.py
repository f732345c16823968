"""Edits a graph that is being lowered."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from stridewise.fusion.nodes import value
from stridewise.runtime.handle import Handle, handle_for


def insert(
    before: Node, function: Callable[..., Any], *args: Any, like: Any = None, **kwargs: Any
) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_function", function, args, kwargs, "call")
    node.meta.update(example_value=value(like), is_inserted=True)
    return node


def become(node: Node, function: Callable[..., Any], *args: Any) -> None:
    """It must write to no tensor that the program can see, but for running statistics."""
    node.op, node.target, node.args, node.kwargs = "call_function", function, args, {}
    node.meta["is_inserted"] = True


def handle_of(node: Node) -> Handle:
    return handle_for(value(node).get_device())
