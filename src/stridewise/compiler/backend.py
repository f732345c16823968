"""`torch.compile(model, backend="stridewise")`: rewrites Dynamo's graph for Inductor."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.fx import GraphModule

from stridewise.compiler import (
    failures,
    inductor,
    late_fusions,
    policy,
    pooling,
    steps,
)
from stridewise.compiler.custom_ops import CUSTOM_OPS
from stridewise.eager import guards
from stridewise.fusion import layouts, reading, rules
from stridewise.fusion.nodes import changes_shapes
from stridewise.ops.families import choice_for
from stridewise.runtime import identity
from stridewise.runtime.native import activation


def rewrite(module: GraphModule) -> Counter[str]:
    """In place. Says how often each fusion fired."""
    graph = module.graph
    if inductor.is_transformed(graph) or any(map(changes_shapes, graph.nodes)):
        return Counter()
    reading.find_steps(graph, is_compiled=True)
    fired = rules.fuse(graph)
    policy.ask_planner(graph)
    steps.lower(graph, layouts.restore_strides(graph))
    graph.lint()
    module.recompile()
    return fired


def _choices() -> Any:
    """None if Inductor is to keep its own."""
    if choice_for("reduce").backend not in ("auto", "triton") or not inductor.has_default_choices():
        return None
    from stridewise.compiler.choices import Choices  # a newer PyTorch may lack what it imports

    return Choices()


def _with_our_cache_tag(choices: Any) -> contextlib.AbstractContextManager[None]:
    version = identity.source_digest(("stridewise.compiler", "stridewise.ops"), "")
    return inductor.with_cache_tag(f"stridewise {version} {choices is not None}")


@contextlib.contextmanager
def our_reductions() -> Iterator[None]:
    choices = failures.or_none("reduction configs", _choices)
    choosing = inductor.choosing_by(choices) if choices else contextlib.nullcontext()
    with choosing, _with_our_cache_tag(choices):
        yield


def _compile_pass(module: GraphModule, *arguments: Any, **named: Any) -> Any:
    def plain() -> Any:
        return inductor.compile_pass(module, *arguments, **named)

    def ours() -> Any:
        inductor.register_calls(CUSTOM_OPS)
        late_fusions.fuse(module)
        pooling.make_channels_first(module)
        failures.or_none("compilation ahead", lambda: policy.compile_ahead(module.graph))
        with our_reductions():
            return plain()

    return failures.or_plain("late rules and reduction configs", module, ours, plain)


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's."""
    settings = inductor.settings_of(mode, options)

    def ours() -> Any:
        activation.start()
        guards.install()
        rewrite(module)
        with _with_our_cache_tag(failures.or_none("reduction configs", _choices)):
            return inductor.compile_whole(module, inputs, settings, _compile_pass)

    def plain() -> Any:
        return inductor.compile_whole(module, inputs, settings)

    compiled: Callable[..., Any] = failures.or_plain("operators and rules", module, ours, plain)
    return compiled


compile_graph.reset = inductor.reset  # type: ignore[attr-defined]
