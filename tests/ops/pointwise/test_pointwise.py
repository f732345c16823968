"""Elementwise ops on strided operands: stock's bits, strides and errors."""

import operator
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, DTYPES, ON_GPU, any_view, assert_right, exact, poisoned, randn, sized
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import stridewise
from stridewise.core.view import make_view
from stridewise.ops.families import family_named
from stridewise.ops.pointwise.problem import Problem
from stridewise.ops.pointwise.strides import result_strides
from stridewise.runtime.native import core, memos

pytestmark = [
    pytest.mark.executor("native"),
    pytest.mark.usefixtures("unchecked_when_interpreted", "open_gate"),
]

C, W = sized(8, 72), sized(8, 104)
BITS = {2: torch.int16, 4: torch.int32}
SIZES = st.sampled_from([1, 2, 3, 8, 16])


def ours(function, *tensors):
    """The result, and the trace."""
    with stridewise.enabled(backend="triton"), stridewise.trace() as trace:
        return function(*tensors), trace


def taken(function, *tensors):
    with poisoned(False):
        result, trace = ours(function, *tensors)
    assert "triton" in [call.backend for call in trace.calls if call.family == "pointwise"], trace
    return result


def assert_same_bits(result, expected):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    bits = BITS[result.itemsize]
    assert ((result.view(bits) == expected.view(bits)) | (result.isnan() & expected.isnan())).all()


def twin(x):
    """A copy with the same strides, and the same memory around it."""
    memory = x.new_empty(0).set_(x.untyped_storage()).clone()
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())


def awkward(x):
    """Plants zeros of both signs, infinities, a NaN and a subnormal."""
    values = [0.0, -0.0, torch.inf, -torch.inf, torch.nan, torch.finfo(x.dtype).tiny / 4]
    for value in values:
        x[torch.rand(x.shape, device=DEVICE) < 0.03] = value
    return x


PAIRS = {
    "channels": ((2, C, 3, W), "first", (C, 1, 1), "first"),
    "pixels": ((2, C, 3, W), "last", (2, 1, 3, W), "first"),
    "odd rows": ((2, C, 7, 7), "first", (2, C, 1, 1), "first"),
    "layouts": ((2, C, 3, W), "first", (2, C, 3, W), "last"),
    "three channels": ((2, 3, 5, 7), "last", (2, 3, 5, 7), "first"),
    "slices": ((2, C, 3, W), "sliced last", (2, C, 3, W), "unaligned last"),
    "one value": ((2, C, W), "first", (), "first"),
}


@pytest.mark.parametrize("op", ["add", "sub", "mul", "truediv"])
@pytest.mark.parametrize("pair", PAIRS)
def test_arithmetic_has_stocks_bits(pair, op):
    shape, layout, other_shape, other_layout = PAIRS[pair]
    dtype = DTYPES[(len(pair) + len(op)) % 3]
    x = awkward(randn(*shape, dtype=dtype, layout=layout))
    y = randn(*other_shape, dtype=dtype, layout=other_layout)
    y = awkward(y) if y.dim() else y
    function, in_place = getattr(operator, op), getattr(operator, f"i{op}")
    result, expected = taken(function, x, y), function(x, y)
    assert_same_bits(result, expected)
    assert result.stride() == expected.stride()
    target = twin(x)
    assert taken(in_place, target, y) is target
    assert_same_bits(target, expected)


def test_the_check_of_a_division_never_divides_zero_by_zero():
    views = tuple(make_view(slot, "bf16", (1024, 1024), (1024, 1)) for slot in range(3))
    trial = family_named("pointwise").make_trial(Problem("div", views, "bf16"), torch.device("cpu"))
    assert trial.answers[0].exact.isfinite().all()


@pytest.mark.parametrize("second", DTYPES)
@pytest.mark.parametrize("first", DTYPES)
def test_dtypes_promote_and_round_as_in_stock(first, second):
    x, y = 300 * randn(2, C, W, dtype=first), randn(C, 1, dtype=second)
    assert_same_bits(taken(torch.mul, x, y), x * y)
    assert_same_bits(taken(torch.Tensor.add_, twin(x), y), twin(x).add_(y))
    assert_same_bits(taken(torch.mul, x, y[0, 0]), x * y[0, 0].to(first))
    turned = awkward(x * 300).mT
    assert_same_bits(taken(lambda: turned.to(second).contiguous()), turned.to(second))


ACTIVATIONS = {
    "neg": torch.neg,
    "relu": F.relu,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "leaky_relu": lambda x: F.leaky_relu(x, 0.3),
    "sigmoid": torch.sigmoid,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_and_their_gradients(name):
    def step(x, grad):
        y = ACTIVATIONS[name](x := x.detach().requires_grad_())
        return y.detach(), *torch.autograd.grad(y, x, grad)

    x, grad = randn(2, C, 3, W, layout="sliced last"), randn(2, C, 3, W)
    results, answers = taken(step, x, grad), step(exact(x), exact(grad))
    for result, answer, stock in zip(results, answers, step(x, grad), strict=True):
        assert_right(result, answer)
        assert result.stride() == stock.stride() or not (ON_GPU or "gelu" not in name)


def test_an_activation_in_place_touches_only_its_slice():
    x = randn(4, 2 * W)
    expected = torch.cat([x[:, :W], F.leaky_relu(x[:, W:], 0.25)], 1)
    taken(F.leaky_relu_, x[:, W:], 0.25)
    assert_same_bits(x, expected)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.data(), st.lists(SIZES, max_size=4), st.integers(1, 2))
def test_any_result_has_stocks_strides(data, shape, count):
    def operand():
        own = [data.draw(st.sampled_from([n, n, 1])) for n in shape]
        x = any_view(data, own[data.draw(st.sampled_from([0, 0, 0, 1])) :], torch.float32)
        return x.expand(shape) if data.draw(st.sampled_from([0, 0, 0, 1])) else x

    inputs = [operand() for _ in range(count)]
    expected = torch.add(*inputs) if count == 2 else torch.neg(*inputs)
    assert result_strides(inputs, expected.shape) == expected.stride()


@settings(max_examples=sized(60, 30), derandomize=True, deadline=None, database=None)
@given(st.data(), st.lists(SIZES, min_size=1, max_size=4), st.sampled_from(DTYPES))
def test_any_copy_or_product(data, shape, dtype):
    x = any_view(data, shape, dtype)
    y = any_view(
        data,
        [data.draw(st.sampled_from([n, n, 1])) for n in shape],
        data.draw(st.sampled_from(DTYPES)),
    )
    function = data.draw(st.sampled_from([torch.Tensor.copy_, torch.Tensor.mul_, torch.mul]))
    mine, stocks = twin(x), twin(x)
    assert_same_bits(ours(function, mine, y)[0], function(stocks, y))
    assert_same_bits(*[t.new_empty(0).set_(t.untyped_storage()) for t in (mine, stocks)])


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("layouts", [("last", "last"), ("sliced first", "last", "first")])
def test_cat_and_stack(layouts, dim):
    tensors = [
        randn(2, C, 3, 5, dtype=DTYPES[i % 2 + 1], layout=how) for i, how in enumerate(layouts)
    ]
    for function in (torch.cat, torch.stack):
        result, expected = taken(function, tensors, dim), function(tensors, dim)
        assert_same_bits(result, expected)
        assert result.stride() == expected.stride()


@pytest.mark.parametrize(("shifts", "dims"), [((-3, -3), (1, 2)), (9, -1), ((1, 2, 7), (0, 0, 1))])
def test_roll(shifts, dims):
    x = randn(2, 7, 6, C, dtype=torch.bfloat16, layout="last")
    result = taken(torch.roll, x, shifts, dims)
    assert_same_bits(result, x.roll(shifts, dims))
    assert result.is_contiguous()


def test_repeated_calls_stay_out_of_python():
    x, y = randn(4, 2 * W)[:, W:], randn(4, 1)

    def step(x):
        return torch.cat([twin(x).add_(y), x, x], 1).roll(1, 0)

    with stridewise.enabled(backend="triton"):
        step(x)
        x = twin(x).normal_()
        with mock.patch.object(memos, "recording", side_effect=AssertionError):
            result = step(x)
    assert_same_bits(result, step(x))


def test_a_subclass_sees_nothing_of_ours_in_a_backward_pass():
    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    seen, x = [], randn(4, 8).requires_grad_()
    grads = [randn(2, 8).as_subclass(Watching) for _ in range(2)]
    (dx,) = taken(torch.autograd.grad, x.split(2), x, grads)
    assert "data_ptr" not in seen
    assert torch.equal(dx, torch.cat(grads))


def test_the_gate_turns_away_what_cannot_gain_or_might_overlap():
    x, y = randn(8, 8), randn(8, 1)
    for function in (
        lambda: x + x,
        lambda: x.mT * x.mT,
        lambda: x[:, ::2] * 2.0,
        lambda: x.long()[:, ::2] + y.long(),
        lambda: x[:, :4].copy_(x[:, 4:]),
    ):
        assert not ours(function)[1].calls
    for least in (72, 73):
        core.library.sw_set_gate(least)
        assert len(ours(torch.add, x, y)[1].calls) == (least == 72)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + x[:, :3].clone(),
        lambda x: x[:1].clone().add_(x),
        lambda x: x[:1].expand(4, 8).copy_(x.clone()),
        lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]),
        lambda x: (torch.add(x, x[0], alpha=1), torch.add(x, x[0], alpha=True)),
        lambda x: torch.cat([x, x[:, :3]]),
        lambda x: torch.cat([x, x], 2),
        lambda x: x.roll((1, 2), 0),
        lambda x: F.gelu(x[:, ::2], approximate="erf"),
    ],
)
def test_invalid_arguments_raise_stocks_error(function):
    x = randn(4, 8)
    with pytest.raises((RuntimeError, IndexError)) as stock:
        function(x)
    with pytest.raises(stock.type) as error:
        ours(function, x)
    assert str(error.value) == str(stock.value)


def frames():
    """A video's last frame, with strides that PyTorch takes for channels-first, and the video."""
    video = randn(1, 8, 2, 3, 4, layout="last")
    frame = video.as_strided((1, 8, 1, 3, 4), (96, 1, 1, 32, 8), 96)
    assert torch.cat([frame, video], 2).is_contiguous()
    return frame, video


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_cat_keeps_channels_last_for_one_frame_at_any_size(mode):
    core.library.sw_set_gate(core.MIN_GATED_ELEMENTS)
    tensors = frames()
    expected = torch.cat(tensors, 2)
    with stridewise.enabled(keep_channels_last=True), mode():
        for _ in range(2):
            as_traced, kept = torch.ops.aten.cat.default(tensors, 2), torch.cat(tensors, 2)
            assert as_traced.stride() == expected.stride()
            assert kept.is_contiguous(memory_format=torch.channels_last_3d)
            assert_same_bits(kept, expected)
    with stridewise.enabled():
        assert torch.cat(tensors, 2).stride() == expected.stride()


def test_a_checkpoint_lays_out_cat_alike_in_both_passes():
    def block(frame, video):
        return F.dropout(torch.cat([frame, video], 2)).square()

    frame, video = frames()
    with stridewise.enabled(keep_channels_last=True):
        y = checkpoint(block, frame, video.requires_grad_(), use_reentrant=False)
    (grad,) = torch.autograd.grad(y.sum(), video)
    assert_right(grad, exact(2 * y[:, :, 1:] / video).detach())


def test_a_stack_of_real_and_imaginary_parts_keeps_stocks_layout():
    x = randn(2, 4, 3, 5, layout="last")
    with stridewise.enabled(keep_channels_last=True):
        z = torch.view_as_complex(torch.stack([x, -x], -1))
    assert torch.equal(z, torch.complex(x, -x))
