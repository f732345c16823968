"""Runs a function through our rewriting of its graph, beside stock in float64."""

from collections import Counter

import torch
from functorch.compile import make_boxed_func
from helpers import exact
from torch._dynamo.backends.common import aot_autograd

import stridewise
from stridewise.compiler import late_fusions
from stridewise.compiler.backend import rewrite


class Rewriting:
    """Our backend without Inductor, which takes seconds for each graph."""

    def __init__(self):
        self.fired, self.fired_late, self.graphs = Counter(), Counter(), 0

    def __call__(self, module, inputs):
        self.fired += rewrite(module)
        self.graphs += 1
        return aot_autograd(fw_compiler=self.late)(module, inputs)

    def late(self, module, inputs):
        self.fired_late += late_fusions.fuse(module)
        return make_boxed_func(module.forward)


def results_of(function, tensors, training):
    """The outputs; then the inputs, as the function left them; then the gradients."""
    leaves = [t.detach().clone().requires_grad_(training) for t in tensors]
    outputs = function(*leaves)
    outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    if not training:
        return outputs + leaves
    weights = [torch.arange(y.numel(), device=y.device).cos().view(y.shape) for y in outputs]
    loss = sum((y * weight).sum() for y, weight in zip(outputs, weights, strict=True))
    return outputs + leaves + list(torch.autograd.grad(loss, leaves, materialize_grads=True))


def assert_close(results, answers, tolerance=2e-5):
    for result, answer in zip(results, answers, strict=True):
        assert result.shape == answer.shape
        assert (result - answer).abs().max() <= tolerance * max(answer.abs().max(), 1)


def check(function, tensors, training=True, backend=None, **options):
    """Compares values and strides with stock's. Gives the rules that fired, and the calls."""
    torch.compiler.reset()
    backend = backend or Rewriting()
    compiled = torch.compile(function, backend=backend, fullgraph=True, **options)
    with stridewise.trace() as trace:
        results = results_of(compiled, tensors, training)
    assert_close(results, results_of(function, map(exact, tensors), training))
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        stock = results_of(function, map(mode.from_tensor, tensors), False)
    assert [t.stride() for t in results[: len(stock)]] == [t.stride() for t in stock]
    return dict(getattr(backend, "fired", {})), trace.calls
