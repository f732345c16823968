"""Finds the convolutions, norms and attention in Dynamo's graph, and makes each a step.

A reader has its function's own signature. It gives the step and its arguments, or None.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from stridewise.compiler import inductor, steps
from stridewise.compiler.nodes import called, read_as, replace, value
from stridewise.core.errors import refusal
from stridewise.core.tensors import DTYPE_NAMES
from stridewise.ops.attention.problem import MAX_HEAD_DIM
from stridewise.ops.attention.signature import Options
from stridewise.ops.conv.geometry import Settings, geometry_of
from stridewise.ops.families import choice_for
from stridewise.runtime import handle

Step = tuple[Callable[..., Any], dict[str, Any]] | None


def _conv(
    node: Node,
    input: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Step:
    return _convolution(node, input, weight, bias, Settings(stride, padding, dilation, groups))


def _conv_transpose(
    node: Node,
    input: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Step:
    given = Settings(stride, padding, dilation, groups, True, output_padding)
    return _convolution(node, input, weight, bias, given)


def _convolution(node: Node, x: Node, w: Node, bias: Any, given: Settings) -> Step:
    weight = value(w)
    if value(x).dim() != weight.dim() or not all(type(n) is int for n in weight.shape[2:]):
        return None
    try:
        geometry = geometry_of(weight.dim() - 2, weight, given)
    except TypeError:  # a setting is only known when the graph runs
        return None
    arguments = {"x": x, "weight": w, "bias": bias, "geometry": tuple(geometry)}
    return steps.convolution, arguments | {"dtype": value(node).dtype}


def _norm(node: Node, x: Node, weight: Any, bias: Any, groups: Any, eps: Any, **more: Any) -> Step:
    arguments = {"x": x, "weight": weight, "bias": bias, "groups": groups, "eps": eps}
    if not (groups is None or type(groups) is int) or not 3 <= value(x).dim() <= 5:
        return None
    return steps.norm, arguments | more | {"dtype": value(node).dtype}


def _group_norm(
    node: Node, input: Node, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Step:
    return _norm(node, input, weight, bias, num_groups, eps)


def _instance_norm(
    node: Node,
    input: Node,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Step:
    if running_mean is not None or running_var is not None or use_input_stats is not True:
        return None
    return _norm(node, input, weight, bias, value(input).shape[1], eps)


def _batch_norm(
    node: Node,
    input: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Step:
    running = tuple([t for t in (running_mean, running_var) if t is not None])
    if len(running) == 1 or type(training) is not bool:
        return None
    if any(value(t).requires_grad for t in running):
        return None
    if training:
        return _norm(node, input, weight, bias, None, eps, running=running, momentum=momentum)
    arguments = {"x": input, "weight": weight, "bias": bias, "running": running, "eps": eps}
    return steps.frozen_norm, arguments


def _attention(
    node: Node,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Step:
    settings = (is_causal, scale, enable_gqa)
    if dropout_p != 0 or any(isinstance(setting, Node) for setting in settings):
        return None
    operands = {"q": query, "k": key, "v": value, "mask": attn_mask}
    return _attending(node, operands, Options(0.0, *settings, like_operands=True))


def _attending(node: Node, operands: dict[str, Any], options: Options) -> Step:
    q, k, v, mask = map(value, operands.values())
    if not q.dim() == k.dim() == v.dim() == 4 or (mask is not None and mask.requires_grad):
        return None
    if not inductor.same_sizes(q.shape[:1], k.shape[:1]):
        return None
    if q.shape[3] > MAX_HEAD_DIM or v.shape[3] > MAX_HEAD_DIM:  # a guard, if sizes are dynamic
        return None
    return steps.attention, operands | {"options": tuple(options), "dtype": value(node).dtype}


_READERS: dict[str, tuple[str, Callable[..., Step]]] = {
    **{f"conv{rank}d": ("conv", _conv) for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": ("conv", _conv_transpose) for rank in (1, 2, 3)},
    "group_norm": ("norm", _group_norm),
    "instance_norm": ("norm", _instance_norm),
    "batch_norm": ("norm", _batch_norm),
    "scaled_dot_product_attention": ("attention", _attention),
}


def _may_be_ours(node: Node, family: str) -> bool:
    result, operands = value(node), [value(n) for n in node.all_input_nodes]
    if not (inductor.is_plain(result) and all(map(inductor.is_plain_or_number, operands))):
        return False
    if choice_for(family).backend not in ("auto", "triton") or result.dtype not in DTYPE_NAMES:
        return False
    served = result.is_cuda or (result.is_cpu and handle.interpreting())
    return (
        served
        and 0 not in inductor.hints(result.shape)
        and not refusal(handle.require_supported, result.get_device())
    )


def _is_last(x: Node) -> bool:
    return inductor.hints(value(x).stride())[1:2] == (1,)


def _holds_maps(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_holds_maps, result))
    return isinstance(result, Tensor) and result.dim() > 2


def _linked_to_convolutions(graph: Graph) -> set[Node]:
    """By tensors that have spatial axes, and so may share a convolution's layout."""
    pending = [node for node in graph.nodes if _READERS.get(called(node), ("",))[0] == "conv"]
    found = set(pending)
    while pending:
        node = pending.pop()
        new = {n for n in (*node.users, *node.all_input_nodes) if _holds_maps(value(n))} - found
        found |= new
        pending += new
    return found


def find_steps(graph: Graph) -> None:
    """A channels-first norm that no convolution is linked to is left, since converting there and
    back would take as long again."""
    linked = _linked_to_convolutions(graph)
    for node in list(graph.nodes):
        family, reader = _READERS.get(called(node), ("", None))
        if not (reader and _may_be_ours(node, family)):
            continue
        step = read_as(functools.partial(reader, node), node)
        if step and (family != "norm" or node in linked or _is_last(step[1]["x"])):
            replace(node, *step)
