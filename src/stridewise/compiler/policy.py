"""Asks the planner about a graph's calls, on empty tensors of the sizes that Dynamo has seen."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from stridewise.compiler import inductor, operators
from stridewise.compiler.custom_ops import CUSTOM_OPS, CustomOp, flattened
from stridewise.core import torch_switches
from stridewise.core.errors import Unsupported, require
from stridewise.core.family import Candidate
from stridewise.fusion import fakes, gains, steps
from stridewise.fusion.nodes import stand_in, value
from stridewise.ops.attention.policy import is_launch_bound
from stridewise.ops.attention.signature import AttentionArgs, Options
from stridewise.ops.common.activations import fuses_in_training
from stridewise.ops.common.epilogue import LEAKY_SLOPE
from stridewise.ops.common.layouts import CHANNELS_LAST
from stridewise.ops.conv.geometry import Geometry
from stridewise.ops.conv.into_norm import IntoNormArgs
from stridewise.ops.conv.operator import ConvArgs, ConvGradArgs
from stridewise.ops.families import choice_for
from stridewise.runtime.dispatch import planner, planning
from stridewise.runtime.dispatch.operator import A, Task
from stridewise.runtime.handle import Handle, handle_for
from stridewise.runtime.jit import workers
from stridewise.runtime.jit.pool import Priority
from stridewise.runtime.jit.variant import Variant
from stridewise.runtime.tuning import trials

_NOT_OURS = (Unsupported, torch.OutOfMemoryError)


def _as_planned(op: CustomOp[A], args: A) -> tuple[A, Handle]:
    """Given nodes or tensors as the op's arguments."""
    raw = [stand_in(argument) for argument in flattened(args)]
    return op.entry.named(raw), handle_for(raw[0].get_device())


def _tasks(op: CustomOp[A], args: A) -> list[tuple[Handle, Task]]:
    """Those that the op will run."""
    args, handle = _as_planned(op, args)
    return [(handle, task) for task in op.operator.describe(args, handle.arch).tasks]


def _chosen(op: CustomOp[A], handle: Handle, task: Task) -> Candidate:
    """Nothing is compiled."""
    return planner.choose(handle, task.family, task.problem, op.choice())


@fakes.on_real_tensors()
def _pays(judge: Callable[[A, Handle], bool], op: CustomOp[A], args: A) -> bool:
    try:
        return judge(*_as_planned(op, args))
    except _NOT_OURS:
        return False


def moments_pay(args: ConvArgs) -> bool:
    return _pays(gains.moments_pay, operators.convolution_with_moments, args)


def addend_pays(args: ConvGradArgs) -> bool:
    return _pays(gains.addend_pays, operators.convolution_backward, args)


def norm_sums_pay(args: IntoNormArgs) -> bool:
    return _pays(gains.norm_sums_pay, operators.convolution_backward_into_norm, args)


@fakes.on_real_tensors()
def is_left_to_stock(args: ConvGradArgs) -> bool:
    """Whether the planner declines the one gradient that is wanted."""
    op = operators.convolution_backward
    try:
        for handle, task in _tasks(op, args):
            _chosen(op, handle, task)
    except _NOT_OURS:
        return True
    return False


def _require_convolution(step: Node) -> None:
    given: dict[str, Any] = dict(step.kwargs)
    x, w, bias, residual = (
        stand_in(given.get(key), given["dtype"], True)
        for key in ("x", "weight", "bias", "residual")
    )
    if bias is not None and bias.dim() == 2:
        bias = stand_in(given["bias"])  # a folded batch norm's table
    activation, slope = given.get("activation"), given.get("slope", LEAKY_SLOPE)
    if value(step).requires_grad and not fuses_in_training(activation, slope):
        activation = None
    args = ConvArgs(x, w, bias, Geometry(*given["geometry"]), CHANNELS_LAST, residual)
    args = args._replace(alpha=given.get("alpha", 1.0), activation=activation, slope=slope)
    op = operators.convolution
    for norm in [user for user in step.users if user.target is steps.norm]:
        groups: Any = norm.kwargs["groups"]
        with contextlib.suppress(Unsupported):  # fusing the moments may tip the balance
            _chosen(op, *_tasks(op, args._replace(moments=True, norm_groups=groups))[0])
            return
    _chosen(op, *_tasks(op, args)[0])


def _require_attention(step: Node) -> None:
    restricted = torch_switches.attention_is_restricted() or inductor.mentions(
        step.graph, "sdpa_kernel"
    )
    require(not restricted, "the program chose PyTorch's attention backends")
    given: dict[str, Any] = dict(step.kwargs)
    q, k, v, mask = (stand_in(given[key], given["dtype"]) for key in ("q", "k", "v", "mask"))
    choice = choice_for("attention")._replace(wait=True)
    launch_bound = (
        choice.backend == "auto" and q.is_cuda and is_launch_bound(q.shape[-2], k.numel())
    )
    require(not launch_bound, "auto: short decoding gains host time alone, and only in eager mode")
    args = AttentionArgs(q, k, v, mask, Options(*given["options"]), value(step).requires_grad)
    planning.make_plan(
        handle_for(q.get_device()), operators.attention.operator.direct, args, choice
    )


def _is_ours(step: Node) -> bool:
    try:
        (_require_convolution if step.target is steps.convolution else _require_attention)(step)
    except _NOT_OURS:
        return False
    return True


def ask_planner(graph: Graph) -> None:
    for step in graph.find_nodes(op="call_function", target=steps.convolution):
        step.update_kwarg("ours", _is_ours(step))
    for step in graph.find_nodes(op="call_function", target=steps.attention):
        if not _is_ours(step):
            operands = [step.kwargs[key] for key in ("q", "k", "v", "mask")]
            options = Options(*step.kwargs["options"])
            with graph.inserting_before(step):
                more: dict[str, Any] = {"scale": options.scale, "enable_gqa": options.grouped}
                stock = graph.call_function(
                    F.scaled_dot_product_attention, (*operands, 0.0, options.causal), more
                )
            step.replace_all_uses_with(stock, propagate_meta=True)
            graph.erase_node(step)


@fakes.on_real_tensors()
def kernels_wanted_by(graph: Graph) -> list[tuple[Handle, Variant]]:
    """In the order of their first use, and without those that are loaded."""
    wanted: dict[tuple[Handle, Variant], None] = {}
    for node in graph.nodes:
        if not (op := CUSTOM_OPS.get(inductor.call_of(node).target)):
            continue
        with contextlib.suppress(*_NOT_OURS):
            for handle, task in _tasks(op, op.args_of(node)):
                with contextlib.suppress(Unsupported):
                    best = [_chosen(op, handle, task)]
                    variants = trials.variants_of(task.family, task.problem, handle.arch, best)
                    wanted |= {(handle, variant): None for variant in handle.unknown(variants)}
    return list(wanted)


def compile_ahead(graph: Graph) -> None:
    """Has other processes compile the graph's kernels of ours, while Inductor compiles its own."""
    wanted = kernels_wanted_by(graph)
    for arch in {handle.arch for handle, _ in wanted if handle.device.type == "cuda"}:
        variants = [variant for handle, variant in wanted if handle.arch == arch]
        workers.submit(variants, arch, Priority.DEFERRED)
