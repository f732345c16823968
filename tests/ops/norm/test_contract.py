"""What a program sees of our norms beside their values: strides, errors and PyTorch's machinery."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from contract_helpers import check_stocks_error
from helpers import (
    DEVICE,
    ON_GPU,
    assert_right,
    exact,
    handle,
    only_ours,
    poisoned,
    randn,
    sized,
    with_gradients,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import stridewise
from stridewise.runtime.native import core
from tests.ops.norm.test_values import NORMS, operands

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")

LAYOUTS = ["first", "last", "sliced last"]
TRAINING = [name for name in NORMS if name != "frozen"]


@pytest.mark.parametrize("shape", [(2, 4, 6), (2, 4, 3, 6), (2, 4, 2, 3, 6)], ids=len)
@pytest.mark.parametrize("name", TRAINING)
def test_strides_are_stocks(name, shape):
    for layout in LAYOUTS:
        tensors = operands(name, randn(*shape, layout=layout))
        if ON_GPU or name == "group":
            expected = NORMS[name](*tensors).stride()
        else:
            with FakeTensorMode():
                fakes = [torch.empty_strided(t.shape, t.stride(), device="cuda") for t in tensors]
                expected = (native if name == "batch" else NORMS[name])(*fakes).stride()
        with only_ours():
            assert NORMS[name](*tensors).stride() == expected, layout


def native(x, w, b):
    """What the CPU calls; a GPU first asks whether cuDNN would take it."""
    return torch.native_batch_norm(x, w, b, None, None, True, 0.1, 1e-5)[0]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", NORMS)
def test_gradients_strides_are_stocks(name, dtype):
    for x_layout, grad_layout in itertools.product(["first", "last"], repeat=2):
        tensors = operands(name, randn(2, 4, 3, 6, dtype=dtype, layout=x_layout))
        grad = randn(2, 4, 3, 6, dtype=dtype, layout=grad_layout)
        expected = with_gradients(NORMS[name], tensors, grad)
        with only_ours():
            found = with_gradients(NORMS[name], tensors, grad)
        if name == "rms" and x_layout != grad_layout:
            continue  # stock's is whatever its chain of pointwise ops makes of the mix
        assert [t.stride() for t in found] == [t.stride() for t in expected], (
            x_layout,
            grad_layout,
        )


def test_a_frozen_batch_norms_gradient_has_stocks_layout():
    for x_layout, grad_layout in itertools.product(["first", "last"], repeat=2):
        tensors = operands("frozen", randn(2, 4, 3, 6, layout=x_layout))
        grad = randn(2, 4, 3, 6, layout=grad_layout)
        with only_ours():
            dx = with_gradients(NORMS["frozen"], tensors, grad)[1]
        assert dx.stride() == with_gradients(NORMS["frozen"], tensors, grad)[1].stride()


@pytest.mark.parametrize("training", [True, False])
def test_saved_statistics_are_stocks(training):
    def statistics():
        running = mean.clone(), variance.clone()
        saved = torch.native_batch_norm(x, w, b, *running, training, 0.1, 0.5)
        rows = torch.native_layer_norm(x, [5], None, None, 0.5)
        groups = torch.native_group_norm(x, None, None, 3, 4, 5, 2, 0.5)
        return *saved[1:], *rows[1:], *groups[1:]

    x, w, b = operands("batch", randn(3, 4, 5, dtype=torch.bfloat16), torch.float32)
    mean, variance = randn(4), randn(4).abs() + 1
    with only_ours():
        results = statistics()
    torch.testing.assert_close(results, statistics())


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_rms_norm_with_a_wider_weight_gives_stocks_strides():
    x, w = randn(2, 8, 6, dtype=torch.float16).transpose(1, 2), randn(8)
    expected = F.rms_norm(x, [8], w).stride()
    with only_ours():
        assert F.rms_norm(x, [8], w).stride() == expected


def test_a_later_update_does_not_reach_an_instance_norms_backward_pass():
    norm, x = torch.nn.InstanceNorm1d(3, track_running_stats=True).to(DEVICE), randn(2, 3, 5)
    with only_ours():
        y = norm.eval()(x.requires_grad_())
        norm.train()(10 * randn(2, 3, 5))
        y.sum().backward()
    assert_right(x.grad, torch.ones_like(x))


def test_an_empty_batch_leaves_the_running_statistics_alone():
    norm = torch.nn.BatchNorm1d(5).to(DEVICE)
    with stridewise.enabled(backend="triton", keep_channels_last=True):
        norm(randn(0, 5, 9).requires_grad_()).sum().backward()
    state = (norm.running_mean, norm.running_var, norm.weight.grad)
    assert [t.tolist() for t in state] == [[0] * 5, [1] * 5, [0] * 5]


INVALID = {
    "groups": lambda x: F.group_norm(x, 3),
    "no groups": lambda x: torch.group_norm(x, -1),
    "group weight": lambda x: F.group_norm(x, 2, randn(5)),
    "weight dtype": lambda x: F.group_norm(x, 2, randn(4).half()),
    "running size": lambda x: F.batch_norm(x, randn(3), randn(3)),
    "no running statistics": lambda x: F.batch_norm(x, None, None),
    "instance statistics": lambda x: F.instance_norm(x, use_input_stats=False),
    "running gradient": lambda x: F.batch_norm(x, randn(4).requires_grad_(), randn(4)),
    "normalised shape": lambda x: F.layer_norm(x, [4]),
    "layer weight": lambda x: F.layer_norm(x, [6], randn(1, 6)),
    "rms shape": lambda x: F.rms_norm(x, [2, 2, 4, 3, 6]),
    "integers": lambda x: F.group_norm(x.long(), 2),
}


@pytest.mark.parametrize("name", INVALID)
def test_invalid_arguments_raise_stocks_error(name):
    x = randn(2, 4, 3, 6, layout="last")
    call, errors = lambda: INVALID[name](x), (RuntimeError, ValueError)
    for keep in (False, True):
        check_stocks_error(call, errors, backend="triton", keep_channels_last=keep)


def loss(function):
    return lambda x, w: function(x, w).sin().square().sum()


def second_derivative(function, x, w):
    x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
    (dx,) = torch.autograd.grad(loss(function)(x, w), x, create_graph=True)
    return torch.cat([t.flatten() for t in torch.autograd.grad(dx.square().sum(), (x, w))])


def checkpointed(function, x, w):
    w = w.clone().requires_grad_()
    return torch.autograd.grad(checkpoint(loss(function), x, w, use_reentrant=False), w)[0]


def then_in_place(function, x, w):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x, w).relu_().square().sum(), x)[0]


def batched_backward(function, x, w):
    x, grads = x.clone().requires_grad_(), torch.stack([x.cos(), x.sin()])
    return torch.autograd.grad(function(x, w), x, grads, is_grads_batched=True)[0]


def beside_a_transform(function, x, w):
    """The norm's own operands are not among those that are transformed."""
    w = w.clone().requires_grad_()
    scaled = torch.vmap(lambda scale: (function(x, w) * scale).sin().sum())(w.detach())
    slope = torch.func.grad(lambda scale: (function(x, w) * scale).sin().sum())(w.detach()[0])
    return torch.autograd.grad(scaled.sum() + slope, w)[0]


MACHINERY = {
    "beside a transform": beside_a_transform,
    "double backward": second_derivative,
    "checkpoint": checkpointed,
    "in place afterwards": then_in_place,
    "batched backward": batched_backward,
    "inference mode": lambda function, x, w: torch.inference_mode()(function)(x, w),
    "per-sample gradients": lambda function, x, w: torch.vmap(
        torch.func.grad(loss(function), 1), (0, None)
    )(torch.stack([x, x.cos()]), w),
    "forward mode": lambda function, x, w: torch.func.jvp(function, (x, w), (x.cos(), w.cos()))[1],
    "compile": lambda function, x, w: torch.compile(
        lambda *a: function(*a), backend="aot_eager", fullgraph=True
    )(x, w),
}
STOCKS_ABOVE_US = ("beside a transform", "per-sample gradients", "forward mode", "compile")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", TRAINING)
@pytest.mark.parametrize("machinery", MACHINERY)
def test_pytorchs_machinery(machinery, name):
    layout = "first" if machinery in STOCKS_ABOVE_US else "last"
    shape = (2, 4, 6) if name == "group" else (2, 4, 3, 6)  # at which no stock keeps the layout
    x, w = operands(name, randn(*shape, layout=layout))[:2]
    torch.compiler.reset()
    with stridewise.enabled(backend="triton", keep_channels_last=True), stridewise.trace() as trace:
        result = MACHINERY[machinery](NORMS[name], x, w)
    assert machinery in STOCKS_ABOVE_US or trace.calls[0].backend == "triton"
    assert_right(result, MACHINERY[machinery](NORMS[name], exact(x), exact(w)))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("name", TRAINING)
def test_autocast(name):
    x, *parameters = operands(name, randn(2, 4, 3, 6, dtype=torch.bfloat16), torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        dtype = NORMS[name](x, *parameters).dtype
        with only_ours():
            y = NORMS[name](x, *parameters)
    assert y.dtype == dtype
    assert_right(y, NORMS[name](*map(exact, (x, *parameters))))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("name", ["group", "instance", "rms"])
def test_the_input_may_be_overwritten_where_stock_saves_a_copy(name, keep, form):
    def residual(x, *parameters):
        x = x.clone()
        x += NORMS[name](x, *parameters)
        return x

    shape = (2, 4, 40) if form == "persistent" else sized((2, 4, 40), (2, 64, 4000))
    tensors, grad = operands(name, randn(*shape, layout="last")), randn(*shape)
    answers = with_gradients(lambda x, *p: x + NORMS[name](x, *p), map(exact, tensors), grad)
    with only_ours(keep_channels_last=keep), poisoned():
        results = with_gradients(residual, tensors, grad)
    for result, answer in zip(results, answers, strict=True):
        assert_right(result, answer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["batch", "group", "layer", *sized([], ["rms"])])
def test_pytorchs_own_node_saves_what_it_always_saves(name, dtype):
    def node():
        y = NORMS[name](*[t.detach().requires_grad_() for t in tensors])
        grad_fn = y.grad_fn
        saved = [getattr(grad_fn, n) for n in dir(grad_fn) if n.startswith("_saved_")]
        return grad_fn.name(), [(t.shape, t.dtype) for t in saved if isinstance(t, torch.Tensor)]

    tensors = operands(name, randn(2, 4, 3, 6, dtype=dtype))
    expected = node()
    if core.library and name == "group" and expected[1][-1][1] != torch.float32:
        with only_ours():  # the core's node keeps fp32 statistics, where stock's would round them
            assert node()[0] == "StridewiseFunctionBackward"
        return
    with only_ours():
        assert node() == expected


def test_a_mixed_layer_norms_backward_pass_may_be_stocks():
    x, *parameters = operands("layer", randn(2, 4, 6, dtype=torch.float16), torch.float32)
    with only_ours():
        y = NORMS["layer"](x.requires_grad_(), *parameters)
    answer = with_gradients(NORMS["layer"], map(exact, (x, *parameters)), y.detach())[1]
    dx = torch.autograd.grad(y, x, y.detach())[0]
    torch.testing.assert_close(dx.double(), answer, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("layout", ["first", "sliced first", "last"])
def test_a_layer_norm_with_the_mode_on_and_no_gradient(layout):
    tensors = operands("layer", randn(2, 4, 6, dtype=torch.bfloat16, layout=layout))
    with only_ours(keep_channels_last=True) as trace, torch.no_grad(), poisoned():
        y = NORMS["layer"](*tensors)
    assert len(trace.calls) == 1
    assert (y.mT if layout == "last" else y).is_contiguous()
    assert_right(y, NORMS["layer"](*map(exact, tensors)))


@pytest.mark.parametrize("name", TRAINING)
def test_disabling_between_the_passes(name):
    x, w, *b = operands(name, randn(4, 8, 6, 8, dtype=torch.float16, layout="last"), torch.float32)
    x = x.float() if name == "layer" else x  # stock's own takes one dtype
    grad = torch.randn_like(x)
    with only_ours():
        y = NORMS[name](x.requires_grad_(), w, *b)
    answer = with_gradients(NORMS[name], map(exact, (x, w, *b)), grad)[1]
    dx = torch.autograd.grad(y, x, grad)[0]
    torch.testing.assert_close(dx.double(), answer, atol=2e-2, rtol=2e-2)


def test_export_sees_stock():
    model, x = torch.nn.GroupNorm(2, 4).to(DEVICE), randn(2, 4, 3, 3, layout="last")
    expected = torch.export.export(model, (x,)).run_decompositions().graph_module.code
    with stridewise.enabled(backend="triton", keep_channels_last=True):
        assert torch.export.export(model, (x,)).run_decompositions().graph_module.code == expected


def test_new_lengths_reuse_kernels():
    with only_ours():
        for step, length in enumerate((1096, 1200, 1304, 1728)):
            F.instance_norm(randn(1, 2, length))
            known = len(handle().kernels) if step == 0 else known  # noqa: F821
    assert len(handle().kernels) == known
