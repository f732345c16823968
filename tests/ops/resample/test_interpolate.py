"""Linear and cubic interpolation."""

import pytest
import torch
import torch.nn.functional as F
from contract_helpers import check_double_backward, check_stocks_error
from helpers import (
    DEVICE,
    DTYPES,
    any_view,
    check_training,
    only_ours,
    randn,
    sized,
    with_gradients,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import stridewise
from stridewise.core.view import dense_strides
from stridewise.ops.resample.operator import RANKS, aten_name

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")

C, W = sized(8, 72), sized(6, 50)


def resize(mode, size=None, scale=None, align_corners=False):
    """`F.interpolate` would avoid some of these ops while PyTorch is set to be deterministic."""
    return lambda x: getattr(torch.ops.aten, aten_name(mode)).vec(x, size, align_corners, scale)


OPS = {
    "linear": ((2, C, W), resize("linear", scale=[3.0])),
    "bilinear, doubling": ((2, C, 3, W), resize("bilinear", scale=[2.0, 2.0])),
    "bilinear by a fraction": ((2, C, 5, W), resize("bilinear", scale=[1.7, 0.45])),
    "bilinear, corners": ((2, C, 3, W), resize("bilinear", [7, 2 * W], None, True)),
    "bilinear, eightfold": ((1, 3, 3, 5), resize("bilinear", [24, 40])),
    "bilinear from one pixel": ((2, C, 1, 1), resize("bilinear", [9, 30])),
    "bilinear to one pixel": ((2, C, 4, W), resize("bilinear", [1, 1], None, True)),
    "bilinear, one axis": ((2, C, 3, W), resize("bilinear", [6, W])),
    "trilinear": ((1, C, 2, 3, W), resize("trilinear", scale=[2.0, 2.0, 2.0])),
    "trilinear, ninefold": ((1, 2, 2, 3, 2), resize("trilinear", [18, 27, 19])),
    "bicubic": ((2, 3, 4, W), resize("bicubic", scale=[4.0, 4.0])),
    "bicubic, shrinking": ((2, C, 9, W), resize("bicubic", [4, 5], None, True)),
}


@pytest.mark.parametrize("layout", ["first", "last", "sliced last"])
@pytest.mark.parametrize("name", OPS)
def test_values_and_stocks_strides(name, layout):
    shape, function = OPS[name]
    x = randn(*shape, dtype=DTYPES[len(name) % 3], layout=layout)
    grad = randn(*function(x).shape, dtype=x.dtype, layout=layout)
    results, _ = check_training(function, [x], grad)
    stock = with_gradients(function, [x], grad)
    assert [t.stride() for t in results] == [t.stride() for t in stock]


@pytest.mark.parametrize("name", ["linear", "trilinear", "bicubic"])
def test_channels_last_is_kept(name):
    shape, function = OPS[name]
    x = randn(*shape, dtype=torch.bfloat16, layout="last")
    results, _ = check_training(
        function, [x], randn(*function(x).shape, dtype=x.dtype), keep_channels_last=True
    )
    assert [t.stride() for t in results] == [dense_strides(t.shape, True) for t in results]


@settings(max_examples=sized(15, 40), derandomize=True, deadline=None, database=None)
@given(
    st.integers(1, 300),
    st.integers(1, 700),
    st.sampled_from(["bilinear", "bicubic"]),
    st.booleans(),
)
def test_the_gradient_reads_every_output_at_any_ratio(inputs, outputs, mode, align_corners):
    function = resize(mode, [1, outputs], None, align_corners)
    check_training(function, [randn(1, 1, 1, inputs)], randn(1, 1, 1, outputs))


@settings(max_examples=sized(30, 20), derandomize=True, deadline=None, database=None)
@given(st.data(), st.sampled_from(list(RANKS)), st.booleans(), st.booleans())
def test_any_interpolation(data, mode, align_corners, keep):
    shape = [data.draw(st.sampled_from([1, 2, 3, 8])) for _ in range(2 + RANKS[mode])]
    sizes = [data.draw(st.sampled_from([1, 2, 3, 8, 17])) for _ in shape[2:]]
    function = resize(mode, sizes, None, align_corners)
    x = any_view(data, shape, data.draw(st.sampled_from(DTYPES)))
    grad = any_view(data, function(x).shape, x.dtype)
    check_training(function, [x], grad, keep_channels_last=keep)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_an_infinity_reaches_only_what_reads_it(mode):
    x, grad = randn(1, 2, 9, 11), randn(1, 2, 20, 26)
    x[..., 4, 5] = grad[..., 9, 12] = torch.inf
    function = resize(mode, [20, 26])
    with only_ours():
        results = with_gradients(function, [x], grad)
    for ours, stock in zip(results, with_gradients(function, [x], grad), strict=True):
        assert torch.equal(ours.isfinite(), stock.isfinite())


def test_a_16_bit_gradient_is_summed_in_fp32_however_small_the_tensor():
    x = randn(1, 1, 2, 2, dtype=torch.bfloat16)
    grad = torch.ones(1, 1, 64, 64, device=DEVICE)
    with stridewise.enabled():
        _, dx = with_gradients(lambda x: F.interpolate(x, 64, mode="bilinear"), [x], grad)
    assert (dx == 1024).all()


def test_double_backward_with_the_mode_on():
    shape, function = OPS["bicubic"]
    check_double_backward(function, randn(*shape, layout="last"))


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(
    "function",
    [resize("bilinear", [0, 3]), resize("bicubic", [3]), resize("linear", [3]), resize("bilinear")],
)
def test_invalid_arguments_raise_stocks_error(function, keep):
    x = randn(2, 3, 4, 4, layout="last")
    check_stocks_error(lambda: function(x), keep_channels_last=keep)
