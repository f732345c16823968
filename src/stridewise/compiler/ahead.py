"""Has other processes compile a graph's kernels of ours, while Inductor compiles its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from stridewise.compiler import inductor, operators
from stridewise.compiler.nodes import stand_in
from stridewise.core.errors import Unsupported
from stridewise.functional._eligibility import choice_for
from stridewise.ops.conv import prepare as convolutions
from stridewise.ops.conv.prepare import ALWAYS, Geometry
from stridewise.ops.norm import prepare as norms
from stridewise.runtime.dispatch import planner
from stridewise.runtime.dispatch.calls import Call
from stridewise.runtime.handle import Handle, handle_for
from stridewise.runtime.jit import workers
from stridewise.runtime.jit.variant import Variant
from stridewise.runtime.tuning import trials

# For each operator, the calls that it will make. Each takes the operator's own arguments.


def _convolution(x: Tensor, w: Tensor, bias: Any, residual: Any, *settings: Any) -> list[Any]:
    *geometry, alpha, activation = settings
    return [convolutions.forward(x, w, bias, residual, geometry, alpha, activation, ALWAYS)]


def _measured(x: Tensor, w: Tensor, bias: Any, residual: Any, *settings: Any) -> list[Any]:
    *geometry, alpha, activation, groups = settings
    options = (groups, geometry, alpha, activation, ALWAYS)
    return [convolutions.measured(x, w, bias, residual, *options)]


def _input_gradient(grad: Tensor, w: Tensor, passed: Tensor, *geometry: Any) -> list[Any]:
    adjoint = operators.adjoint_of(Geometry(*geometry), grad.shape, w.shape, passed.shape)
    return _convolution(grad, w, None, passed, *adjoint, 1.0, None)


def _convolution_backward(grad: Tensor, x: Tensor, w: Tensor, *settings: Any) -> list[Any]:
    *geometry, wanted = settings
    return convolutions.gradients(grad, x, w, geometry, wanted, ALWAYS)


def _norm(x: Tensor, weight: Any, bias: Any, residual: Any, *rest: Any) -> list[Any]:
    return _updating_norm(x, weight, bias, residual, None, None, *rest)


def _updating_norm(*arguments: Any) -> list[Any]:
    x, weight, bias, residual, running_mean, running_var, groups, *options, mean, var = arguments
    tensors = (x, weight, bias, residual, running_mean, running_var)
    known = [tensor for tensor in (mean, var) if tensor is not None]
    return [norms.forward(*tensors, (norms.KEPT, groups), options, True, known)]


def _norm_backward(*arguments: Any) -> list[Any]:
    x, weight, bias, residual, mean, rstd, grad, groups, *options, wanted = arguments
    tensors = (x, weight, bias, residual, mean, rstd, grad)
    return [norms.backward(*tensors, (norms.KEPT, groups), options, wanted)]


_CALLS: dict[Any, Callable[..., list[Any]]] = {
    operators.convolution: _convolution,
    operators.measured_convolution: _measured,
    operators.input_gradient: _input_gradient,
    operators.convolution_backward: _convolution_backward,
    operators.norm: _norm,
    operators.updating_norm: _updating_norm,
    operators.norm_backward: _norm_backward,
}


def _variants(node: Node) -> Iterator[tuple[Handle, Variant]]:
    target, arguments = inductor.call_of(node)
    if target not in _CALLS:
        return
    with contextlib.suppress(Unsupported, torch.OutOfMemoryError):
        given = [stand_in(argument) for argument in arguments.values()]
        handle = handle_for(given[0].get_device())
        for call in [call for call in _CALLS[target](*given) if isinstance(call, Call)]:
            with contextlib.suppress(Unsupported):
                best = planner.choose(handle, *call[:2], choice_for(call.family.name))
                yield from ((handle, v) for v in trials.variants_of(*call[:2], handle.arch, [best]))


@inductor.on_real_tensors()
def wanted_by(graph: Graph) -> list[tuple[Handle, Variant]]:
    """In the order of their first use, and without those that are loaded."""
    found = dict.fromkeys(pair for node in graph.nodes for pair in _variants(node))
    return [(handle, variant) for handle, variant in found if variant not in handle.kernels]


def start_compiling(graph: Graph) -> None:
    wanted = wanted_by(graph)
    for arch in {handle.arch for handle, _ in wanted if handle.device.type == "cuda"}:
        workers.compile_soon([variant for handle, variant in wanted if handle.arch == arch], arch)
