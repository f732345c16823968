"""Asks the planner about each step, on empty tensors of the sizes that Dynamo has seen."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from stridewise.compiler import inductor, steps
from stridewise.compiler.nodes import stand_in, value
from stridewise.compiler.operators import adjoint_of, attention_options
from stridewise.core import torch_api
from stridewise.core.errors import Unsupported
from stridewise.functional._eligibility import choice_for
from stridewise.functional._epilogue import FUSED_IN_TRAINING
from stridewise.ops.attention import prepare as attentions
from stridewise.ops.attention.policy import is_launch_bound
from stridewise.ops.common.epilogue import PLAIN
from stridewise.ops.conv import prepare as convolutions
from stridewise.ops.conv.common.moments import reading_time
from stridewise.ops.conv.prepare import Geometry
from stridewise.runtime.dispatch import planner
from stridewise.runtime.handle import handle_for


def _chosen(call: Any, like: Tensor) -> float:
    """The microseconds of a convolution that is ours. Nothing is compiled."""
    handle = handle_for(like.get_device())
    return planner.choose(handle, call.family, call.problem, choice_for("conv")).microseconds


@inductor.on_real_tensors()
def measuring_pays(conv: Node, groups: int | None) -> bool:
    """Whether a call of our convolution should give a norm the moments of its result."""
    *geometry, alpha, activation = conv.args[4:]
    options = (geometry, alpha, activation, convolutions.ALWAYS)
    try:
        tensors = [stand_in(operand) for operand in conv.args[:4]]
        call = convolutions.measured(*tensors, groups, *options)
        measuring, arch = _chosen(call, tensors[0]), handle_for(tensors[0].get_device()).arch
        plain = call.family.candidates(call.problem._replace(moments=None), arch, only_best=True)
    except (Unsupported, torch.OutOfMemoryError):
        return False
    return bool(measuring < plain[0].microseconds + reading_time(call.problem, arch))


@inductor.on_real_tensors()
def accumulating_pays(grad: Any, w: Any, passed: Any, geometry: Sequence[Any]) -> bool:
    """Whether an input gradient should add the gradient that `passed` the convolution by."""
    try:
        grad, w, passed = map(stand_in, (grad, w, passed))
        adjoint = adjoint_of(Geometry(*geometry), grad.shape, w.shape, passed.shape)
        call: Any = convolutions.forward(
            grad, w, None, passed, adjoint, 1.0, None, convolutions.ALWAYS
        )
        adding, arch = _chosen(call, grad), handle_for(grad.get_device()).arch
        plain = call.family.candidates(call.problem._replace(epilogue=PLAIN), arch, only_best=True)
    except (Unsupported, torch.OutOfMemoryError):
        return False
    return bool(adding < plain[0].microseconds + 3 * reading_time(call.problem, arch))


def _plan_convolution(step: Node) -> None:
    given: dict[str, Any] = {"residual": None, "alpha": 1.0, "activation": None, **step.kwargs}
    tensors: Any = [
        stand_in(given[key], given["dtype"], True) for key in ("x", "weight", "bias", "residual")
    ]
    if given["bias"] is not None and value(given["bias"]).dim() == 2:
        tensors[2] = stand_in(given["bias"])  # a folded batch norm's table
    if value(step).requires_grad and given["activation"] not in FUSED_IN_TRAINING:
        given["activation"] = None
    settings = [given[key] for key in ("geometry", "alpha", "activation")] + [convolutions.ALWAYS]
    for norm in [user for user in step.users if user.target is steps.norm]:
        with contextlib.suppress(Unsupported):  # measuring may tip the balance
            _chosen(convolutions.measured(*tensors, norm.kwargs["groups"], *settings), tensors[0])
            return
    _chosen(convolutions.forward(*tensors, *settings), tensors[0])


def _plan_attention(step: Node) -> None:
    if torch_api.attention_is_restricted() or inductor.mentions(step.graph, "sdpa_kernel"):
        raise Unsupported("the program chose PyTorch's attention backends")
    given: dict[str, Any] = dict(step.kwargs)
    tensors: Any = [stand_in(given[key], given["dtype"]) for key in ("q", "k", "v", "mask")]
    (q, k), choice = tensors[:2], choice_for("attention")
    if choice.backend == "auto" and q.is_cuda and is_launch_bound(q.shape[-2], k.numel()):
        raise Unsupported("auto: short decoding gains host time alone, and only in eager mode")
    options = attention_options(q, *given["settings"])
    attentions.verdict(*tensors, choice, *options, value(step).requires_grad)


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
