"""Asks the planner about each step, on empty tensors of the sizes that Dynamo has seen."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from stridewise.compiler import inductor, steps
from stridewise.compiler.nodes import value
from stridewise.compiler.operators import attention_options
from stridewise.functional.eligibility import choice_for
from stridewise.functional.epilogue import FUSED_IN_TRAINING
from stridewise.ops.attention import prepare as attentions
from stridewise.ops.conv import prepare as convolutions
from stridewise.runtime import planner, torch_api
from stridewise.runtime.family import Unsupported
from stridewise.runtime.handle import handle_for
from stridewise.runtime.view import dense_strides


def _like(operand: Any, dtype: torch.dtype, last: bool) -> Tensor | None:
    if (fake := value(operand)) is None:
        return None
    shape = inductor.hints(fake.shape)
    strides = dense_strides(shape, len(shape) > 2) if last else inductor.hints(fake.stride())
    dtype = dtype if fake.is_floating_point() else fake.dtype
    return torch.empty_strided(shape, strides, dtype=dtype, device=fake.device)


def _plan_convolution(step: Node) -> None:
    given: dict[str, Any] = {"residual": None, "alpha": 1.0, "activation": None, **step.kwargs}
    tensors: Any = [
        _like(given[key], given["dtype"], True) for key in ("x", "weight", "bias", "residual")
    ]
    if value(step).requires_grad and given["activation"] not in FUSED_IN_TRAINING:
        given["activation"] = None
    settings = [given[key] for key in ("geometry", "alpha", "activation")] + [convolutions.ALWAYS]
    call: Any = convolutions.forward(*tensors, *settings)
    handle = handle_for(tensors[0].get_device())
    planner.plan_for(handle, call.family, call.problem, choice_for("conv"))


def _plan_attention(step: Node) -> None:
    if torch_api.attention_is_restricted() or inductor.mentions(step.graph, "sdpa_kernel"):
        raise Unsupported("the program chose PyTorch's attention backends")
    given: dict[str, Any] = dict(step.kwargs)
    tensors: Any = [_like(given[key], given["dtype"], False) for key in ("q", "k", "v", "mask")]
    options = attention_options(tensors[0], *given["settings"])
    attentions.verdict(*tensors, choice_for("attention"), *options, value(step).requires_grad)  # type: ignore[call-arg]


def _is_ours(step: Node) -> bool:
    try:
        (_plan_convolution if step.target is steps.convolution else _plan_attention)(step)
    except (Unsupported, torch.OutOfMemoryError):
        return False
    return True


def ask_planner(graph: Graph) -> None:
    for step in graph.find_nodes(op="call_function", target=steps.convolution):
        step.update_kwarg("ours", _is_ours(step))
    for step in graph.find_nodes(op="call_function", target=steps.attention):
        if not _is_ours(step):
            q, k, v, mask, (causal, scale, grouped), _ = step.kwargs.values()
            with graph.inserting_before(step):
                more = {"scale": scale, "enable_gqa": grouped}
                stock = graph.call_function(
                    F.scaled_dot_product_attention, (q, k, v, mask, 0.0, causal), more
                )
            step.replace_all_uses_with(stock, propagate_meta=True)
            graph.erase_node(step)
