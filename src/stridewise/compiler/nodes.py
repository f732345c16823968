"""Edits the graphs that Inductor is handed."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from stridewise.fusion import fakes
from stridewise.fusion.nodes import value


def insert_late(before: Node, function: Callable[..., Any], *arguments: Any, **named: Any) -> Node:
    """A call in the graph of a forward or backward pass. Only constants may be `named`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, arguments, named)
    values = torch.fx.map_arg(arguments, value)
    is_item = function is operator.getitem
    node.meta["val"] = function(*values) if is_item else fakes.on_fakes(function, *values, **named)
    return node
