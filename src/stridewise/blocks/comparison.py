"""Compares each step with the calls that it replaces, on a small input.

Both run in PyTorch's own ops, in fp32 on the CPU, with random weights. So the comparison is tight,
and touches nothing of the program's. It is made once for each kind of step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from stridewise.blocks.state import Unfusable
from stridewise.fusion import steps
from stridewise.fusion.nodes import CASTS, called, value
from stridewise.runtime import isolation

_ORIGINAL = "original"  # in a node's `meta`: the node that has its value in the recorded graph
_SIDES = (5, 16, 64, 1 << 30)  # of a small input, until the calls take it
_TOLERANCE = 1e-4
_RANDOM = 100_003  # values, which a larger tensor repeats
_passed: set[str] = set()


def remember(graph: Graph) -> None:
    """Points each node to its twin in a copy of the graph, which no rule rewrites."""
    copies: dict[Node, Node] = {}
    Graph().graph_copy(graph, copies)
    for node, copy in copies.items():
        node.meta[_ORIGINAL] = copy


def _ancestors(last: Node, ends: Callable[[Node], bool]) -> tuple[list[Node], list[Node]]:
    """The calls that lead to a node, with that one, and the ends that they start from."""
    calls, operands, pending = {last}, dict[Node, None](), [last]
    while pending:
        for node in pending.pop().all_input_nodes:
            if ends(node) or node.op == "placeholder":
                operands[node] = None
            elif node not in calls:
                calls.add(node)
                pending.append(node)
    return sorted(calls), list(operands)


def _kept_dims(calls: Iterable[Node]) -> dict[Node, int]:
    """For each activation among the steps' operands, the dimension that may not shrink."""
    kept: dict[Node, int] = {}
    for call in calls:
        dim: Any = call.kwargs.get("dim", -1 if call.target in (steps.linear, steps.gated) else 1)
        for role in ("x", "gate", "residual"):
            if isinstance(operand := call.kwargs.get(role), Node):
                kept[operand.meta.get(_ORIGINAL, operand)] = dim % value(operand).dim()
    return kept


class _Evaluation:
    """Of both sides, on the same operands."""

    def __init__(self, kept: dict[Node, int], side: int) -> None:
        self._kept, self._side = kept, side
        self._random = torch.randn(
            _RANDOM, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
        )
        self._operands: dict[Node, Tensor] = {}

    def _operand(self, node: Node, user: Node, results: dict[Node, Any]) -> Tensor:
        """An activation shrinks, and a residual takes the shape of what it is added to."""
        node = node.meta.get(_ORIGINAL, node)
        if node not in self._operands:
            shape = list(value(node).shape)
            if node in self._kept:
                shape = [
                    n if i == self._kept[node] else min(n, self._side if i else 2)
                    for i, n in enumerate(shape)
                ]
                for other in user.all_input_nodes if called(user) == "add" else ():
                    shape = list(results[other].shape) if other in results else shape
            count = prod(shape)
            rolled = self._random.roll(7919 * len(self._operands))
            values = rolled.repeat(count // _RANDOM + 1)[:count]
            is_vector = node not in self._kept and count == max(shape, default=1)
            if is_vector:  # it may be a variance, which must be positive
                values = values.abs() + 0.5
            self._operands[node] = values.view(shape)
        return self._operands[node]

    def result_of(self, calls: list[Node]) -> Tensor:
        results: dict[Node, Any] = {}
        for call in calls:

            def given(argument: Any, call: Node = call) -> Any:
                if not isinstance(argument, Node):
                    return torch.float32 if isinstance(argument, torch.dtype) else argument
                if argument in results:
                    return results[argument]
                operand = self._operand(argument, call, results)
                # A call may write to an operand that both sides share, but not to a large filter.
                is_product = called(call).startswith(("conv", "linear"))
                is_read = is_product or call.kwargs.get("weight") is argument
                return operand if is_read and operand.numel() >= _RANDOM else operand.clone()

            is_cast = called(call) in CASTS
            args, kwargs = map_aggregate(
                (call.args[: 1 if is_cast else None], {} if is_cast else call.kwargs), given
            )
            if is_cast:
                results[call] = args[0]
            elif call.op == "call_method":
                results[call] = getattr(args[0], str(call.target))(*args[1:], **kwargs)
            else:
                results[call] = call.target(*args, **kwargs)  # type: ignore[operator]
        return results[calls[-1]]  # type: ignore[no-any-return]


def _kind_of(calls: list[Node], kept: dict[Node, int]) -> str:
    places = {call: i for i, call in enumerate(calls)}

    def text(argument: Any) -> Any:
        if not isinstance(argument, Node) or argument in places:
            return ("call", places[argument]) if isinstance(argument, Node) else argument
        shape, dim = value(argument).shape, kept.get(argument.meta.get(_ORIGINAL, argument))
        return shape if dim is None else (len(shape), shape[dim])

    return repr([(call.target, map_aggregate((call.args, call.kwargs), text)) for call in calls])


def _agree(ours: list[Node], theirs: list[Node], kept: dict[Node, int]) -> bool:
    for side in _SIDES:
        evaluation = _Evaluation(kept, side)
        try:
            expected = evaluation.result_of(theirs)
        except (RuntimeError, ValueError):
            continue
        result = evaluation.result_of(ours)
        return result.shape == expected.shape and bool(
            torch.dist(result, expected) <= _TOLERANCE * expected.norm()
        )
    return False


def require_same(graph: Graph) -> None:
    """Of a graph that was rewritten after `remember`. Raises `Unfusable`."""
    for step in graph.nodes:
        if step.target not in steps.ALL or _ORIGINAL not in step.meta:
            continue
        ours, operands = _ancestors(step, lambda node: _ORIGINAL in node.meta)
        ends = {operand.meta[_ORIGINAL] for operand in operands}
        theirs, _ = _ancestors(step.meta[_ORIGINAL], ends.__contains__)
        kept = _kept_dims(ours)
        if (kind := _kind_of(ours, kept) + _kind_of(theirs, kept)) in _passed:
            continue
        with isolation.isolated(), torch.no_grad():
            if not _agree(ours, theirs, kept):
                names = ", ".join(filter(None, map(called, theirs)))
                raise Unfusable(f"its fused {step.target.__name__} differs from its own {names}")
        _passed.add(kind)
