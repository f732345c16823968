"""Finds the calls in a graph that may be ours, and makes each a step.

A reader takes the call's arguments under the names that `torch.nn.functional` gives them. It gives
the step and its arguments, or None.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from stridewise import functional
from stridewise.core.errors import Unsupported, refusal
from stridewise.core.tensors import DTYPE_NAMES
from stridewise.fusion import fakes, steps
from stridewise.fusion.nodes import arguments_of, called, replace, value
from stridewise.ops.attention.problem import MAX_HEAD_DIM
from stridewise.ops.attention.signature import Options
from stridewise.ops.common.costs import require_large
from stridewise.ops.conv.geometry import Settings, geometry_of
from stridewise.ops.families import choice_for
from stridewise.ops.gather.problem import ADAPTIVE, max_taps
from stridewise.ops.pool.operator import PoolArgs, Window, maps_of
from stridewise.ops.resample.operator import RANKS
from stridewise.runtime import handle

_POOLING_FLAGS = {"ceil_mode", "count_include_pad", "divisor_override"}
_MAX_INDUCTORS_TAPS = 9  # in a window

Step = tuple[Callable[..., Any], dict[str, Any]] | None
Given = types.SimpleNamespace  # the arguments, the result with its dtype, and `is_compiled`


def _convolution(given: Given) -> Step:
    x, weight = value(given.input), value(given.weight)
    if x.dim() != weight.dim() or not all(type(n) is int for n in weight.shape[2:]):
        return None
    settings = Settings(x.dim() - 2, given.stride, given.padding, given.dilation, given.groups)
    if hasattr(given, "output_padding"):
        settings = settings._replace(transposed=True, output_padding=given.output_padding)
    try:
        geometry = geometry_of(weight, settings)
    except TypeError:  # a setting is only known when the graph runs
        return None
    tensors = {"x": given.input, "weight": given.weight, "bias": given.bias}
    return steps.convolution, tensors | {"geometry": tuple(geometry), "dtype": given.dtype}


def _linear(given: Given) -> Step:
    return steps.linear, {"x": given.input, "weight": given.weight, "bias": given.bias}


def _norm(given: Given, groups: object, **more: object) -> Step:
    if not (groups is None or type(groups) is int) or not 3 <= value(given.input).dim() <= 5:
        return None
    return steps.norm, _affine(given) | more | {"groups": groups, "dtype": given.dtype}


def _affine(given: Given) -> dict[str, object]:
    return {"x": given.input, "weight": given.weight, "bias": given.bias, "eps": given.eps}


def _instance_norm(given: Given) -> Step:
    plain = given.running_mean is given.running_var is None and given.use_input_stats is True
    return _norm(given, value(given.input).shape[1]) if plain else None


def _batch_norm(given: Given) -> Step:
    running = tuple([t for t in (given.running_mean, given.running_var) if t is not None])
    if len(running) == 1 or type(given.training) is not bool:
        return None
    if any(value(t).requires_grad for t in running):
        return None
    if given.training:
        return _norm(given, None, running=running, momentum=given.momentum)
    return steps.frozen_norm, _affine(given) | {"running": running}


def _attention(given: Given) -> Step:
    options = Options(0.0, given.is_causal, given.scale, given.enable_gqa, like_operands=True)
    operands = {"q": given.query, "k": given.key, "v": given.value, "mask": given.attn_mask}
    q, k, v, mask = map(value, operands.values())
    if (
        not given.is_compiled
        or given.dropout_p != 0
        or any(isinstance(option, Node) for option in options)
    ):
        return None
    if not q.dim() == k.dim() == v.dim() == 4 or (mask is not None and mask.requires_grad):
        return None
    if not fakes.same_sizes(q.shape[:1], k.shape[:1]):
        return None
    if q.shape[3] > MAX_HEAD_DIM or v.shape[3] > MAX_HEAD_DIM:  # a guard, if sizes are dynamic
        return None
    return steps.attention, operands | {"options": tuple(options), "dtype": given.dtype}


def _is_large(given: Given) -> bool:
    elements = max(prod(fakes.hints(t.shape)) for t in (value(given.input), given.result))
    return not refusal(require_large, elements, handle.handle_for(given.result.get_device()).arch)


def _pool(maximum: bool, rank: int, given: Given) -> Step:
    """Inductor is as fast as we are, and can fuse, where it reads each input once or the windows
    are small. Its gradient of a maximum or of overlapping windows is up to 20 times slower."""

    def listed(name: str, default: object = ()) -> tuple[Any, ...]:
        setting = getattr(given, name, None)
        setting = default if setting is None else setting
        return tuple(setting) if isinstance(setting, list | tuple) else (setting,) * rank

    x, output_size = value(given.input), listed("output_size")
    window = Window(listed("kernel_size"), listed("stride"), listed("padding", 0))
    flags = {name: vars(given)[name] for name in _POOLING_FLAGS & vars(given).keys()}
    window = window._replace(dilation=listed("dilation", 1), **flags)
    numbers = [*output_size, *window.size, *window.stride, *window.padding, *window.dilation]
    numbers += filter(None, flags.values())
    are_fixed = all(isinstance(number, int) for number in numbers)
    if not (are_fixed and x.dim() == rank + 2 and x.dtype == given.dtype):
        return None
    args, sizes = PoolArgs(x, rank, maximum, window, output_size), fakes.hints(x.shape[2:])
    try:
        maps, outputs = maps_of(args, sizes)
    except Unsupported:
        return None
    overlaps = any(m.kind == ADAPTIVE or m.stride < m.extent for m in maps) and max(outputs) > 1
    is_wide = prod(map(max_taps, maps, sizes, outputs, [False] * rank)) > _MAX_INDUCTORS_TAPS
    gains = (maximum or overlaps) if given.result.requires_grad else (overlaps and is_wide)
    gains = gains if given.is_compiled else rank == 3  # only there does stock lose channels-last
    if not (gains and _is_large(given)):
        return None
    settings = {"maximum": maximum, "window": tuple(args.window), "output_size": output_size}
    return steps.pool, {"x": given.input, **settings}


def _avg_pool_signature(
    input: Node, kernel_size: object, stride: object = None, padding: object = 0,
    ceil_mode: object = False, count_include_pad: object = True, divisor_override: object = None,
) -> None:  # fmt: skip
    """PyTorch's own function has none to inspect."""


def _interpolate(given: Given) -> Step:
    x, factors = value(given.input), given.scale_factor
    if RANKS.get(given.mode) != x.dim() - 2 or given.antialias or given.recompute_scale_factor:
        return None
    each = factors if isinstance(factors, list | tuple) else [factors]
    gains = given.result.requires_grad or given.mode == "bicubic" or not given.is_compiled
    if not (gains and _is_large(given)) or any(isinstance(factor, Node) for factor in each):
        return None
    settings = {"size": given.size, "scale_factor": factors, "mode": given.mode}
    settings |= {"align_corners": bool(given.align_corners), "dtype": given.dtype}
    return steps.interpolate, {"x": given.input, **settings}


_READERS: dict[str, tuple[str, Callable[[Given], Step]]] = {
    **{f"conv{kind}{n}d": ("conv", _convolution) for kind in ("", "_transpose") for n in (1, 2, 3)},
    "linear": ("gemm", _linear),
    "group_norm": ("norm", lambda given: _norm(given, given.num_groups)),
    "instance_norm": ("norm", _instance_norm),
    "batch_norm": ("norm", _batch_norm),
    "scaled_dot_product_attention": ("attention", _attention),
    "interpolate": ("resample", _interpolate),
    **{
        f"{kind}_pool{n}d": ("pool", partial(_pool, "max" in kind, n))
        for kind in ("max", "avg", "adaptive_max", "adaptive_avg")
        for n in (2, 3)
    },
}
# Of the calls that `functional` lacks.
_SIGNATURES: dict[str, Callable[..., object]] = {
    "interpolate": F.interpolate,
    "max_pool": F.max_pool2d_with_indices,
    "adaptive_max_pool": F.adaptive_max_pool2d_with_indices,
    "adaptive_avg_pool": F.adaptive_avg_pool2d,
    "avg_pool": _avg_pool_signature,
}


def may_be_ours(node: Node, family: str) -> bool:
    result, operands = value(node), [value(n) for n in node.all_input_nodes]
    operands = [operand for operand in operands if not isinstance(operand, torch.Size)]
    if not (fakes.is_plain(result) and all(map(fakes.is_plain_or_number, operands))):
        return False
    if choice_for(family).backend not in ("auto", "triton") or result.dtype not in DTYPE_NAMES:
        return False
    served = result.is_cuda or (result.is_cpu and handle.interpreting())
    return (
        served
        and 0 not in fakes.hints(result.shape)
        and not refusal(handle.require_supported, result.get_device())
    )


def _is_last(x: Node) -> bool:
    return fakes.hints(value(x).stride())[1:2] == (1,)


def _holds_maps(result: object) -> bool:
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


def find_steps(graph: Graph, is_compiled: bool) -> None:
    """A channels-first norm that no convolution is linked to is left, since converting there and
    back would take as long again."""
    linked = _linked_to_convolutions(graph)
    for node in list(graph.nodes):
        family, reader = _READERS.get(called(node), ("", None))
        if not (reader and may_be_ours(node, family)):
            continue
        name = called(node)
        given = arguments_of(node, _SIGNATURES.get(name.rstrip("23d")) or getattr(functional, name))
        result = value(node)
        more = {"result": result, "dtype": result.dtype, "is_compiled": is_compiled}
        step = None if given is None else reader(Given(**given, **more))
        if given and step and (family != "norm" or node in linked or _is_last(given["input"])):
            replace(node, *step)
