"""Reductions and softmax through PyTorch's own functions, against float64."""

from math import inf, nan

import pytest
import torch
from helpers import DEVICE, DTYPES, any_view, assert_right, exact, only_ours, poisoned, randn, sized
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import stridewise
from stridewise.ops.reduce import policy

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")


def norm(order):
    return lambda x, dim: torch.linalg.vector_norm(x, order, dim)


ONE_DIMENSION = {name: getattr(torch, name) for name in ("max", "min", "argmax", "argmin")}
ONE_DIMENSION |= {"softmax": torch.softmax, "log_softmax": torch.log_softmax}
ANY_DIMENSIONS = {
    name: getattr(torch, name)
    for name in ("sum", "mean", "amax", "amin", "var", "std", "var_mean", "std_mean", "logsumexp")
}
ANY_DIMENSIONS |= {f"norm {p}": norm(p) for p in (0, 1, 2, 3.5, -1, inf, -inf)}
OPS = ONE_DIMENSION | ANY_DIMENSIONS
LONG = sized(1100, 70_001)


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple) else (results,)


def check(function, x, *arguments, special=False):
    stock, answers = (as_tuple(function(t, *arguments)) for t in (x, exact(x)))
    with only_ours() as trace, poisoned():
        results = as_tuple(function(x, *arguments))
    for result, theirs, answer in zip(results, stock, answers, strict=True):
        assert (result.dtype, result.stride()) == (theirs.dtype, theirs.stride())
        if special:
            torch.testing.assert_close(result, answer.to(result.dtype), equal_nan=True)
        else:
            assert_right(result, answer)
    return trace.calls[0].solver


@pytest.mark.parametrize("name", OPS)
def test_every_op_in_every_form(name, form):
    length = sized(70, 1000) if form == "persistent" else LONG
    dtype = DTYPES[len(name) % 3] if name[:4] != "norm" else torch.float32
    assert check(OPS[name], randn(3, length, dtype=dtype), 1) == form
    assert check(OPS[name], randn(length // 4, 16, dtype=dtype), 0) == form


@pytest.mark.parametrize("name", ["sum", "max", "var_mean", "softmax"])
@pytest.mark.parametrize("layout", ["last", "sliced first", "unaligned last", "expanded"])
def test_any_strides_are_read_in_place(name, layout):
    for dim in (1, 3):
        check(OPS[name], randn(3, 24, 5, 16, dtype=torch.bfloat16, layout=layout), dim)


@settings(
    max_examples=sized(25, 12),
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.data())
def test_any_reduction(form, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 13]), min_size=1, max_size=4))
    x = any_view(data, shape, data.draw(st.sampled_from(DTYPES)))
    dims = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    # Hypothesis always tries the first name, and softmax can be split at any size.
    name = data.draw(st.sampled_from(["softmax", "sum", "amin", "logsumexp", "norm 2", "argmax"]))
    check(OPS[name], x, dims[0] if name in ONE_DIMENSION else dims)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "argmax", "argmin", "var", "std"])
def test_over_everything(name, form):
    rows = 23 if form == "persistent" else sized(23, 400)
    x = randn(rows, 50).round().t()  # ties; and an index counts in the logical order
    check(getattr(torch, name), x)


@pytest.mark.parametrize("name", ["sum", "amin", "logsumexp", "softmax"])
def test_what_lies_beside_an_unaligned_row_stays_out(name, form):
    x = randn(5, sized(2101, 20_001) if form == "split" else 2101, dtype=torch.bfloat16)
    x[1::2] = nan
    check(OPS[name], x[::2] if name != "softmax" else x, 1, special=True)


def test_keepdim_dtype_and_correction():
    x = randn(2, 8, 3, 5, dtype=torch.float16, layout="last")
    check(lambda t: t.mean((2, -1), keepdim=True), x)
    check(lambda t: t.argmax(keepdim=True), x)
    check(lambda t: torch.var_mean(t, (0, 2), correction=2.5, keepdim=True), x)
    with only_ours():
        wide = (1000 * x.abs()).sum(dtype=torch.float32), x.softmax(1, dtype=torch.float32)
    assert {t.dtype for t in wide} == {torch.float32}
    assert_right(wide[0], exact(1000 * x.abs()).sum())
    assert_right(wide[1], exact(x).softmax(1))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_backward(name, dim, form):
    shape = [sized(300, 1000 if form == "persistent" else 40_000), 8][:: 1 - 2 * dim]
    y, backward = OPS[name](randn(*shape), dim), getattr(torch.ops.aten, f"_{name}_backward_data")
    one_row = randn(*shape).narrow(1 - dim, 0, 1)
    for grad in (randn(*shape), randn(*shape[::-1]).t(), one_row.expand(shape)):
        with only_ours(), poisoned():
            result = backward(grad, y, dim, y.dtype)
        assert result.is_contiguous()
        assert_right(result, backward(exact(grad), exact(y), dim, torch.float64))


def rows_of_special_values(form):
    length = sized(70, 1000) if form == "persistent" else LONG
    x = randn(8, length)
    x[0, [length // 2, 5, length - 1]] = nan
    x[1], x[2], x[3, : length - 2] = -inf, inf, -inf
    x[4, [length - 3, length // 2 + 1]], x[4, [length - 2, 40]] = 9, -9
    x[5, 7], x[6, 3], x[6, length - 1], x[7] = inf, inf, nan, 0
    return x


@pytest.mark.parametrize(
    "name", [*ONE_DIMENSION, "sum", "amax", "amin", "var", "logsumexp", "norm 0", "norm inf"]
)
def test_nan_infinity_and_ties(name, form):
    x = rows_of_special_values(form)
    # The interpreter's card is so small that it splits no more than four rows.
    for t, dim in ((x[:4], 1), (x[4:], 1), (x.t().contiguous(), 0)):
        if name == "sum":
            t = t.round()  # so that the order of the terms does not matter
        check(OPS[name], t, dim, special=True)


def test_the_first_nan_wins():
    x = torch.tensor([nan, 6.0, 8.0], device=DEVICE)
    with only_ours():
        assert (x.argmax().item(), x.max().isnan().item()) == (0, True)


@pytest.mark.parametrize("dim", [0, 1])
def test_variance_is_hard_to_upset(dim, form):
    x = randn(4, sized(256, 1000) if form == "persistent" else sized(3000, 1_000_003)) / 10
    x[0] += 1e4
    x[1], x[2, 0], x[3, -1] = 12345.678, 1e4, -1e4
    x = x if dim else x.t().contiguous()
    with only_ours():
        variance, mean = torch.var_mean(x, dim)
    assert (variance[1].item(), mean[1].item()) == (0, x.max().item())
    answers = torch.var_mean(exact(x), dim)
    torch.testing.assert_close((variance.double(), mean.double()), answers, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("value", [1e25, 1e37, torch.finfo(torch.float32).min])
def test_huge_constant_input(value, form):
    x = torch.full((2, 100 if form == "persistent" else LONG), value, device=DEVICE)
    with only_ours():
        variance, mean = torch.var_mean(x, 1)
    assert (variance.tolist(), mean.tolist()) == ([0, 0], x[:, 0].tolist())


@pytest.mark.parametrize("order", [3, -1])
def test_any_order_of_norm_is_accurate_at_any_scale(order):
    x = randn(2, 500) * torch.tensor([[1e-6], [1e4]], device=DEVICE)
    with only_ours():
        result = norm(order)(x, 1)
    torch.testing.assert_close(result.double(), norm(order)(exact(x), 1), rtol=5e-7, atol=0)


def test_the_norm_of_one_element_is_its_magnitude():
    x = torch.tensor([[1e30], [-1e-30], [3.0]], device=DEVICE)
    with only_ours():
        assert torch.equal(norm(2)(x, 1), x.abs()[:, 0])


def test_the_mean_of_ones_is_one():
    with only_ours():
        assert all(torch.ones(n, device=DEVICE).mean() == 1 for n in (3, 41, 47, 55))


def test_same_call_gives_the_same_bits(form):
    x = randn(1000 if form == "persistent" else LONG, 4)
    with only_ours():
        assert torch.equal(x.sum(0), x.sum(0))


def outcome(function, x):
    try:
        return [t.nan_to_num(-7).tolist() for t in as_tuple(function(x))]
    except (RuntimeError, IndexError) as error:
        return type(error), str(error)


NOT_OURS = {
    "empty sum": lambda x: x[:0].sum(0),
    "empty mean": lambda x: x[:0].mean(0),
    "empty maximum": lambda x: x[:0].amax(0),
    "empty softmax": lambda x: x[:0].softmax(1),
    "no dimensions": lambda x: x[0, 0].sum(),
    "dimension out of range": lambda x: x.sum(2),
    "dimension twice": lambda x: x.amax((0, -2)),
    "no degrees of freedom": lambda x: x[:1].var(0),
    "integers": lambda x: x.long().sum(),
    "float64": lambda x: x.double().softmax(0),
    "narrowed": lambda x: x.sum(dtype=torch.float16),
}


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("name", NOT_OURS)
def test_stock_answers_what_we_do_not_take(name):
    x = randn(3, 4)
    expected = outcome(NOT_OURS[name], x)
    with stridewise.enabled(backend="triton"), stridewise.trace() as trace:
        assert outcome(NOT_OURS[name], x) == expected
    assert trace.calls[0].reason


@pytest.mark.gpu
def test_auto_leaves_a_small_reduction_alone():
    with stridewise.enabled(), stridewise.trace() as trace:
        randn(3, 4).var(1)
    assert [call.reason for call in trace.calls] == [policy.TOO_SMALL]


MACHINERY = {
    "backward": lambda x: torch.autograd.grad(x.requires_grad_().std(1).logsumexp(0), x)[0],
    "vmap": lambda x: torch.vmap(torch.func.grad(lambda row: row.log_softmax(0).amax()))(x),
    "forward mode": lambda x: torch.func.jvp(lambda t: t.softmax(1), (x,), (x.cos(),))[1],
    "compile": lambda x: torch.compile(torch.var, backend="aot_eager", fullgraph=True)(x, 1),
}


@pytest.mark.parametrize("name", MACHINERY)
def test_pytorchs_machinery(name):
    x = randn(5, 9)
    with stridewise.enabled(backend="triton"), stridewise.trace() as trace:
        result = MACHINERY[name](x.clone())
    assert "triton" in {call.backend for call in trace.calls}
    assert_right(result, MACHINERY[name](exact(x)))
