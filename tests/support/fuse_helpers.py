"""Runs a fused model beside stock in float64."""

import copy

import torch
from helpers import DEVICE
from torch import nn
from torch.utils._pytree import tree_leaves

import stridewise


class Calling(nn.Module):
    """A module whose `forward` is a function of itself and its arguments."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)
        self.to(DEVICE)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def fusions(trace):
    """What each fused call has fused."""
    return [call.solver for call in trace.calls if call.family == "fuse" and call.solver]


def reasons(trace):
    return [call.reason for call in trace.calls if call.family == "fuse" and call.reason]


def results_of(model, inputs, training, call=None):
    """The outputs, the buffers, and all the gradients together."""
    model.zero_grad()
    torch.manual_seed(0)
    leaves = [x.detach().clone().requires_grad_(training and x.is_floating_point()) for x in inputs]
    with torch.set_grad_enabled(training):
        outputs = tree_leaves(call(model, *leaves) if call else model(*leaves))
    results = [*outputs, *[b.clone() for b in model.buffers()]]
    if training:
        sum(y.sin().sum() for y in outputs).backward()
        gradients = [t.grad.flatten() for t in (*leaves, *model.parameters()) if t.grad is not None]
        results.append(torch.cat(gradients))
    return [result.detach() for result in results]


def check(model, *inputs, training=False, call=None, tolerance=2e-5):
    """Asserts stock's strides, and an error no worse than stock's. Gives the trace."""
    model = model.to(DEVICE).train(training)
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    with stridewise.runtime.settings.passing_on():
        answers = results_of(copy.deepcopy(model).double(), wide, training, call)
        stock = results_of(copy.deepcopy(model), inputs, training, call)
    with stridewise.trace() as trace:
        ours = results_of(stridewise.fuse(model), inputs, training, call)
    for result, theirs, answer in zip(ours, stock, answers, strict=True):
        assert (result.shape, result.stride()) == (theirs.shape, theirs.stride())
        assert result.dtype == theirs.dtype
        error, allowed = (float((t.double() - answer).norm()) for t in (result, theirs))
        assert error <= max(2 * allowed, tolerance * float(answer.double().norm()), 1e-6)
    return trace
