"""Writes a rewritten graph as two Python functions: its guards, and its calls."""

from __future__ import annotations

import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from stridewise.blocks.recording import Recorder
from stridewise.blocks.source import Source
from stridewise.blocks.state import MISSING, Change, State, Unfusable, is_constant, is_library
from stridewise.core import torch_api
from stridewise.core.tensors import CHANNELS_LAST_BY_RANK, looks_channels_last

_BASES = (OrderedDict, dict, list, tuple, types.SimpleNamespace, object)


class Program(NamedTuple):
    # Of the module, the arguments and the keywords: what `run` takes, or None. It may also raise.
    match: Callable[[nn.Module, object, object], list[object] | None]
    run: Callable[[list[object]], Any]  # it empties the list, so that it can free what is in it
    summary: str


class Ending:
    """The lines that repeat a `forward`'s assignments, and build its result."""

    def __init__(
        self, state: State, recorder: Recorder, result: object, changes: Sequence[Change]
    ) -> None:
        self._state, self._recorder, self._name = state, recorder, state.source.constant
        self._built: dict[int, str] = {}
        self.outputs: list[Node] = []
        self.borrowed: dict[str, None] = {}  # the guards' variables that the lines use
        # Of each item whose tensor is replaced: its place, the old one's variable, the new output.
        self.replaced: list[tuple[str, str, int]] = []
        self.lines: list[str] = []
        for change in changes:
            self._assign(change)
        self.lines.append(f"return {self._expression(result)}")

    def _assign(self, change: Change) -> None:
        """A frame cache is an argument, and a weight norm's result a module's attribute."""
        holder, key, old, new = change
        is_weight = (
            isinstance(holder.owner, nn.Module)
            and isinstance(old, Tensor)
            and isinstance(new, Tensor)
        )
        is_item = holder.is_argument and holder.owner is None and type(holder.held) in (list, dict)
        if key is MISSING or new is MISSING or not (is_weight or is_item):
            what = (
                f"sets {key!r}"
                if isinstance(key, str)
                else "changes a container or an outer variable"
            )
            raise Unfusable(f"it {what}")
        self.borrowed[holder.variable] = None
        place = f"{holder.variable}[{self._name(key)}]"
        if is_item and isinstance(old, Tensor) and isinstance(new, Tensor):
            self.replaced.append((place, self._state.variables[id(old)], len(self.outputs)))
        self.lines.append(f"{place} = {self._expression(new)}")

    def _expression(self, value: Any) -> str:
        if isinstance(value, Tensor):
            self.outputs.append(self._recorder.node_of(value))
            return f"outputs[{len(self.outputs) - 1}]"
        if is_constant(value):
            return self._name(value)
        if variable := self._state.variables.get(id(value)):
            self.borrowed[variable] = None
            return variable
        if id(value) not in self._built:
            self._build(value)
        return self._built[id(value)]

    def _build(self, value: Any) -> None:
        """A new object, without running its class's code again."""
        kind, variable = type(value), self._state.source.variable()
        base: Any = next(each for each in _BASES if isinstance(value, each))
        is_own = not is_library(kind.__module__) or kind.__module__.startswith("torch.distrib")
        if kind is not base and not (is_own and (kind.__dictoffset__ or base is tuple)):
            raise Unfusable(f"it returns a {kind.__name__}")
        given = self._name(kind)
        if base is tuple:
            given += f", [{', '.join(map(self._expression, value))}]"
        self.lines.append(f"{variable} = {self._name(base.__new__)}({given})")
        self._built[id(value)] = variable
        for item in value if base is list else ():
            self.lines.append(f"list.append({variable}, {self._expression(item)})")
        for key, item in base.items(value) if isinstance(value, dict) else ():
            pair = f"{self._expression(key)}, {self._expression(item)}"
            self.lines.append(f"{self._name(base.__setitem__)}({variable}, {pair})")
        for key, item in getattr(value, "__dict__", {}).items():
            self.lines.append(f"{variable}.__dict__[{key!r}] = {self._expression(item)}")


def _kind_of(x: Tensor) -> tuple[object, ...] | None:
    """All that a graph which serves any sizes knows of a tensor. None if it is not dense."""
    shape, last = x.shape, CHANNELS_LAST_BY_RANK.get(x.dim(), torch.contiguous_format)
    layout = (
        x.is_contiguous(),
        x.is_contiguous(memory_format=last),
        x.dim() > 2 and looks_channels_last(x),
    )
    sizes = (*[n == 1 for n in shape], 0 in shape, shape[1:2] if len(shape) > 3 else None)
    return (x.dtype, x.device, x.requires_grad, layout, sizes) if layout[0] or layout[1] else None


def _traits(*tensors: Tensor) -> list[object]:
    return [(t.dtype, t.device, t.shape, t.stride(), t.requires_grad) for t in tensors]


def _tensor_guards(state: State, recorder: Recorder, arguments: bool) -> list[str]:
    name, exact, lines = state.source.constant, {}, []
    for tensor in recorder.inputs.values():
        if state.tensors[id(tensor)][1] != arguments:
            continue
        variable = state.variables[id(tensor)]
        if arguments and not recorder.needs_its_sizes and (kind := _kind_of(tensor)):
            lines.append(f"if {name(_kind_of)}({variable}) != {name(kind)}: return None")
        else:
            exact[variable] = tensor
    if exact:
        # The quick check also fails under another dispatch mode.
        check, traits = torch_api.check_for([*exact.values()]), _traits(*exact.values())
        lines.append(f"tensors = {', '.join(exact)},")
        differ = f"{name(_traits)}(*tensors) != {name(traits)}"
        lines.append(f"if not {name(check)}(*tensors) and {differ}: return None")
    return lines


def guard_lines(state: State, recorder: Recorder, argument_lines: int) -> list[str]:
    """The arguments' guards come first, since they are the likeliest to fail. They are the state's
    first `argument_lines` lines."""
    first, rest = state.lines[:argument_lines], state.lines[argument_lines:]
    arguments, others = (_tensor_guards(state, recorder, which) for which in (True, False))
    is_bound = {line.partition(" = ")[0] for line in first}.issuperset(
        state.variables[key] for key, (_, is_argument) in state.tensors.items() if is_argument
    )
    ordered = [*first, *arguments, *rest] if is_bound else [*first, *rest, *arguments]
    return [*ordered, *others, *state.closing_lines()]


def _call_lines(graph: Graph, source: Source, ending: Ending) -> list[str]:
    """Each value is freed after its last use. So a cached frame is replaced early."""
    names = {
        node: str(node.target) if node.op == "placeholder" else source.variable()
        for node in graph.nodes
    }

    def text(argument: Any) -> str:
        if isinstance(argument, Node):
            return names[argument]
        if isinstance(argument, slice):
            return f"slice(*{text((argument.start, argument.stop, argument.step))})"
        if not isinstance(argument, list | tuple) or is_constant(argument):
            return source.constant(argument)
        items = "".join([f"{text(item)}, " for item in argument])
        return f"[{items}]" if isinstance(argument, list) else f"({items})"

    last_users = {
        operand: node for node in graph.nodes for operand in (node, *node.all_input_nodes)
    }
    last_uses = {names[node]: user for node, user in last_users.items()}
    outputs: Any = graph.output_node().args[0]
    lines, stores = [], defaultdict(list)
    for place, old, index in ending.replaced:
        new = outputs[index]
        stores[max(new, last_uses.get(old, new))].append(f"{place} = {names[new]}")
    for node in graph.nodes:
        given = [
            *map(text, node.args),
            *[f"{key}={text(item)}" for key, item in node.kwargs.items()],
        ]
        if node.op == "output":
            lines.append(f"outputs = {given[0]}")
        elif node.op == "call_method":
            lines.append(f"{names[node]} = {given[0]}.{node.target}({', '.join(given[1:])})")
        elif node.op == "call_function":
            lines.append(f"{names[node]} = {source.constant(node.target)}({', '.join(given)})")
        lines += stores[node]
        done = [names[each] for each in (node, *node.all_input_nodes) if last_users[each] is node]
        if done and node.op != "output":
            lines.append(f"del {', '.join(done)}")
    return lines


def written(
    graph: Graph, source: Source, guards: list[str], ending: Ending, summary: str
) -> Program:
    tensors = [str(node.target) for node in graph.find_nodes(op="placeholder")]
    given = f"[{', '.join([*tensors, *ending.borrowed])}]"
    match = source.function("module, args, kwargs", [*guards, f"return {given}"])
    opening = [f"{given} = given", "given.clear()"]
    run = source.function("given", [*opening, *_call_lines(graph, source, ending), *ending.lines])
    return Program(match, run, summary)
