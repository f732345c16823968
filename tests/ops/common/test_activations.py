"""Every activation of the table, on the device and on the host, against PyTorch's own."""

from functools import partial
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from conv_helpers import case, with_epilogue
from helpers import DEVICE, check_training, handle, only_ours, poisoned, randn

from stridewise import functional
from stridewise.ops.common.activations import ACTIVATIONS, fuses_in_training
from stridewise.ops.common.epilogue import LEAKY_SLOPE, Epilogue
from stridewise.ops.conv.family import family
from stridewise.ops.conv.reference import make_trial

SLOPES = (0.2, 0, -0.5)
# The keys are what `functional` takes as `activation`.
STOCK = {
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "relu6": F.relu6,
    "elu": F.elu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    **{("leaky_relu", slope): partial(F.leaky_relu, negative_slope=slope) for slope in SLOPES},
}
every_activation = pytest.mark.parametrize(
    "activation", STOCK, ids=lambda key: key if isinstance(key, str) else f"slope={key[1]}"
)


def name_and_slope(activation):
    return (activation, LEAKY_SLOPE) if isinstance(activation, str) else activation


def special_values():
    """A [16, 8] matrix. It holds each kink and its neighbours, both sides of the end of ELU's
    series, and values at which fp32's `exp` or the cube in tanh GELU overflows."""
    kinks = torch.tensor([0.5, 3.0, 6.0])
    beside = [kinks.nextafter(torch.tensor(limit)) for limit in (0.0, inf)]
    far = torch.tensor([0, 1e-30, 1e-8, 1e-4, 1e-2, 10, 20, 88, 89, 200, 1e4, 1e15, inf, nan])
    sizes = torch.cat([kinks, *beside, far, torch.linspace(0.05, 7, 41)])
    return torch.cat([sizes, -sizes]).view(16, 8).to(DEVICE)


def stock_in_float64(activation, x, grad):
    """The output and the input's gradient. The input has gaps, which keeps PyTorch from its
    vectorised CPU kernels: at a NaN, some of their gradients differ from those of its GPU kernels.
    """
    spaced = torch.stack([x, x], -1).double().requires_grad_()
    y = STOCK[activation](spaced[..., 0])
    return y.detach(), torch.autograd.grad(y, spaced, grad.double())[0][..., 0]


def assert_close(result, expected, x, slack):
    """Each element within 1e-5 of itself, apart from `slack`, and NaN just where it is expected."""
    allowed = 1e-5 * expected.abs() + slack
    right = ((result - expected).abs() <= allowed) & expected.isfinite()
    right |= (result == expected) | (result.isnan() & expected.isnan())
    assert right.all(), f"at {x[~right]}: {result[~right]}, not {expected[~right]}"


def through_conv(values, activation):
    residual = values.view(1, 4, 4, 8).permute(0, 3, 1, 2)
    x, w = torch.zeros_like(residual), randn(8, 8, 3, 3)
    y = functional.conv2d(x, w, padding=1, residual=residual, activation=activation)
    return y.permute(0, 2, 3, 1).reshape(values.shape)


def through_linear(values, activation):
    x = torch.zeros_like(values)
    return functional.linear(x, randn(8, 8), residual=values, activation=activation)


def through_norm(values, activation):
    """With running statistics, a NaN stays in its own element."""
    mean, variance = values.new_zeros(8), values.new_ones(8)
    x = torch.zeros_like(values)
    return functional.batch_norm(x, mean, variance, residual=values, activation=activation)


def test_the_whole_table_is_tested():
    assert {name_and_slope(activation)[0] for activation in STOCK} == set(ACTIVATIONS)


@every_activation
@pytest.mark.parametrize("through", [through_conv, through_linear, through_norm])
def test_forward_at_special_values(through, activation):
    """The operator's own result is zero, so the activation sees exactly the residual."""
    x = special_values()
    with only_ours() as trace, poisoned():
        y = through(x, activation)
    assert len(trace.calls) == 1
    # In GELU's negative tail, 1 + erf cancels in fp32, as it does in stock.
    slack = 2e-7 * x.abs().clamp(max=6) * (x < -1)
    assert_close(y, stock_in_float64(activation, x, x)[0], x, slack)


@every_activation
def test_backward_at_special_values(activation):
    x, grad = special_values().requires_grad_(), randn(16, 8)
    with only_ours() as trace, poisoned():
        (result,) = torch.autograd.grad(through_norm(x, activation), x, grad)
    assert [call.op.endswith("backward") for call in trace.calls] == [False, True]
    expected = stock_in_float64(activation, x.detach(), grad)[1]
    assert_close(result, expected, x, 2e-6 * grad.abs())


@every_activation
def test_training_through_a_norm(activation):
    def ours(x, weight, bias, residual):
        options = {"residual": residual, "alpha": 3.0, "activation": activation}
        return functional.layer_norm(x, [24], weight, bias, **options)

    def stock(x, weight, bias, residual):
        return STOCK[activation](F.layer_norm(x, [24], weight, bias) + 3 * residual)

    check_training(ours, [randn(5, 24), randn(24), randn(24), randn(5, 24)], randn(5, 24), stock)


def test_a_kernel_refuses_an_unknown_activation():
    plain = case((1, 8, 4, 4), (8, 8, 3, 3)).problem("last", "fwd", "fp16")
    trial = make_trial(with_epilogue(plain, None), handle().device)
    problem = with_epilogue(plain, "swish")
    candidate = family.candidates(problem, handle().arch)[0]
    recipe = family.build(problem, handle().arch, candidate)
    with pytest.raises(Exception, match="unknown activation"):
        handle().bind(candidate, recipe).run(trial.addresses)


def test_a_slope_is_a_run_time_float():
    """An integer would compile a variant of its own, which takes it as an integer."""
    slope = Epilogue(activation="leaky_relu", slope=0).fused.slope
    assert (type(slope), slope) == (float, 0)
    assert Epilogue(activation="relu", slope=0.2).fused.slope is None


@every_activation
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_table_agrees_with_autograd(activation, dtype, create_graph):
    """In fp16 too, where a formula written out in that type would overflow and lose digits."""
    name, slope = name_and_slope(activation)
    row, x = ACTIVATIONS[name], special_values().to(dtype).requires_grad_()
    grad, y = randn(16, 8, dtype=dtype), STOCK[activation](x)
    (expected,) = torch.autograd.grad(y, x, grad, create_graph=create_graph)
    check = partial(torch.testing.assert_close, equal_nan=True)
    check(row.forward(x, slope), y)
    with torch.set_grad_enabled(create_graph):
        check(row.backward(grad, x, slope), expected)
    if fuses_in_training(name, slope):
        check(row.from_output(grad, y, slope), expected)


@every_activation
def test_the_tables_backward_can_be_differentiated(activation):
    name, slope = name_and_slope(activation)
    x = torch.linspace(-7, 7, 12, dtype=torch.float64, requires_grad=True)  # misses every kink
    inputs = (torch.randn_like(x).requires_grad_(), x, slope)
    assert torch.autograd.gradcheck(ACTIVATIONS[name].backward, inputs)
    assert torch.autograd.gradgradcheck(ACTIVATIONS[name].backward, inputs)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_table_lists_every_kink(name):
    row, x = ACTIVATIONS[name], torch.arange(-16, 17, dtype=torch.float64) / 2
    below, above = (row.backward(torch.ones_like(x), x + step, 0.2) for step in (-1e-9, 1e-9))
    assert x[(above - below).abs() > 1e-6].tolist() == list(row.kinks)
