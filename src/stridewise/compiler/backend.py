"""`torch.compile(model, backend="stridewise")`: rewrites Dynamo's graph for Inductor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from stridewise.compiler import ahead, fusions, inductor, late_fusions, layouts, reading, verdicts
from stridewise.compiler.nodes import changes_shapes


def rewrite(module: GraphModule) -> Counter[str]:
    """In place. Says how often each fusion fired."""
    graph = module.graph
    if inductor.is_transformed(graph) or any(map(changes_shapes, graph.nodes)):
        return Counter()
    reading.find_steps(graph)
    fired = fusions.fuse(graph)
    verdicts.ask_planner(graph)
    layouts.restore_strides(graph)
    graph.lint()
    module.recompile()
    return fired


def _before_inductor(module: GraphModule) -> None:
    late_fusions.fuse(module)
    ahead.start_compiling(module.graph)


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's."""
    settings = inductor.settings_of(mode, options)
    rewrite(module)
    return inductor.compile_with_our_reductions(module, inputs, settings, _before_inductor)


compile_graph.reset = inductor.reset  # type: ignore[attr-defined]
