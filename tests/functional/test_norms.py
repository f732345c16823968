import inspect

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_right, check_training, exact, randn, sized

import stridewise
from stridewise import functional

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")

C = 8
CALLS = {
    "batch_norm": lambda on, x, w, **k: on.batch_norm(x, None, None, w, w.flip(0), True, **k),
    "group_norm": lambda on, x, w, **k: on.group_norm(x, 2, w, w.flip(0), **k),
    "instance_norm": lambda on, x, w, **k: on.instance_norm(x, weight=w, bias=w.flip(0), **k),
    "layer_norm": lambda on, x, w, **k: on.layer_norm(x, [C], w, w.flip(0), **k),
    "rms_norm": lambda on, x, w, **k: on.rms_norm(x, [C], w, 1e-5, **k),
}
ACTIVATIONS = [None, "relu", "leaky_relu", "silu", "gelu"]


def unfused(name, activation, alpha):
    def call(x, w, z):
        y = CALLS[name](F, x, w) + alpha * z
        return getattr(F, activation)(y) if activation else y

    return call


def fused(name, activation, alpha):
    return lambda x, w, z: CALLS[name](
        functional, x, w, residual=z, alpha=alpha, activation=activation
    )


@pytest.mark.parametrize("name", CALLS)
def test_values_gradients_and_layout(name, form):
    shape = (2, C, sized(5, 5 if form == "persistent" else 300), C)
    shift = ["persistent", "looped", "split"].index(form) + list(CALLS).index(name)
    for activation, layout in ((ACTIVATIONS[shift % 5], "last"), ("silu", "first")):
        x, z, grad = (randn(*shape, layout=layout) for _ in range(3))
        settings = (name, activation, 0.5)
        results, _ = check_training(fused(*settings), [x, randn(C), z], grad, unfused(*settings))
        assert {results[i].stride() for i in (0, 1, 3)} == {x.stride()}


@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_resnet_blocks_end(layout, form):
    """Split, its backward pass reads the residual's gradient back."""
    shape = (3, C, sized(5, 5 if form == "persistent" else 300), 7)
    x, z, grad = (randn(*shape, layout=layout) for _ in range(3))
    settings = ("batch_norm", "relu", 1)
    check_training(fused(*settings), [x, randn(C), z], grad, unfused(*settings))


@pytest.mark.parametrize("layout", ["first", "last"])
def test_rms_norm_over_the_channels(layout, form):
    def ours(x, w):
        return functional.rms_norm(x, [12], w, 1e-6, dim=1, activation="silu")

    def reference(x, w):
        return F.silu(x * (x.square().mean(1, True) + 1e-6).rsqrt() * w.view(-1, 1, 1, 1))

    x, grad = (randn(2, 12, 2, 3, 8, dtype=torch.bfloat16, layout=layout) for _ in range(2))
    results, _ = check_training(ours, [x, randn(12)], grad, reference)
    assert results[0].stride() == x.stride()
    assert_right(
        ours(exact(x), exact(x[0, :, 0, 0, 0])), reference(exact(x), exact(x[0, :, 0, 0, 0]))
    )


def test_works_without_enable(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_NORM_BACKEND", "triton")
    x, w = randn(2, C, 3, C, layout="last"), randn(C)
    with stridewise.trace() as trace:
        y = fused("group_norm", "relu", 1)(x, w, x)
    assert [call.backend for call in trace.calls] == ["triton"]
    assert_right(y, unfused("group_norm", "relu", 1)(exact(x), exact(w), exact(x)))


def test_the_vendor_backend_keeps_the_layout_too(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_NORM_BACKEND", "vendor")
    x = randn(2, C, 3, C, layout="last")
    with stridewise.trace() as trace:
        y = functional.instance_norm(x, activation="gelu")
    assert (y.stride(), sum(call.copies for call in trace.calls)) == (x.stride(), 1)
    assert_right(y, F.gelu(F.instance_norm(exact(x))))


@pytest.mark.parametrize(("layout", "copies"), [("last", 0), ("first", 1)])
def test_stocks_rms_norm_over_the_channels_is_copied_only_if_need_be(layout, copies, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_NORM_BACKEND", "vendor")
    x = randn(2, C, 3, 5, layout=layout)

    def call(t):
        return functional.rms_norm(t, [C], eps=1e-6, dim=1)

    with stridewise.trace() as trace:
        y = call(x)
    assert sum(call.copies for call in trace.calls) == copies
    for found in (y, torch.compile(call, backend="aot_eager", fullgraph=True)(x)):
        assert found.stride() == x.stride()
        assert_right(found, exact(x) * (exact(x).square().mean(1, True) + 1e-6).rsqrt())


def test_residuals_that_broadcast_or_widen_and_alpha_as_a_tensor():
    x, w, grad = randn(2, C, 3, C), randn(C), randn(2, C, 3, C)
    settings = ("group_norm", "silu", 2)
    check_training(fused(*settings), [x, w, randn(C, 1, 1)], grad, unfused(*settings))
    for z, alpha in ((randn(3, 1, 1, 1, 1), 2), (x, randn(1))):
        with stridewise.enabled(backend="triton"):
            y = fused("group_norm", "silu", alpha)(x, w, z)
        assert_right(y, unfused("group_norm", "silu", alpha)(exact(x), exact(w), exact(z)))


def test_running_statistics():
    x, ours = randn(3, C, 5), [randn(C), randn(C).abs()]
    theirs = [exact(t) for t in ours]
    for training in (True, False):
        with stridewise.enabled(backend="triton"):
            y = functional.batch_norm(x, *ours, training=training, activation="relu")
        assert_right(y, F.batch_norm(exact(x), *theirs, training=training).relu())
        assert_right(torch.cat(ours), torch.cat(theirs))


@pytest.mark.parametrize("name", CALLS)
def test_double_backward_with_the_input_as_its_own_residual(name):
    def second(function, x, w):
        x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        (dx,) = torch.autograd.grad(function(x, w, x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), w)[0]

    x, w = randn(2, C, 3, C), randn(C)
    with stridewise.enabled(backend="triton"):
        result = second(fused(name, "silu", 0.5), x, w)
    assert_right(result, second(unfused(name, "silu", 0.5), exact(x), exact(w)))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("name", CALLS)
def test_autocast_gives_stocks_dtype(name):
    x, w = randn(2, C, 3, C, dtype=torch.bfloat16), randn(C)
    with torch.autocast(DEVICE, torch.bfloat16):
        dtype = CALLS[name](F, x, w).dtype
        with stridewise.enabled(backend="triton"):
            assert CALLS[name](functional, x, w).dtype == dtype


def test_transforms_and_compile():
    x, w, settings = randn(2, C, 3, C), randn(C), ("rms_norm", "gelu", 0.5)
    expected = unfused(*settings)(exact(x), exact(w), exact(x))
    assert_right(torch.vmap(fused(*settings), (0, None, 0))(x, w, x), expected)
    compiled = torch.compile(fused(*settings), backend="aot_eager", fullgraph=True)
    assert_right(compiled(x, w, x), expected)


def test_bad_arguments():
    x = randn(2, C, 3)
    with pytest.raises(ValueError, match="unknown activation 'tanh'"):
        functional.group_norm(x, 2, activation="tanh")
    with pytest.raises(ValueError, match=r"\[3\] is not the shape .* from dimension 1"):
        functional.rms_norm(x, [3], dim=1)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        functional.batch_norm(x[:1, :, :1], None, None, training=True)
    with pytest.raises(RuntimeError, match="divisible"):
        functional.group_norm(x, 3)


@pytest.mark.parametrize("name", CALLS)
def test_signatures(name):
    ours, stock = (inspect.signature(getattr(on, name)).parameters for on in (functional, F))
    positional = [p for p in ours.values() if p.kind != p.KEYWORD_ONLY]
    assert [(p.name, p.default) for p in positional] == [
        (p.name, p.default) for p in stock.values()
    ]
