"""The compile backend's fusions: where each fires, and where it must not."""

import pytest
import torch
import torch.nn.functional as F
from compile_helpers import Rewriting, assert_close, check, results_of
from helpers import DEVICE, exact, randn
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

import stridewise
from stridewise.core.errors import Unsupported
from stridewise.runtime.dispatch import planner

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")


@pytest.fixture(autouse=True)
def _ours(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_BACKEND", "triton")


def operands():
    """An image, a filter, a value for each channel, and another image."""
    return [randn(2, 8, 4, 4), randn(8, 8, 3, 3) / 8, randn(8), randn(2, 8, 4, 4, layout="last")]


def conv(x, w, b=None):
    return F.conv2d(x, w, b, padding=1)


def doubled(x, mode="nearest"):
    return F.interpolate(x, scale_factor=2.0, mode=mode)


def in_place(x, w, b, z):
    y = F.batch_norm(z, None, None, b, b, training=True)
    y += x
    return F.relu(y, inplace=True)


def into_the_other_branch(x, w, b, z):
    y, shortcut = (F.batch_norm(conv(t, w), None, None, b, b, training=True) for t in (x, z))
    y += shortcut
    return F.relu(y, inplace=True)


def added_unrecorded(x, w, b, z):
    y = conv(x, w)
    with torch.no_grad():
        y += conv(z, w)
    return y


def overwriting_its_result(x, w, b, z):
    return F.leaky_relu(conv(x, w)).mul_(2), F.silu(F.group_norm(x, 2) + z), z.add_(1)


def overwriting_its_source(x, w, b, z):
    return conv(doubled(x), w), x.add_(1)


def inside_the_graph(function):
    return lambda x, w, b, z: [y * 2 for y in pytree.tree_leaves(function(x * 2, w, b, z * 2))]


def overwriting_a_norms_input(x, w, b, z):
    z = z.contiguous(memory_format=torch.channels_last)  # of which stock saves a copy
    z += F.instance_norm(z)
    return z


BOTH = {"residual": 1, "activation": 1}


@pytest.mark.parametrize(
    ("function", "fired"),
    [
        (lambda x, w, b, z: torch.add(conv(x, w, b), z, alpha=0.5).relu(), BOTH),
        (lambda x, w, b, z: F.gelu(z + conv(x, w)), BOTH),
        (lambda x, w, b, z: F.silu(F.group_norm(z, 2, b, b) + x), BOTH),
        (lambda x, w, b, z: F.leaky_relu(F.instance_norm(z, weight=b)), {"activation": 1}),
        (in_place, BOTH),
        (into_the_other_branch, BOTH),
        (added_unrecorded, {}),
        (lambda x, w, b, z: F.conv2d(F.pad(x, (1, 1, 2, 2)), w, b, stride=2), {"padding": 1}),
        (lambda x, w, b, z: F.conv1d(F.pad(x[:, :, 0], (2, 0)), w[:, :, 0]), {"padding": 1}),
        (lambda x, w, b, z: conv(doubled(x), w, b), {"upsampling": 1}),
        (
            lambda x, w, b, z: F.conv2d(
                F.pad(F.interpolate(x, (4, 8)), (2, 0, 0, 1)), w[:6, :4, :2], groups=2
            ),
            {"padding": 1, "upsampling": 1},
        ),
        (overwriting_its_result, {"activation": 2, "residual": 1}),
        (overwriting_its_source, {"upsampling": 1}),
        (overwriting_a_norms_input, {}),
    ],
)
def test_a_rule_fires_and_trains_as_stock(function, fired):
    found, calls = check(inside_the_graph(function), operands())
    assert found == fired
    assert {(call.backend, call.copies) for call in calls} == {("triton", 0)}
    assert any(call.op.endswith("backward") for call in calls)


@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_batch_norm_is_folded_in_inference_alone(convolve):
    def function(x, w, b, z):
        running, w = (b.detach(), b.detach().square() + 1), w[:, :4, :2, :2]
        return F.silu(F.batch_norm(convolve(x, w, b, groups=2), *running, b, b))

    fired, calls = check(function, operands(), training=False)
    assert fired == {"batch_norm": 1, "activation": 1}
    assert [(call.op, call.backend) for call in calls] == [("convolution", "triton")]
    assert check(function, operands())[0] == {"activation": 1}


@pytest.mark.parametrize("backend", ["triton", "auto"])
@pytest.mark.parametrize(
    ("weight", "gain", "variance", "pixel"), [(1e-3, 1e-3, 3600, 6e4), (300, 1, 1e-7, 1e-4)]
)
def test_a_folded_batch_norms_scale_stays_in_fp32(weight, gain, variance, pixel, backend):
    """Times the filter, these scales underflow and overflow in fp16."""
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1, bias=False), torch.nn.BatchNorm2d(2))
    model, x = model.to(DEVICE).eval(), torch.full((1, 1, 4, 4), pixel, device=DEVICE)
    stridewise.backends.prefer("conv", backend)
    with torch.no_grad():
        model[0].weight.fill_(weight), model[1].weight.fill_(gain)
        model[1].running_var.fill_(variance)
        expected, rewriting = model(x), Rewriting()
        torch.compiler.reset()
        with torch.autocast(DEVICE, torch.float16):
            y = torch.compile(model, backend=rewriting)(x)
    assert rewriting.fired == {"batch_norm": 1}
    torch.testing.assert_close(y.float(), expected, rtol=2e-3, atol=0)


def test_a_folded_batch_norm_is_right_when_its_convolution_goes_to_stock():
    def function(x, w, b, z):
        return F.batch_norm(conv(x, w), b, b.square() + 1, b, b) + z

    torch.compiler.reset()
    compiled, tensors = torch.compile(function, backend=Rewriting()), operands()
    compiled(*tensors)
    stridewise.backends.prefer("conv", "vendor")
    with stridewise.trace() as trace:
        assert_close([compiled(*tensors)], [function(*map(exact, tensors))])
    assert {call.backend for call in trace.calls} <= {"vendor"}


def twice(first, second):
    return lambda x, w, b, z: (second(y := first(x, w), w, b, z), y)


def written_between(first, second):
    def function(x, w, b, z):
        y = first(x, w)
        x.mul_(2)
        return second(y, w, b, z)

    return function


PAIRS = {
    "residual": (conv, lambda y, w, b, z: y + z),
    "activation": (lambda x, w: F.group_norm(conv(x, w), 2), lambda y, w, b, z: y.relu()),
    "padding": (lambda x, w: F.pad(x, (1, 1)), lambda y, w, b, z: conv(y, w)),
    "upsampling": (lambda x, w: doubled(x), lambda y, w, b, z: conv(y, w)),
    "batch_norm": (
        lambda x, w: F.conv2d(x, w[..., :1, :1]),
        lambda y, w, b, z: F.batch_norm(y, b, b, eps=9.0),
    ),
}


@pytest.mark.parametrize("rule", PAIRS)
def test_a_second_user_or_a_mutation_stops_a_rule(rule):
    first, second = PAIRS[rule]
    assert check(lambda x, w, b, z: second(first(x, w), w, b, z), operands(), False)[0] == {rule: 1}
    for spoil in (twice, written_between):
        assert check(spoil(first, second), operands(), False)[0] == {}


@pytest.mark.parametrize(
    "module",
    [
        nn.LeakyReLU(0.2, True),
        nn.LeakyReLU(-0.5),
        nn.ReLU6(),
        nn.ELU(),
        nn.Sigmoid(),
        nn.Hardswish(),
        nn.GELU("tanh"),
    ],
    ids=repr,
)
def test_an_activation_is_fused_as_its_module_calls_it(module):
    def function(x, w, b, z):
        return module(conv(4 * x, w)) * 2, module(F.group_norm(conv(z, w), 2, 4 * b)) * 2

    fired, calls = check(function, operands())
    assert (fired, {call.backend for call in calls}) == ({"activation": 2}, {"triton"})


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b, z: z.add_(conv(x, w)),
        lambda x, w, b, z: ((y := conv(z, w))[0], y.add_(conv(x, w))),
        lambda x, w, b, z: (y := conv(x, w)) + y,
        lambda x, w, b, z: conv(x, w) + z[:1],
        lambda x, w, b, z: torch.add(z, conv(x, w), alpha=2),
        lambda x, w, b, z: (F.elu_(conv(x, w), 1.0, 2.0), F.elu_(conv(z, w), 1.0, False)),
        lambda x, w, b, z: (F.elu(conv(x, w), 0.5), F.hardtanh(conv(z, w), 0, 5)),
        lambda x, w, b, z: (conv(F.pad(x, (1, 1), value=1.0), w), conv(F.pad(x, (-1, 1)), w)),
        lambda x, w, b, z: conv(F.pad(x[:, :6], (0, 0, 0, 0, 1, 1)), w),
        lambda x, w, b, z: (conv(doubled(x, "bilinear"), w), F.conv2d(doubled(x), w, stride=2)),
        lambda x, w, b, z: (conv(F.interpolate(x, 6), w), F.conv2d(doubled(x), w, padding=3)),
    ],
)
def test_what_only_looks_like_a_fusion_is_left(function):
    fired, calls = check(function, operands(), training=False)
    assert (fired, {call.backend for call in calls}) == ({}, {"triton"})


def through_a_view(x, w, b, z):
    y = conv(x, w).sigmoid()
    y.reshape(2, -1).add_(1)
    return y, F.group_norm(x, 2).view(2, -1), conv(x, w).mean((2, 3), keepdim=True)


@pytest.mark.parametrize(
    "function",
    [
        through_a_view,
        lambda x, w, b, z: (conv(z, w), x.mT + conv(x, w), torch.cat([conv(x, w), z], 1)),
        lambda x, w, b, z: (F.conv2d(x[:, :1], w[:, :1]), F.conv2d(x[:, :, :3, :3], w)),
    ],
)
def test_the_program_sees_stocks_strides(function):
    assert {(c.backend, c.copies) for c in check(function, operands(), False)[1]} == {("triton", 0)}


@pytest.mark.parametrize(
    ("function", "ours"),
    [
        (lambda x, w, b, z: F.group_norm(x, 2, b).relu(), False),
        (lambda x, w, b, z: (F.group_norm(x, 2, b), conv(z, w, b)), False),
        (lambda x, w, b, z: F.group_norm(conv(x, w).chunk(2, 1)[0].flatten(2), 2), True),
        (lambda x, w, b, z: F.group_norm(z, 2, b), True),
        (lambda x, w, b, z: conv(F.dropout(F.group_norm(x, 2).to(w), 0.0), w), True),
        (lambda x, w, b, z: F.group_norm(F.max_pool2d(conv(x, w), 2), 2), True),
    ],
)
def test_a_channels_first_norm_is_converted_only_for_a_convolution(function, ours):
    assert any(call.family == "norm" for call in check(function, operands(), False)[1]) == ours


def test_running_statistics_are_updated():
    def function(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True, momentum=0.25)

    _, calls = check(function, [randn(2, 8, 5, layout="last"), randn(8), randn(8)], False)
    assert [(call.op, call.backend) for call in calls] == [("batch_norm", "triton")]


def test_under_autocast_a_group_norm_rounds_for_its_convolution_alone():
    def function(x, w, b, z):
        with torch.autocast(DEVICE, torch.float16):
            y = F.group_norm(conv(x, w), 2, b, b)
            return conv(F.silu(y), w), F.group_norm(conv(z, w), 2, b, b)

    backend, tensors = Rewriting(), operands()
    results = results_of(torch.compile(function, backend=backend), tensors, True)
    stock = results_of(function, tensors, True)
    assert_close(results, stock, 4e-3)
    assert [t.dtype for t in results] == [t.dtype for t in stock]
    assert backend.fired["rounding"] == (stock[1].dtype == torch.float32)


@pytest.mark.parametrize("masked", [False, True])
def test_attention_is_ours_unless_the_program_chose(masked):
    mask = torch.rand(12, 12, device=DEVICE) < 0.8 if masked else None

    def function(q, k, v):
        q = q.transpose(1, 2)
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=not masked, enable_gqa=True)

    def choosing(*tensors):
        with sdpa_kernel(SDPBackend.MATH):
            return function(*tensors)

    tensors = [randn(1, 12, 4, 16), randn(1, 2, 12, 16), randn(1, 2, 12, 16)]
    assert [(c.backend, c.copies) for c in check(function, tensors)[1]] == [("triton", 0)] * 2
    assert not check(choosing, tensors, False)[1]


@pytest.mark.gpu
def test_auto_leaves_short_decoding_to_inductor():
    tensors = [randn(1, 2, length, 16) for length in (1, 12, 12)]
    stridewise.backends.prefer("attention", "auto")
    assert not check(lambda *qkv: F.scaled_dot_product_attention(*qkv), tensors, False)[1]


def mixed(x, w, b, z):
    y = F.conv2d(F.pad(F.silu(F.group_norm(x, 2, b, b)), (2, 0, 1, 1)), w).relu()
    return F.gelu(torch.add(F.batch_norm(y, None, None, b, b, True), z, alpha=2))


@pytest.mark.parametrize("when", ["compiling", "running"])
def test_what_the_planner_refuses_goes_to_stock(when, monkeypatch, new_process):
    def refuse(*arguments):
        if when == "compiling" or backend.graphs:
            raise Unsupported("refused")
        return solve(*arguments)

    backend, solve = Rewriting(), planner.solve
    monkeypatch.setattr(planner, "solve", refuse)
    _, calls = check(mixed, operands(), backend=backend)
    assert {call.reason for call in calls if call.op != "copy"} == {"refused"}


def test_a_family_that_is_the_vendors_is_left_to_inductor():
    stridewise.backends.prefer("norm", "vendor")
    assert {call.family for call in check(mixed, operands(), False)[1]} == {"conv"}


def test_one_graph_serves_every_size():
    def function(x, w, b, z):
        return conv(doubled(mixed(x, w, b, z)), w)

    torch.compiler.reset()
    backend = Rewriting()
    compiled = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
    _, w, b, _ = operands()
    w, b = map(torch.nn.Parameter, (w, b))
    for shape in ((2, 8, 4, 5), (3, 8, 6, 2)):
        run = [lambda x, z, f=f: f(x, w, b, z) for f in (compiled, function)]
        tensors = [randn(*shape), randn(*shape)]
        assert_close(*[results_of(f, tensors, True) for f in run])
    assert (backend.graphs, backend.fired["upsampling"], backend.fired["residual"]) == (1, 1, 1)


def test_torch_func_is_left_to_inductor():
    def function(x, w, b, z):
        return torch.func.grad(lambda x: conv(x, w).square().sum())(x) + conv(z, w)

    assert check(function, operands(), False) == ({}, [])


def test_training_saves_none_of_the_callers_tensors_that_stock_does_not():
    def function(x, w, b, z):
        return F.leaky_relu(conv(F.pad(x, (1, 1)), w)), F.silu(F.group_norm(x, 2) + z)

    assert check(function, operands())[0] == {"residual": 1}


def test_inference_mode_may_start_inside_the_graph():
    norm = torch.nn.GroupNorm(2, 8, device=DEVICE)

    @torch.inference_mode()
    def function(x, w):
        return norm(conv(doubled(x), w).relu())

    tensors = operands()[:2]
    with stridewise.trace() as trace:
        assert_close([torch.compile(function, backend=Rewriting())(*tensors)], [function(*tensors)])
    assert [call.backend for call in trace.calls] == ["triton"] * 2


def test_a_running_statistic_is_read_after_its_update():
    def function(x, mean, variance):
        y = F.batch_norm(x, mean, variance, training=True)
        copy = mean.to(torch.float64, copy=True)
        return y.relu(), copy

    fired, calls = check(function, [randn(2, 8, 5, layout="last") + 5, randn(8), randn(8)], False)
    assert (fired, len(calls)) == ({}, 1)


class Viewing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad.view(-1).view(grad.shape)


def test_the_program_sees_stocks_strides_in_gradients():
    def function(x, w, b, z):
        return F.group_norm(conv(Viewing.apply(x), Viewing.apply(w)) * Viewing.apply(x), 2)

    assert {call.backend for call in check(function, operands())[1]} == {"triton"}


def test_a_dynamic_head_size_past_ours_goes_to_stock():
    def function(q):
        return F.scaled_dot_product_attention(q, q, q)

    compiled = torch.compile(function, backend=Rewriting(), dynamic=True)
    with stridewise.trace() as trace:
        for q in (randn(1, 2, 4, 16), randn(1, 2, 4, 600)):
            assert_close([compiled(q)], [function(q.double())])
    assert len(trace.calls) == 1
