"""Records the ops of a `forward` as an FX graph, without computing any.

The program's code meets ordinary tensors: its own, and an empty one for each result. Every question
about them is answered from a fake tensor. So it takes the branches that a real call would.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg
from torch.overrides import TorchFunctionMode

from stridewise.blocks.state import State, Unfusable, is_constant
from stridewise.blocks.strides import with_stocks_strides
from stridewise.blocks.watch import Watch, is_under_except
from stridewise.core import notices, torch_api
from stridewise.fusion import fakes
from stridewise.fusion.nodes import called, changes_shapes, value

_MAX_NODES = 30_000
_QUESTIONS = {
    *(
        "dtype",
        "device",
        "layout",
        "requires_grad",
        "ndim",
        "dim",
        "ndimension",
        "get_device",
        "type",
    ),
    *("is_cuda", "is_cpu", "is_meta", "is_mps", "is_xpu", "is_nested", "is_sparse", "is_quantized"),
    *("is_floating_point", "is_complex", "element_size", "itemsize", "result_type"),
}
_OF_SIZES = {"shape", "size", "numel", "nelement", "__len__", "stride", "is_contiguous"}
_TENSOR_ATTRIBUTES = {"T", "mT", "data"}
_OF_AUTOGRAD = {"requires_grad_", "detach_", "backward", "retain_grad", "register_hook", "__set__"}
_OPERATORS: dict[str, Callable[..., Any]] = {
    "__getitem__": operator.getitem,
    "__setitem__": operator.setitem,
    "__pow__": operator.pow,
}
# They make a dimension of size 1 whatever the input's sizes.
_MAKING_ONES = ("adaptive_", "mean", "sum", "amax", "var", "norm", "unsqueeze", "flatten")


def ambient_state() -> tuple[object, ...]:
    """The thread's switches that decide what an op computes."""
    autocasts = [
        torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cuda", "cpu")
    ]
    modes = (torch.is_grad_enabled(), torch.is_inference_mode_enabled())
    return *modes, *autocasts, torch.get_default_dtype()


class Recorder(TorchFunctionMode):
    def __init__(self, state: State, watch: Watch) -> None:
        super().__init__()
        self.graph, self._state, self._watch = Graph(), state, watch
        self._fakes, self._ambient = fakes.new_mode(), ambient_state()
        self._nodes: dict[int, Node] = {}  # by a tensor's id: the last node that gave it
        self.inputs: dict[Node, Tensor] = {}
        self.results: list[Tensor] = []  # the empty tensors that the program has been given
        self._varying: set[Node] = set()  # what is made from the arguments
        self.needs_its_sizes = False  # or else the graph serves arguments of other sizes too
        self._has_squeezed = False

    def node_of(self, tensor: Tensor) -> Node:
        if id(tensor) not in self._nodes:
            if id(tensor) not in self._state.tensors:
                raise Unfusable("it uses a tensor that is neither an argument nor an attribute")
            if type(tensor) not in (Tensor, torch.nn.Parameter) or not torch_api.is_ordinary(
                tensor
            ):
                raise Unfusable(f"it uses a {type(tensor).__name__} that is no plain tensor")
            node = self._nodes[id(tensor)] = self._placeholder(tensor)
            self.inputs[node] = tensor
            if self._state.tensors[id(tensor)][1]:
                self._varying.add(node)
        return self._nodes[id(tensor)]

    def _placeholder(self, tensor: Tensor) -> Node:
        with self.graph.inserting_before(None):
            node = self.graph.placeholder(self._state.variables[id(tensor)])
        node.meta["example_value"] = self._fakes.from_tensor(tensor, static_shapes=True)
        return node

    def __torch_function__(
        self,
        func: Any,
        kinds: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        watch = self._watch
        watch.is_paused = True
        try:
            if watch.failure:
                raise watch.failure
            return self._call(func, args, kwargs or {})
        except Exception as error:
            notices.raise_if_interruption(error)
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            watch.failure = Unfusable(f"{_name_of(func)} cannot be recorded ({cause})")
            raise watch.failure from None
        except Unfusable as failure:
            watch.failure = failure
            raise
        finally:
            watch.is_paused = False

    def _operand(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self.node_of(argument)
        if not (is_constant(argument) or isinstance(argument, torch.Generator | type)):
            raise Unfusable(f"it gives an op a {type(argument).__name__}")
        return argument

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = _name_of(func)
        if name in ("_set_grad_enabled", "_assert") and not isinstance(args[0], Tensor):
            return func(*args)
        if name in _OF_AUTOGRAD or name in ("item", "__bool__", "tolist", "data_ptr", "numpy"):
            raise Unfusable(f"it calls Tensor.{name}")
        tensors: list[Tensor] = []
        map_aggregate(
            (args, kwargs), lambda t: tensors.append(t) if isinstance(t, Tensor) else None
        )
        operands, named = map_aggregate((tuple(args), kwargs), self._operand)
        varies = any(self.node_of(tensor) in self._varying for tensor in tensors)
        self.needs_its_sizes |= varies and (self._has_squeezed or name in _OF_SIZES)
        given, keywords = map_arg(operands, value), map_arg(named, value)
        with self._fakes:
            result = func(*given, **keywords)
        result = with_stocks_strides(result, name, func, given, keywords)
        items = list(result) if isinstance(result, tuple | list) else [result]
        if not any(isinstance(item, Tensor) for item in items) and name != "__setitem__":
            if name not in _QUESTIONS | _OF_SIZES and result is not NotImplemented:
                raise Unfusable(f"it asks a tensor for {name}")
            return result
        node = self._node(func, name, operands, named)
        node.meta["example_value"] = result
        self._require_repeatable(node)
        if varies:
            self._varying.add(node)
            self._has_squeezed |= name == "squeeze"
            self.needs_its_sizes |= _depends_on_sizes(node, name)
        if isinstance(result, tuple | list):
            items = [self._given(self._item(node, i), tensors) for i in range(len(result))]
            return type(result)(items)
        return self._given(node, tensors)

    def _require_repeatable(self, node: Node) -> None:
        if self._watch.unwatched is not None:
            raise Unfusable("it makes a tensor in a function whose results are cached")
        if ambient_state() != self._ambient:
            raise Unfusable("it switches autocast or gradients")
        if self._watch.catching or is_under_except():
            raise Unfusable("it would catch an op's error")
        if changes_shapes(node):
            raise Unfusable("it reshapes a tensor in place")
        if len(self.graph.nodes) > _MAX_NODES:
            raise Unfusable("it makes too many calls")

    def _node(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        if func.__name__ == "__get__":
            if name not in _TENSOR_ATTRIBUTES:
                raise Unfusable(f"it asks a tensor for {name}")
            return self.graph.call_function(getattr, (args[0], name))
        if name in _OPERATORS or func is Tensor.__pow__:
            return self.graph.call_function(_OPERATORS.get(name, operator.pow), args)
        if getattr(Tensor, name, None) is func:
            return self.graph.call_method(name, args, kwargs)
        return self.graph.create_node("call_function", func, args, kwargs, "call")

    def _item(self, node: Node, index: int) -> Node:
        item = self.graph.call_function(operator.getitem, (node, index))
        item.meta["example_value"] = value(node)[index]
        if node in self._varying:
            self._varying.add(item)
        return item

    def _given(self, node: Node, operands: list[Tensor]) -> Any:
        """What the program gets for a node's value. An op may give its own operand back."""
        if not isinstance(fake := value(node), Tensor):
            return fake
        tensor = next((t for t in operands if value(self._nodes[id(t)]) is fake), None)
        if tensor is None:
            self.results.append(tensor := torch.empty(0, device="cpu"))
        self._nodes[id(tensor)] = node
        return tensor


def _name_of(func: Callable[..., Any]) -> str:
    """Of a function, a method or an attribute."""
    name = getattr(func, "__name__", repr(func))
    if name == "__get__" and isinstance(func, types.MethodWrapperType):
        getter: Any = func.__self__
        return str(getattr(getter, "fget", getter).__name__)
    return name


def _depends_on_sizes(node: Node, name: str) -> bool:
    """Whether the rules could judge this call otherwise at other sizes. A dimension that happens to
    have size 1 hides a tensor's layout."""
    result = value(node)
    if not isinstance(result, Tensor) or node.kwargs.get("size") is not None:
        return result is not None
    if name == "instance_norm" and len(node.all_input_nodes) == 1:  # its groups are its channels
        return not called(node.all_input_nodes[0]).startswith("conv")

    def ones(tensor: Tensor) -> int:
        return tensor.shape[2:].count(1) + tensor.shape[:1].count(1)

    inherited = max(ones(t) for t in map(value, node.all_input_nodes) if isinstance(t, Tensor))
    return ones(result) > inherited and not name.startswith(_MAKING_ONES)
