"""The private names of Dynamo and Inductor, but for the hooks in `choices.py`."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._inductor import compile_fx, lowering
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule, Node

# These are no failures: Dynamo steers itself by two, and a program may ask for warnings to raise.
SIGNALS = (RestartAnalysis, SkipFrame, Warning)

_torch: Any = torch


class NodeCall(NamedTuple):
    target: Any
    arguments: dict[str, Any]  # all of them, in their order


def call_of(node: Node) -> NodeCall:
    """The operator that a node of Inductor's graph calls, also if it is wrapped."""
    target: Any = node.target
    wrappers, positional, named = _torch.ops.higher_order, node.args, dict[str, Any](node.kwargs)
    if target in (wrappers.auto_functionalized, wrappers.auto_functionalized_v2):
        target, positional = node.args[0], ()
    names = [a.name for a in getattr(getattr(target, "_schema", None), "arguments", ())]
    for name in names:  # one that is written to
        if (index := named.get(f"_{name}_base_index")) is not None:
            named[name] = named["_all_bases"][index]
    named |= dict(zip(names, positional, strict=False))
    return NodeCall(target, {name: named.get(name) for name in names})


def set_arguments(node: Node, **changes: Any) -> None:
    """Of a call of our operators, wrapped or not."""
    target, names = call_of(node)
    for name, argument in changes.items():
        if target is node.target and name not in node.kwargs:
            node.update_arg(list(names).index(name), argument)
        else:
            node.update_kwarg(name, argument)
    keep_strides(node)


def keep_strides(node: Node) -> None:
    """Has Inductor give a new or changed call of our operators the strides that it has now."""
    node.meta["eager_input_vals"] = torch.fx.map_arg(
        (node.args, node.kwargs), lambda operand: operand.meta["val"]
    )


def mentions(graph: Graph, *words: str) -> bool:
    targets = {node.target for node in graph.nodes if node.op == "call_function"}
    names = [f"{getattr(t, '__module__', '')}.{getattr(t, '__name__', '')}" for t in targets]
    return any(word in name for word in words for name in names)


def is_transformed(graph: Graph) -> bool:
    """By `torch.func` or forward-mode differentiation, for which our steps have no rules."""
    active = _torch._C._are_functorch_transforms_active()
    return bool(active) or mentions(graph, "_functorch", "dual")


def settings_of(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """Raises Inductor's own error for one that it does not know."""
    return dict(_torch._TorchCompileInductorWrapper(mode, options, None).config)


def reset() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def copy_of(graph: Graph) -> Graph:
    """It shares the nodes' fake tensors, and keeps what Dynamo has noted on the inputs."""
    copied = copy.deepcopy(graph)
    for old, new in zip(*[g.find_nodes(op="placeholder") for g in (graph, copied)], strict=True):
        for name in vars(old).keys() - vars(new).keys():
            setattr(new, name, getattr(old, name))
    return copied


def register_calls(targets: Iterable[Any]) -> None:
    """Has Inductor call these ops as they are, with the strides that they were traced with. If it
    first meets one in a graph, some versions print its operands, in time exponential in depth."""
    for target in targets:
        if target not in lowering.lowerings:
            lowering.make_fallback(target, lowering.constrain_to_fake_tensors)


def compile_pass(module: GraphModule, *arguments: Any, **named: Any) -> Any:
    """Lowers the graph of a forward or backward pass."""
    return compile_fx.compile_fx_inner(module, *arguments, **named)


def compile_whole(
    module: GraphModule,
    inputs: Sequence[Any],
    settings: dict[str, Any],
    each_pass: Callable[..., Any] = compile_pass,
) -> Any:
    """Traces Dynamo's graph into its passes. A backward pass may be compiled after it returns."""
    return compile_fx.compile_fx(module, inputs, inner_compile=each_pass, config_patches=settings)


def has_default_choices() -> bool:
    """Not if another package has set its own."""
    return type(V.choices).__qualname__ == "InductorChoices"


@contextlib.contextmanager
def choosing_by(choices: Any) -> Iterator[None]:
    """In this thread."""
    with V.set_choices_handler(choices):
        yield


@contextlib.contextmanager
def with_cache_tag(tag: str) -> Iterator[None]:
    """What is compiled meanwhile gets keys of its own in Inductor's caches."""
    config = _torch.compiler.config
    with config.patch(cache_key_tag=config.cache_key_tag.removesuffix(tag) + tag):
        yield
