"""What can be told about the nodes of a recorded graph, which may still write in place."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

from stridewise.core.view import dense_strides
from stridewise.fusion import fakes, steps
from stridewise.ops.common.activations import ACTIVATIONS
from stridewise.ops.common.epilogue import LEAKY_SLOPE
from stridewise.runtime.dispatch.operator import fits_fp32

CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}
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


def stand_in(
    argument: Any, dtype: torch.dtype | None = None, last: bool = False, device: str | None = None
) -> Any:
    """A tensor as an empty one of the sizes being compiled; `last` makes it channels-last."""
    if isinstance(argument, list | tuple) and any(isinstance(size, Node) for size in argument):
        return fakes.hints([value(size) for size in argument])
    if not isinstance(fake := value(argument), torch.Tensor):
        return fake
    shape = fakes.hints(fake.shape)
    strides = dense_strides(shape, len(shape) > 2) if last else fakes.hints(fake.stride())
    dtype = dtype if dtype and fake.is_floating_point() else fake.dtype
    return torch.empty_strided(shape, strides, dtype=dtype, device=device or fake.device)


def _name(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target) if fakes.is_plain(value(node.args[0])) else ""
    module = getattr(node.target, "__module__", None)
    known = node.op == "call_function" and module in _PYTORCHS and node.kwargs.get("out") is None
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


def _slope(input: Node, negative_slope: object = LEAKY_SLOPE) -> object:
    return negative_slope


def activation_of(node: Node) -> tuple[str, float] | None:
    """The name and the slope of an activation that we can fuse."""
    tests = {name: kind.calls.get(called(node)) for name, kind in ACTIVATIONS.items()}
    name = next((name for name, test in tests.items() if test and read_as(test, node)), None)
    slope = read_as(_slope, node) if name == "leaky_relu" else LEAKY_SLOPE
    return (name, float(slope)) if name and fits_fp32(slope) else None


def only_user(node: Any) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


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


def may_write(node: Node) -> bool:
    """To a tensor other than a norm's running statistics, or to a switch of PyTorch's."""
    if not node.op.startswith("call") or node.target in steps.ALL or node.meta.get("is_inserted"):
        return False
    name = _name(node)
    if inspect.isfunction(node.target) and name:
        return bool((arguments_of(node, node.target) or {}).get("inplace"))
    in_place = name.endswith("_") or (name[:1] == "i" and hasattr(operator, name[1:]))
    return not name or in_place or name == "setitem"


def _after(node: Node, until: Node | None = None) -> Iterator[Node]:
    while (node := node.next) is not until and node.op != "output":
        yield node


def is_undisturbed(first: Node, last: Node) -> bool:
    """Whether what the first node reads is still the same at the last."""
    return not any(map(may_write, _after(first, last)))


def is_written_after(node: Node, point: Node) -> bool:
    """Whether a node after `point` may write to this one's memory."""
    sharing, pending = {node}, [node]
    while pending:
        each = pending.pop()
        new = [n for n in (*each.users, *each.all_input_nodes) if n not in sharing]
        new = [n for n in new if _holds_memory_of(value(n), value(node))]
        sharing.update(new)
        pending += new
    users = [user for each in sharing for user in each.users if user > point and may_write(user)]
    return any(overwritten(user) in (None, *sharing) for user in users)


def _holds_memory_of(held: object, tensor: torch.Tensor) -> bool:
    return any(
        fakes.shares_memory(tensor, t) for t in (held if isinstance(held, list | tuple) else [held])
    )


def is_callers(node: Node) -> bool:
    """Whether it shares memory with an input or an output of the graph. The caller may overwrite
    that before the backward pass, so we may save it only where stock does."""
    ends = [*node.graph.find_nodes(op="placeholder"), *node.graph.output_node().all_input_nodes]
    return any(fakes.shares_memory(value(node), value(end)) for end in ends)


def insert(before: Node, function: Callable[..., Any], *arguments: Any) -> Node:
    """A call of PyTorch's own ops on operands that the rewriting has not changed."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, arguments)
    values = torch.fx.map_arg(arguments, value)
    node.meta.update(example_value=fakes.on_fakes(function, *values), is_inserted=True)
    return node


def replace(old: Node, function: Callable[..., Any], arguments: dict[str, Any]) -> Node:
    with old.graph.inserting_before(old):
        new = old.graph.call_function(function, (), arguments)
    new.meta = dict(old.meta)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    return new


def erase_unused(*nodes: Node) -> None:
    """Erases the calls that have lost their users and write nothing, and then their operands."""
    for node in nodes:
        writes = node.target is steps.norm or may_write(node)  # the first, to running statistics
        if node.op.startswith("call") and not (node.users or node._erased or writes):
            operands = node.all_input_nodes
            node.graph.erase_node(node)
            erase_unused(*operands)
