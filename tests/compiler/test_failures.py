"""When our part of a compiled graph fails or is refused, the program goes on."""

import sys

import pytest
import torch
import torch.nn.functional as F
from compile_helpers import Rewriting, assert_close, results_of
from helpers import DEVICE, exact, randn
from inductor_interpreted import as_on_a_card
from torch._inductor.graph import GraphLowering

import stridewise
from stridewise.compiler import (
    choices,
    late_fusions,
    operators,
    policy,
    reductions,
)
from stridewise.compiler.backend import compile_graph
from stridewise.core.errors import Unsupported
from stridewise.core.notices import StridewiseWarning
from stridewise.fusion import layouts
from stridewise.ops.attention import fallback as attention_fallback
from stridewise.runtime.dispatch import planner

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")


@pytest.fixture(autouse=True)
def _ours(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_BACKEND", "triton")
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True), as_on_a_card():
        yield


def _fail(*arguments, **named):
    raise ZeroDivisionError("broken on purpose")


def _spoil(module):
    module.graph.output_node().args = ((),)
    _fail()


FAULTS = {
    "a rule, half way through the graph": lambda p: p.setattr(layouts, "restore_strides", _fail),
    "tracing a step": lambda p: p.setattr(operators, "output_shape", _fail),
    "a late rule": lambda p: p.setattr(late_fusions, "fuse", _spoil),
    "compiling ahead": lambda p: p.setattr(policy, "kernels_wanted_by", _fail),
    "a split": lambda p: p.setattr(reductions, "num_splits", _fail),
    "a config": lambda p: p.setattr(reductions, "config", _fail),
    "Inductor's use of a config": lambda p: p.setattr(choices._Config, "__getitem__", _fail),
    "a missing hook": lambda p: p.setitem(sys.modules, choices.__name__, None),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_of_ours_costs_one_warning(fault, monkeypatch):
    def function(x, w, b):
        return (F.conv1d(x, w).relu() * b[:, None]).sum(2)

    FAULTS[fault](monkeypatch)
    tensors = [randn(2, 8, 50), randn(8, 8, 1), randn(8)]
    with pytest.warns(StridewiseWarning, match="Inductor compiles without our") as warned:
        results = results_of(torch.compile(function, backend=compile_graph), tensors, True)
    assert [w.category for w in warned].count(StridewiseWarning) == 1
    assert_close(results, results_of(function, map(exact, tensors), True))


def test_a_failure_of_inductors_own_is_raised_and_not_blamed_on_us(monkeypatch):
    monkeypatch.setattr(GraphLowering, "run", _fail)
    with pytest.raises(Exception, match="broken on purpose") as raised:
        torch.compile(lambda x: x.sum(0), backend=compile_graph)(randn(4, 4))
    assert "stridewise:" not in str(raised.value)


def _refuse(monkeypatch, refuses):
    def refusing(handle, family, problem, choice):
        if refuses(problem):
            raise Unsupported("refused")
        return solve(handle, family, problem, choice)

    solve = planner.solve
    monkeypatch.setattr(planner, "solve", refusing)


def _mask(kind):
    """Its second row hides every key."""
    seen = torch.rand(11, 13, device=DEVICE) < 0.7
    seen[1] = False
    return seen if kind == "bool" else randn(2, 1, 11, 13).masked_fill(~seen, -torch.inf)


ATTENTIONS = {
    "causal, with grouped heads": (2, lambda: {"is_causal": True, "enable_gqa": True}),
    "a boolean mask and one key head": (1, lambda: {"attn_mask": _mask("bool"), "scale": 0.5}),
    "an added mask": (4, lambda: {"attn_mask": _mask("float")}),
    "a negative scale": (4, lambda: {"scale": -0.3}),
}


@pytest.mark.parametrize("refused", ["forward", "backward", "both"])
@pytest.mark.parametrize("case", ATTENTIONS)
def test_either_pass_of_attention_may_be_refused(case, refused, monkeypatch, new_process):
    def function(q, k, v):
        given = dict(settings)
        if "attn_mask" in given and given["attn_mask"].is_floating_point():
            given["attn_mask"] = given["attn_mask"].to(q.dtype)
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, **given)

    def refuses(problem):
        return backend.graphs and refused != ("forward" if problem.grad else "backward")

    heads, settings, backend = ATTENTIONS[case][0], ATTENTIONS[case][1](), Rewriting()
    _refuse(monkeypatch, refuses)
    monkeypatch.setattr(attention_fallback, "_BLOCK_SCORES", 2 * 4 * 13 * 4)  # three blocks
    tensors = [randn(2, 11, 4, 16), randn(2, heads, 13, 16), randn(2, heads, 13, 16)]
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    with stridewise.trace() as trace:
        results = results_of(compiled, tensors, True)
    assert_close(results, results_of(function, map(exact, tensors), True))
    ours = [call.backend == "triton" for call in trace.calls if call.family == "attention"]
    assert ours == [refused == "backward", refused == "forward"]


def test_attention_that_is_refused_at_a_later_size_runs(monkeypatch, new_process):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    _refuse(monkeypatch, lambda problem: problem.keys > 20)
    compiled = torch.compile(function, backend=compile_graph, dynamic=True)
    for length, reasons in ((9, 0), (33, 2)):
        tensors = [randn(2, 3, length, 16) for _ in "qkv"]
        with stridewise.trace() as trace:
            results = results_of(compiled, tensors, True)
        assert_close(results, results_of(function, map(exact, tensors), True))
        assert [call.reason for call in trace.calls].count("refused") == reasons
