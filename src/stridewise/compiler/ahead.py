"""Has other processes compile a graph's kernels of ours, while Inductor compiles its own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from stridewise.compiler import inductor, operators
from stridewise.compiler.nodes import stand_in
from stridewise.functional._eligibility import choice_for
from stridewise.ops.conv import prepare as convolutions
from stridewise.ops.conv.prepare import ALWAYS, Geometry
from stridewise.ops.norm import prepare as norms
from stridewise.runtime import planner, sweep, workers
from stridewise.runtime.calls import Call
from stridewise.runtime.family import Unsupported
from stridewise.runtime.handle import Handle, handle_for
from stridewise.runtime.variant import Variant


def _calls(target: Any, given: list[Any]) -> Iterator[Any]:
    """What the operator will make of these arguments."""
    if target is operators.convolution:
        x, w, bias, residual, *geometry, alpha, activation = given
        yield convolutions.forward(x, w, bias, residual, geometry, alpha, activation, ALWAYS)
    elif target is operators.measured_convolution:
        yield convolutions.measured(*given[:4], given[13], given[4:11], *given[11:13], ALWAYS)
    elif target is operators.input_gradient:
        grad, w, passed = given[:3]
        adjoint = operators.adjoint_of(Geometry(*given[3:]), grad.shape, w.shape, passed.shape)
        yield convolutions.forward(grad, w, None, passed, adjoint, 1.0, None, ALWAYS)
    elif target is operators.convolution_backward:
        yield from convolutions.gradients(*given[:3], given[3:10], given[10], ALWAYS)  # type: ignore[call-arg]
    elif target is operators.norm_backward:
        yield norms.backward(*given[:7], (norms.KEPT, given[7]), given[8:12], given[12])  # type: ignore[call-arg]
    else:
        given[4:4] = [None, None] * (target is operators.norm)
        known = [tensor for tensor in given[11:] if tensor is not None]
        yield norms.forward(*given[:6], (norms.KEPT, given[6]), given[7:11], True, known)  # type: ignore[call-arg]


def _variants(node: Node) -> Iterator[tuple[Handle, Variant]]:
    target, arguments = inductor.call_of(node)
    if target not in _OPERATORS:
        return
    with contextlib.suppress(Unsupported, torch.OutOfMemoryError):
        given = [stand_in(argument) for argument in arguments.values()]
        handle = handle_for(given[0].get_device())
        for call in [call for call in _calls(target, given) if isinstance(call, Call)]:
            with contextlib.suppress(Unsupported):
                best = planner.choose(handle, *call[:2], choice_for(call.family.NAME))
                yield from ((handle, v) for v in sweep.variants_of(*call[:2], handle.arch, [best]))


_OPERATORS = (
    *(operators.convolution, operators.measured_convolution, operators.input_gradient),
    *(operators.convolution_backward, operators.norm, operators.updating_norm),
    operators.norm_backward,
)


@inductor.on_real_tensors()
def wanted_by(graph: Graph) -> list[tuple[Handle, Variant]]:
    """In the order of their first use, and without those that are loaded."""
    found = dict.fromkeys(pair for node in graph.nodes for pair in _variants(node))
    return [(handle, variant) for handle, variant in found if variant not in handle.kernels]


def start_compiling(graph: Graph) -> None:
    wanted = wanted_by(graph)
    for arch in {handle.arch for handle, _ in wanted if handle.device.type == "cuda"}:
        workers.compile_soon([variant for handle, variant in wanted if handle.arch == arch], arch)
