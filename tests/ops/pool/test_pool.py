"""Pooling: values, indices, layouts, and what goes to stock."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from contract_helpers import check_stocks_error
from helpers import (
    DEVICE,
    DTYPES,
    ON_GPU,
    any_view,
    assert_right,
    check_training,
    exact,
    only_ours,
    poisoned,
    randn,
    sized,
    with_gradients,
)
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import stridewise
from stridewise.core.view import dense_strides
from stridewise.ops.pool.operator import POOL

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")

C, W = sized(8, 72), sized(9, 101)


def pool(name, *settings, **options):
    return lambda x: getattr(F, name)(x, *settings, **options)


OPS = {
    "max 1-D": ((2, C, W), pool("max_pool1d", 3, 2, 1)),
    "max stem": ((2, C, 6, W), pool("max_pool2d", 3, 2, 1)),
    "max dilated": ((2, C, 7, W), pool("max_pool2d", (2, 3), (1, 2), 1, (3, 2), ceil_mode=True)),
    "max strided alone": ((2, C, 5, W), pool("max_pool2d", 1, 2)),
    "max wide": ((1, C, 8, W), pool("max_pool2d", 7, 3, 3)),
    "max 3-D": ((1, C, 4, 3, W), pool("max_pool3d", 2, ceil_mode=True)),
    "max with no batch": ((C, 5, W), pool("max_pool2d", 2)),
    "avg 1-D": ((2, C, 3 * W), pool("avg_pool1d", 20, 3, 4)),
    "avg padded": ((2, C, 4, W), pool("avg_pool2d", 3, 1, 1)),
    "avg without padding": ((2, C, 6, W), pool("avg_pool2d", 3, 2, 1, True, False)),
    "avg past the padding": ((2, C, 6, W + 1), pool("avg_pool2d", 3, 2, 1, True)),
    "avg by a divisor": ((2, C, 6, W), pool("avg_pool2d", 4, 2, 2, divisor_override=-3)),
    "avg 3-D": ((1, C, 4, 5, W), pool("avg_pool3d", (2, 3, 4), 2, 1)),
    "adaptive avg": ((2, C, 13, W), pool("adaptive_avg_pool2d", (3, 2))),
    "adaptive avg, growing": ((2, C, 2, W), pool("adaptive_avg_pool2d", (7, 2 * W))),
    "adaptive avg 3-D": ((1, C, 5, 4, W), pool("adaptive_avg_pool3d", (2, 2, 4))),
    "adaptive max": ((2, C, 7, W), pool("adaptive_max_pool2d", (3, 2))),
    "adaptive max 3-D": ((1, C, 3, 4, W), pool("adaptive_max_pool3d", (4, 1, 2))),
}


def on_cpu(function):
    """Stock's channels-last gradient of a padded average is wrong on a GPU."""
    return lambda x: function(x.cpu()).to(DEVICE)


@pytest.mark.parametrize("layout", ["first", "last", "sliced last"])
@pytest.mark.parametrize("name", OPS)
def test_values_and_stocks_strides(name, layout):
    shape, function = OPS[name]
    x = randn(*shape, dtype=DTYPES[len(name) % 3], layout=layout)
    grad = randn(*function(x.float()).shape, dtype=x.dtype, layout=layout)
    results, _ = check_training(function, [x], grad, on_cpu(function))
    if ON_GPU or "3-D" not in name:  # in 3-D, the CPU has other layouts
        stock = with_gradients(
            function, [x.float() if x.is_cpu and "sl" not in layout else x], grad
        )
        assert [t.stride() for t in results] == [t.stride() for t in stock]


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    "name", [name for name in OPS if name.startswith("max") and "no" not in name]
)
def test_a_maximum_with_no_gradient_writes_no_indices(name, layout, monkeypatch):
    shape, function = OPS[name]
    x, describe, problems = randn(*shape, dtype=torch.half, layout=layout), POOL.describe, []
    x[..., 1], x[..., 4] = torch.nan, -torch.inf

    def spy(*arguments):
        problems.append((call := describe(*arguments)).tasks[0].problem)
        return call

    monkeypatch.setattr(POOL, "describe", spy)
    with only_ours(), poisoned():
        y = function(x)
    assert {problem.indices for problem in problems} == {None}
    expected = function(x.requires_grad_())
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)
    assert y.stride() == expected.stride()


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    "function",
    [
        pool("max_pool2d", 3, 2, 1, return_indices=True),
        pool("max_pool2d", 2, 1, 1, 2, return_indices=True),
        pool("max_pool2d", (3, 20), 2, 1, return_indices=True),
        pool("adaptive_max_pool2d", (2, 5), return_indices=True),
    ],
)
def test_ties_nans_and_minus_infinity_have_stocks_indices(function, layout):
    x = randn(2, 8, 7, 24, layout=layout).round_()
    x[:, 1], x[:, 2, ::2, ::5] = -torch.inf, torch.nan
    with only_ours(), poisoned():
        ours = function(x)
    stock = [t.to(DEVICE) for t in function(x.cpu().contiguous())]
    torch.testing.assert_close(ours, stock, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["avg without padding", "adaptive avg", "max stem"])
def test_an_infinity_reaches_only_the_windows_that_hold_it(name):
    shape, function = OPS[name]
    x = randn(*shape)
    grad = randn(*function(x).shape)
    x[..., 2, 3] = grad[..., 1, 1] = torch.inf
    check_training(function, [x], grad, on_cpu(function))


@pytest.mark.parametrize("dtype", DTYPES)
def test_ones_average_to_one(dtype):
    x = torch.ones(1, 2, 30, 41, dtype=dtype, device=DEVICE)
    with only_ours():
        results = [F.avg_pool2d(x, n, 3, 1, count_include_pad=False) for n in (3, 7, 23)]
        results += [F.adaptive_avg_pool2d(x, size) for size in ((7, 11), (2, 1))]
    assert all((y == 1).all() for y in results)


@settings(max_examples=sized(40, 20), derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_pooling(data):
    def each(*values):
        return [data.draw(st.sampled_from(values)) for _ in range(rank)]

    rank, kind = data.draw(st.integers(1, 3)), data.draw(st.sampled_from(["max", "avg"]))
    shape = [data.draw(st.sampled_from(n)) for n in ([1, 2], [1, 3, 8])] + each(1, 2, 5, 8, 13)
    if data.draw(st.booleans()):
        sizes = each(1, 2, 3, 9)
        assume(max(sizes) > 1)
        function = pool(f"adaptive_{kind}_pool{rank}d", sizes)
    else:
        size, flag = (
            [min(pair) for pair in zip(each(1, 2, 3, 5), shape[2:], strict=True)],
            st.booleans(),
        )
        padding = [data.draw(st.integers(0, n // 2)) for n in size]
        options = {} if kind == "max" else {"count_include_pad": data.draw(flag)}
        function = partial(
            pool, f"{kind}_pool{rank}d", size, each(1, 2, 3), padding, ceil_mode=data.draw(flag)
        )(**options)
    x = any_view(data, shape, data.draw(st.sampled_from(DTYPES)))
    grad = any_view(data, function(x.float()).shape, x.dtype)
    check_training(
        function, [x], grad, on_cpu(function), keep_channels_last=data.draw(st.booleans())
    )


@pytest.mark.parametrize(
    "name", ["max 1-D", "max 3-D", "avg padded", "avg 3-D", "adaptive avg 3-D", "adaptive max 3-D"]
)
def test_channels_last_is_kept(name):
    shape, function = OPS[name]
    x = randn(*shape, dtype=torch.bfloat16, layout="last")
    grad = randn(*function(x.float()).shape, dtype=x.dtype)
    results, _ = check_training(function, [x], grad, on_cpu(function), keep_channels_last=True)
    assert [t.stride() for t in results] == [dense_strides(t.shape, True) for t in results]


@pytest.mark.parametrize("op", ["avg_pool3d", "adaptive_max_pool3d"])
def test_stock_can_take_the_gradient_of_a_kept_pooling(op):
    x = randn(2, 8, 4, 4, 4, layout="last").requires_grad_()
    with stridewise.enabled(keep_channels_last=True):
        y = getattr(F, op)(x, 2)
    answer = getattr(F, op)(leaf := exact(x).detach().contiguous().requires_grad_(), 2)
    grad = randn(*y.shape)
    assert y.stride(1) == 1
    assert_right(*torch.autograd.grad(y, x, grad), *torch.autograd.grad(answer, leaf, exact(grad)))


def test_the_copy_of_kept_indices_is_traced():
    x = randn(2, 8, 4, 4, 4, layout="last").requires_grad_()
    with stridewise.enabled(keep_channels_last=True):
        y = F.adaptive_max_pool3d(x, 2)
    with stridewise.trace() as trace:
        y.sum().backward()
    assert sum(call.copies for call in trace.calls) == 1


def test_a_transform_or_a_tracer_sees_stocks_strides_in_both_passes():
    def flat_gradient(x):
        y = F.avg_pool3d(x := x.detach().requires_grad_(), 2)
        return torch.autograd.grad(y.sum(), x)[0].movedim(1, -1).reshape(-1)

    x = randn(2, 8, 4, 4, 4, layout="last")
    with stridewise.enabled(keep_channels_last=True):
        transformed = torch.func.grad(lambda x: F.avg_pool3d(x, 2).view(2, -1).sum())(x)
        replayed = make_fx(flat_gradient)(x)(x)
    assert (transformed == 1 / 8).all()
    assert (replayed == 1 / 8).all()


@pytest.mark.parametrize("op", ["avg_pool3d", "adaptive_max_pool3d"])
def test_a_traced_graph_gets_stocks_strides(op):
    x = randn(2, 8, 4, 4, 4, layout="last")
    with stridewise.enabled(keep_channels_last=True):
        for _ in range(2):
            kept, traced = getattr(F, op)(x, 2), getattr(torch.ops.aten, op)(x, [2, 2, 2])
            traced = traced[0] if "max" in op else traced
            assert (kept.stride(1), traced.is_contiguous()) == (1, True)
            assert_right(kept, exact(traced))


@pytest.mark.parametrize(
    "function",
    [
        pool("max_pool3d", (1, 3, 3), 2),
        pool("adaptive_avg_pool3d", (1, 3, 2)),
        pool("avg_pool3d", (1, 3, 3), 2),
        pool("adaptive_max_pool3d", (1, 3, 2)),
    ],
)
def test_one_frame_keeps_its_layout_and_can_be_differentiated_twice(function):
    def second(x):
        y = function(x := x.detach().requires_grad_())
        (first,) = torch.autograd.grad(y.pow(3).sum(), x, create_graph=True)
        return y, torch.autograd.grad(first.square().sum(), x)[0]

    x = randn(2, 8, 5, 6, layout="last").as_strided((2, 8, 1, 5, 6), (240, 1, 1, 48, 8))
    with stridewise.enabled(keep_channels_last=True):
        results = second(x)
    assert results[0].stride(1) == 1
    for result, answer in zip(results, second(exact(x)), strict=True):
        assert_right(result, answer)


@pytest.mark.parametrize(
    "function",
    [
        pool("max_pool2d", 0),
        pool("max_pool2d", 2, 1, 2),
        pool("max_pool2d", 5),
        pool("max_pool2d", (2, 2, 2)),
        pool("max_pool2d", 2, 1, 0, 0),
        pool("max_pool1d", 2),
        pool("avg_pool2d", 2, 0),
        pool("avg_pool2d", 2, divisor_override=0),
        pool("avg_pool3d", 5, 1, 2),
        pool("adaptive_max_pool2d", (2, -1)),
    ],
)
def test_invalid_arguments_raise_stocks_error(function):
    x = randn(2, 3, 4, 4)
    check_stocks_error(lambda: function(x), backend="triton")
