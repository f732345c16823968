"""The fusions in the forward and backward graphs: where each fires, and where it must not."""

import pytest
import torch
import torch.nn.functional as F
from compile_helpers import Rewriting, assert_close, check, results_of
from helpers import handle, randn
from torch.utils import _pytree as pytree

import stridewise
from stridewise.compiler import policy
from stridewise.compiler.operators import batch_norm_backward
from stridewise.core.errors import require
from stridewise.fusion import gains
from stridewise.ops.conv.problem import INPUT_GRAD, WEIGHT_GRAD
from stridewise.runtime.dispatch import planner

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")


@pytest.fixture(autouse=True)
def _ours_at_any_size(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_BACKEND", "triton")
    monkeypatch.setattr(gains, "reading_time", lambda problem, arch: 1e6)


def fired_in(function):
    backend = Rewriting()
    tensors = [randn(1, 8, 6, 5), randn(8, 8, 3, 3) / 8, randn(8)]
    _, calls = check(lambda x, w, b: function(x * 2, w, b), tensors, True, backend)
    assert {(call.backend, call.copies) for call in calls} == {("triton", 0)}
    assert "var_mean" not in {call.op for call in calls}
    return dict(backend.fired_late)


def conv(x, w, b=None):
    return F.conv2d(x, w, b, padding=1)


def normed(x):
    return F.group_norm(x, 2).relu() * 2


def with_running_statistics(x, w, b):
    running = b.detach().clone(), b.detach().square()
    return F.batch_norm(conv(x, w), *running, b, b, True, 0.25), *[t + b for t in running]


def overwritten_between(x, w, b):
    y = conv(x, w)
    y[:, :2] += 3
    return normed(y)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (with_running_statistics, 1),
        (lambda x, w, b: (normed(y := conv(x, w, b)), y * 2), 1),  # a second user does no harm
        (lambda x, w, b: F.instance_norm(conv(F.interpolate(x, scale_factor=2.0), w)), 1),
        (lambda x, w, b: normed(y := conv(x, w)) * F.instance_norm(y), 1),  # for one norm alone
        (overwritten_between, 0),
        (lambda x, w, b: normed(F.conv2d(x.view(-1, 8, 1, 1), w[..., :1, :1])), 0),
        (lambda x, w, b: normed(conv(x, w).tanh()), 0),
        (lambda x, w, b: normed(conv(x, w)[:, :4]), 0),
        (lambda x, w, b: normed(F.conv2d(x, w[:, :4], groups=2)), 0),
    ],
)
def test_statistics(function, count):
    assert fired_in(function).get("statistics", 0) == count


@pytest.mark.parametrize("activation", [F.relu, F.leaky_relu])
@pytest.mark.parametrize("has_other_users", [False, True])
def test_norm_sums(activation, has_other_users):
    def function(x, w, b):
        y = activation(F.batch_norm(conv(x, w), None, None, b, b * 2, True) + x)
        return (conv(y, w) + y if has_other_users else conv(y, w)).sin()

    assert fired_in(function)["norm_sums"] == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "pool", [lambda y: F.adaptive_avg_pool2d(y, 1), lambda y: y.mean((2, 3), keepdim=True)]
)
def test_a_last_norm_saves_no_result_and_reads_an_expanded_gradient(pool, dynamic):
    weight = torch.nn.Parameter(randn(8, 8, 3, 3) / 8)  # whose sizes stay static

    def function(x, b):
        x = conv(x, w := weight.to(x.dtype))
        return pool(F.relu(F.batch_norm(conv(x, w), None, None, b, b * 2, True) + x)).flatten(1) * 2

    class Noting(Rewriting):
        def late(self, module, inputs):
            found.extend(filter(None, map(batch_norm_backward.args_of, module.graph.nodes)))
            return super().late(module, inputs)

    found, tensors = [], [randn(2, 8, 6, 5), randn(8)]
    check(function, tensors, True, Noting(), dynamic=dynamic)
    (args,) = found
    assert not args.from_output
    assert args.grad.meta["val"].stride()[2:] == (0, 0)


def residual_block(x, w, b, **settings):
    x = F.group_norm(x, 2)
    return F.conv2d(x, w, b, **settings).sin(), F.group_norm(x, 4)


def transposed_block(x, w, b):
    x = F.group_norm(x, 2)
    return F.conv_transpose2d(x, w.detach(), stride=2, output_padding=1).sin(), F.group_norm(x, 4)


def scaled_on_the_way(x, w, b):
    x = F.group_norm(x, 2)
    return conv(x * 2, w), F.group_norm(x, 4)


def wanted_twice(x, w, b):
    x, z = F.group_norm(x, 2), F.group_norm(x, 8)
    return conv(x + z, w), F.group_norm(x, 4)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (residual_block, 1),
        (lambda x, w, b: residual_block(x, w, b, stride=2, padding=(0, 2), dilation=(1, 2)), 1),
        (transposed_block, 1),
        (scaled_on_the_way, 0),
        (wanted_twice, 0),
    ],
)
def test_accumulation(function, count):
    assert fired_in(function).get("accumulation", 0) == count


@pytest.mark.parametrize(
    ("norm", "count"),
    [
        (lambda y: F.instance_norm(y).relu(), 1),
        (lambda y: F.batch_norm(y, None, None, training=True), 1),
        (normed, 0),
        (lambda y: F.instance_norm(y.relu()), 0),
        (lambda y: (F.instance_norm(y), y.sin()), 0),
        (lambda y: F.instance_norm(y.detach().sin()) + y, 0),
    ],
)
def test_cancelled_bias(norm, count):
    assert fired_in(lambda x, w, b: norm(conv(x, w, b))).get("cancelled_bias", 0) == count


@pytest.mark.parametrize("declined", [{INPUT_GRAD}, {WEIGHT_GRAD}, {INPUT_GRAD, WEIGHT_GRAD}])
@pytest.mark.parametrize("biased", [False, True])
def test_a_declined_gradient_gets_a_node_of_stocks(declined, biased, monkeypatch, new_process):
    def choose(handle, family, problem, choice, ours=planner.choose):
        require(getattr(problem, "direction", None) not in declined, "not this one")
        return ours(handle, family, problem, choice)

    def block(x, w, b):
        return conv(x * 2, w, b if biased else None).sin() + b.sum()

    monkeypatch.setattr(planner, "choose", choose)
    backend, tensors = Rewriting(), [randn(2, 8, 6, 5), randn(8, 8, 3, 3) / 8, randn(8)]
    _, calls = check(block, tensors, True, backend)
    assert backend.fired_late == {"stocks_gradients": 1}
    backward = [call.backend for call in calls if call.op == "convolution_backward"]
    assert backward == ["triton"] * (biased or len(declined) < 2)


def test_the_kernels_compiled_ahead_are_those_that_run(new_process):
    wanted = set()

    class Watching(Rewriting):
        def late(self, module, inputs):
            run = super().late(module, inputs)
            wanted.update(variant for _, variant in policy.kernels_wanted_by(module.graph))
            return run

    def function(x, w, b):
        y, *running = with_running_statistics(x, w, b)
        return residual_block(y, w, b), running

    tensors = [randn(1, 8, 6, 5), randn(8, 8, 3, 3) / 8, randn(8)]
    check(lambda *t: pytree.tree_leaves(function(*t)), tensors, backend=Watching())
    assert wanted == set(handle().kernels)


def test_neither_fires_where_it_would_not_pay(monkeypatch):
    monkeypatch.setattr(gains, "reading_time", lambda problem, arch: -1e6)
    assert fired_in(residual_block) == fired_in(with_running_statistics) == {}


def test_one_graph_serves_sizes_that_the_convolution_cannot_measure():
    def function(x):
        x = F.group_norm(x, 2)
        return normed(conv(x, w)) + F.group_norm(x, 4)

    torch.compiler.reset()
    backend, w = Rewriting(), torch.nn.Parameter(randn(8, 8, 3, 3) / 8)
    compiled = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
    for shape, apart in (((2, 8, 16, 32), False), ((3, 8, 3, 5), True)):
        tensors = [randn(*shape)]
        with stridewise.trace() as trace:
            assert_close(*[results_of(f, tensors, True) for f in (compiled, function)])
        assert ("var_mean" in {call.op for call in trace.calls}) == apart
    assert (backend.graphs, backend.fired_late) == (1, {"statistics": 1, "accumulation": 1})
