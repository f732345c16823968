import inspect

import numpy
import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_right, exact, only_ours, randn, sized, with_gradients

import stridewise
from stridewise import functional

C, S = sized((8, 5), (64, 19))


def composed(name, x, w, bias, residual, alpha, activation, **settings):
    y = getattr(F, name)(x, w, bias, **settings) + alpha * residual
    return getattr(F, activation)(y) if activation else y


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("conv1d", "gelu"),
        ("conv2d", None),
        ("conv2d", "relu"),
        ("conv3d", "silu"),
        ("conv_transpose1d", "leaky_relu"),
        ("conv_transpose2d", "silu"),
        ("conv_transpose3d", "relu"),
    ],
)
def test_values_gradients_and_layout(name, activation):
    rank, settings = int(name[-2]), {"stride": 2, "padding": 1}
    x = randn(2, C, *[3, 4, S][-rank:], layout="last")
    w, bias = randn(C, C, *[3] * rank) / C, randn(1, C)[0]
    residual = randn(*getattr(F, name)(x, w, **settings).shape)
    tensors = [t.requires_grad_() for t in (x, w, bias, residual)]
    doubles = [exact(t).requires_grad_() for t in tensors]
    expected = composed(name, *doubles, -0.5, activation, **settings)
    grad = randn(*expected.shape, layout="last")
    settings |= {"residual": residual, "alpha": -0.5, "activation": activation}
    with only_ours() as trace:
        with torch.no_grad():
            fused = getattr(functional, name)(x, w, bias, **settings)
        y = getattr(functional, name)(x, w, bias, **settings)
        gradients = torch.autograd.grad(y, tensors, grad)
    assert [call.op for call in trace.calls] == [name, name, "convolution_backward"]
    assert fused.stride(1) == y.stride(1) == gradients[0].stride(1) == 1
    answers = (expected, expected, *torch.autograd.grad(expected, doubles, exact(grad)))
    for result, answer in zip((fused, y, *gradients), answers, strict=True):
        assert_right(result, answer)


def test_works_without_enable(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_BACKEND", "triton")
    x, w = randn(2, C, S, S), randn(C, C, 3, 3)
    with stridewise.trace() as trace:
        y = functional.conv2d(x, w, activation="relu")
    assert [call.backend for call in trace.calls] == ["triton"]
    assert_right(y, F.conv2d(exact(x), exact(w)).relu())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("padding", "taps"), [("same", 3), ("same", 4), ("valid", 2), ((2, 0), 3)])
def test_padding_and_unbatched_input(padding, taps):
    x, w, residual = randn(1, C, S, S)[0], randn(C, C, taps, 3), randn(C, 1, 1)
    with only_ours():
        y = functional.conv2d(x, w, padding=padding, residual=residual)
    assert_right(y, F.conv2d(exact(x), exact(w), padding=padding) + residual)


def test_residual_that_widens_the_result():
    x, w = randn(1, C, S, S, dtype=torch.float16), randn(C, C, 1, 1, dtype=torch.float16)
    residual = randn(3, C, S, S)
    with only_ours():
        y = functional.conv2d(x, w, residual=residual, activation="relu")
    assert y.dtype == torch.float32
    torch.testing.assert_close(y, (F.conv2d(x, w) + residual).relu(), rtol=2e-3, atol=2e-2)


def test_alpha_as_a_tensor():
    x, w, z = randn(1, C, S, S), randn(C, C, 1, 1), randn(1, C, S, S)
    alpha = torch.ones((), device=DEVICE, requires_grad=True)
    for value in (1.0, 5.0):
        alpha.data.fill_(value)
        with only_ours():
            y = functional.conv2d(x, w, residual=z, alpha=alpha)
        assert_right(y, F.conv2d(exact(x), exact(w)) + value * z)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), alpha)[0], z.sum())


def test_padding_same_keeps_channels_last_in_one_dimension():
    with only_ours():
        assert (
            functional.conv1d(randn(2, C, 9, layout="last"), randn(C, C, 2), padding="same").stride(
                1
            )
            == 1
        )


def test_autocast():
    x, w = randn(2, C, S, S), randn(C, C, 3, 3).requires_grad_()
    with only_ours():
        with torch.autocast(DEVICE, torch.bfloat16):
            y = functional.conv2d(x, w, activation="relu")
        y.sum().backward()
    assert (y.dtype, w.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_right(y, F.conv2d(exact(x.bfloat16()), exact(w.bfloat16())).relu())


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "silu", "gelu"])
def test_activation_keeps_nan(activation):
    x, w = randn(1, C, S, S).fill_(float("nan")), randn(C, C, 1, 1)
    with only_ours():
        assert functional.conv2d(x, w, activation=activation).isnan().all()


def test_double_backward():
    def penalty(conv, x, w):
        (dx,) = torch.autograd.grad(conv(x, w).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), w)[0]

    x, w = randn(2, 4, 5, 5).requires_grad_(), randn(4, 4, 3, 3).requires_grad_()
    with only_ours():
        result = penalty(lambda x, w: functional.conv2d(x, w, activation="leaky_relu"), x, w)
    doubles = exact(x).requires_grad_(), exact(w).requires_grad_()
    assert_right(result, penalty(lambda x, w: F.leaky_relu(F.conv2d(x, w)), *doubles))


def test_transforms_and_compile():
    x, w = randn(3, 2, 4, 5, 5), randn(4, 4, 3, 3)

    def fused(x):
        return functional.conv2d(x, w, activation="silu")

    expected = F.silu(F.conv2d(exact(x).flatten(0, 1), exact(w))).unflatten(0, (3, 2))
    assert_right(torch.vmap(fused)(x), expected)
    assert_right(torch.compile(fused, backend="aot_eager", fullgraph=True)(x[0]), expected[0])


def test_float64_is_left_to_pytorch():
    x, w = (
        randn(2, 4, 5, 5, dtype=torch.float64, layout="last"),
        randn(4, 4, 3, 3, dtype=torch.float64),
    )
    with stridewise.trace() as trace:
        y = functional.conv2d(x, w, activation="gelu")
    assert "float64" in next(call.reason for call in trace.calls if call.family == "conv")
    assert y.stride(1) == 1
    torch.testing.assert_close(y, F.gelu(F.conv2d(x, w)))


def test_bad_arguments():
    x, w = randn(2, 4, 5, 5), randn(4, 4, 3, 3)
    with pytest.raises(
        ValueError, match="unknown activation 'tanh': choose one of relu, leaky_relu"
    ):
        functional.conv2d(x, w, activation="tanh")
    with pytest.raises(RuntimeError, match="must match the size"):
        functional.conv2d(x, w, residual=x)
    with pytest.raises(RuntimeError, match="to have 4 channels, but got 3"):
        functional.conv2d(x[:, :3], w)
    with pytest.raises(RuntimeError, match="not supported for strided"):
        functional.conv2d(x, w, stride=2, padding="same")
    with pytest.raises(RuntimeError, match="input to conv1d"):
        functional.conv1d(x, w)
    for weight, settings in ((w, {"stride": 1.5}), (w, {"alpha": "2"}), (None, {})):
        with pytest.raises(TypeError):
            functional.conv2d(x, weight, **settings)


def test_signatures():
    names = list(inspect.signature(functional.conv_transpose2d).parameters)
    assert names[3:8] == ["stride", "padding", "output_padding", "groups", "dilation"]
    assert names[8:] == ["residual", "alpha", "activation"]


@pytest.mark.parametrize("backend", ["triton", "vendor"])
@pytest.mark.parametrize(
    ("name", "x", "w", "padding", "settings"),
    [
        ("conv1d", (2, 8, 9), (8, 1, 4), [(3, 0)], {"groups": 8}),
        ("conv2d", (2, 24, 7, 6), (24, 24, 3, 3), [(0, 1), (0, 1)], {"stride": 2}),
        ("conv3d", (1, 8, 3, 4, 5), (4, 8, 3, 3, 3), [(2, 0), 1, (1, 4)], {}),
        ("conv_transpose1d", (2, 16, 9), (16, 24, 4), [(0, 2)], {"stride": 2}),
    ],
)
@pytest.mark.usefixtures("unchecked_when_interpreted")
def test_uneven_padding(name, x, w, padding, settings, backend):
    pads = [n for p in padding[::-1] for n in (p if isinstance(p, tuple) else (p, p))]

    def padded(x, w):
        if "transpose" in name:
            return F.pad(getattr(F, name)(x, w, **settings), [-n for n in pads])
        return getattr(F, name)(F.pad(x, pads), w, **settings)

    def ours(x, w):
        return getattr(stridewise.functional, name)(x, w, padding=padding, **settings)

    tensors = [randn(*shape, dtype=torch.float16, layout="last") for shape in (x, w)]
    grad = randn(*padded(*tensors).shape, dtype=torch.float16, layout="last")
    with stridewise.enabled(backend=backend), stridewise.trace() as trace:
        results = with_gradients(ours, tensors, grad)
    assert {call.backend for call in trace.calls} == {backend}
    assert {call.family for call in trace.calls} == {"conv"} or backend == "vendor"
    assert not any(call.copies for call in trace.calls) or backend == "vendor"
    answers = with_gradients(padded, map(exact, tensors), exact(grad))
    for result, answer in zip(results, answers, strict=True):
        if backend == "triton":
            assert_right(result, answer)
        torch.testing.assert_close(result.double(), answer, rtol=0.02, atol=0.05)


@pytest.mark.parametrize(
    ("padding", "words"),
    [
        ([(1, 2, 3)], "not \\(before, after\\)"),
        ([(-1, 0)], "out of range"),
        ([(1, 0)] * 2, "number"),
    ],
)
def test_bad_uneven_padding_says_why(padding, words):
    with pytest.raises(ValueError, match=words):
        stridewise.functional.conv1d(randn(1, 4, 9), randn(4, 4, 3), padding=padding)


def test_alpha_and_the_slope_may_be_numpy_scalars():
    x, w, activation = randn(1, 4, 5), randn(4, 4, 1), ("leaky_relu", numpy.float32(0.25))
    with only_ours():
        y = functional.conv1d(x, w, residual=x, alpha=numpy.int64(2), activation=activation)
    assert_right(y, F.leaky_relu(F.conv1d(exact(x), exact(w)) + 2 * exact(x), 0.25))


@pytest.mark.parametrize(
    "activation", [("relu", 0.2), ("leaky_relu",), ("leaky_relu", "0.2"), ("leaky_relu", 1e39)]
)
def test_a_bad_slope_is_named(activation):
    with pytest.raises(ValueError, match="a slope within float32"):
        functional.conv1d(randn(1, 4, 5), randn(4, 4, 1), activation=activation)
