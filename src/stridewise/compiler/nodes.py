"""What can be told about the nodes of Dynamo's graph, which may still write in place."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from stridewise.compiler import inductor
from stridewise.core.view import dense_strides

_IN_PLACE = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "truediv"}
_RESHAPING = {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "set_"}
_RESHAPING |= {"as_strided_", "resize_", "resize_as_"}
_LOOKING = {"size", "item", "getitem", "view", "reshape", "permute", "transpose", "detach", "to"}
_LOOKING |= {"squeeze", "unsqueeze", "flatten", "float", "contiguous"}
_PYTORCHS = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator")


def value(argument: Any) -> Any:
    """What stock gives there: a fake tensor, a symbol or a constant."""
    if not isinstance(argument, Node):
        return argument
    return argument.meta.get("example_value", argument.meta.get("val"))  # Dynamo's, or Inductor's


def stand_in(argument: Any, dtype: torch.dtype | None = None, last: bool = False) -> Any:
    """A tensor as an empty one of the sizes being compiled; `last` makes it channels-last."""
    if isinstance(argument, list | tuple) and any(isinstance(size, Node) for size in argument):
        return inductor.hints([value(size) for size in argument])
    if not isinstance(fake := value(argument), torch.Tensor):
        return fake
    shape = inductor.hints(fake.shape)
    strides = dense_strides(shape, len(shape) > 2) if last else inductor.hints(fake.stride())
    dtype = dtype if dtype and fake.is_floating_point() else fake.dtype
    return torch.empty_strided(shape, strides, dtype=dtype, device=fake.device)


def _name(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target) if inductor.is_plain(value(node.args[0])) else ""
    module = getattr(node.target, "__module__", None)
    known = node.op == "call_function" and module in _PYTORCHS and "out" not in node.kwargs
    return getattr(node.target, "__name__", "") if known else ""


def called(node: Any) -> str:
    """The name of PyTorch's function, method or operator, without any mark of working in place."""
    name = _name(node) if isinstance(node, Node) else ""
    return _IN_PLACE.get(name) or name.removesuffix("_")


def changes_shapes(node: Node) -> bool:
    """In place, so that Dynamo's record of an earlier node is out of date."""
    return _name(node) in _RESHAPING


def overwritten(node: Node) -> Node | None:
    """The operand that a pointwise node writes to: it is then its result as well."""
    return next((n for n in node.all_input_nodes if value(n) is value(node)), None)


def arguments_of(node: Node, function: Callable[..., Any]) -> dict[str, Any] | None:
    """The node's arguments by the function's signature, or None if that does not take them."""
    try:
        bound = inspect.signature(function).bind(*node.args, **node.kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    return bound.arguments


def read_as(reader: Callable[..., Any], node: Node) -> Any:
    """Calls `reader` with the node's arguments but `inplace`, or gives None if it does not take
    them. Only PyTorch's Python functions have that one: in its place, `elu_` has a scale."""
    args, kwargs = node.args, node.kwargs
    if inspect.isfunction(node.target) and "inplace" in (
        given := arguments_of(node, node.target) or {}
    ):
        args, kwargs = (), {name: value for name, value in given.items() if name != "inplace"}
    try:
        inspect.signature(reader).bind(*args, **kwargs)
    except TypeError:
        return None
    return reader(*args, **kwargs)


def follows(first: Any, then: Node, writes: bool = False) -> bool:
    """Whether one node's work can be put off and done in the other: nobody else sees its result,
    and nothing between them can write to a tensor or switch a mode. If the first `writes`, nothing
    between them may read one either."""
    if not isinstance(first, Node) or list(first.users) != [then]:
        return False
    mentions: list[Node] = []
    torch.fx.map_arg((then.args, then.kwargs), mentions.append)
    between = first.next
    while between is not then and _only_looks(between, not writes):
        between = between.next
    return between is then and mentions.count(first) == 1


def _only_looks(node: Node, may_read: bool) -> bool:
    harmless = _LOOKING if may_read else {"size"}
    if node.op in ("placeholder", "get_attr") or _name(node) in harmless:
        return True
    is_number = isinstance(value(node), torch.SymInt | torch.SymFloat)
    return is_number and getattr(operator, _name(node), None) is node.target


def is_callers(node: Node) -> bool:
    """Whether it shares memory with an input or an output of the graph. The caller may overwrite
    that before the backward pass, so we may save it only where stock does."""
    ends = [*node.graph.find_nodes(op="placeholder"), *node.graph.output_node().all_input_nodes]
    return any(inductor.shares_memory(value(node), value(end)) for end in ends)


def insert(before: Node, function: Callable[..., Any], *arguments: Any) -> Node:
    """A call of PyTorch's own ops on operands that the rewriting has not changed."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, arguments)
    values = torch.fx.map_arg(arguments, value)
    node.meta["example_value"] = inductor.on_fakes(function, *values)
    return node


def insert_late(before: Node, function: Callable[..., Any], *arguments: Any, **named: Any) -> Node:
    """A call in the graph of a forward or backward pass. Only constants may be `named`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, arguments, named)
    values = torch.fx.map_arg(arguments, value)
    is_item = function is operator.getitem
    node.meta["val"] = (
        function(*values) if is_item else inductor.on_fakes(function, *values, **named)
    )
    return node


def replace(old: Node, function: Callable[..., Any], arguments: dict[str, Any]) -> Node:
    with old.graph.inserting_before(old):
        new = old.graph.call_function(function, (), arguments)
    new.meta = dict(old.meta)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    return new
