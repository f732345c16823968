"""Padding and nearest upsampling."""

import pytest
import torch
import torch.nn.functional as F
from contract_helpers import check_double_backward, check_stocks_error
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
from torch._subclasses.fake_tensor import FakeTensorMode

import stridewise
from stridewise.core.view import dense_strides
from stridewise.device import arch
from stridewise.ops.families import benchmark_cases
from stridewise.ops.layout.family import family
from stridewise.runtime.tuning import trials
from stridewise.runtime.verify import spot_check

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")

C, W = sized(5, 72), sized(6, 200)


def pad(amounts, mode="constant", value=None):
    """`F.pad` would avoid the op for replication while PyTorch is set to be deterministic."""
    return lambda x: torch.ops.aten.pad(x, amounts, mode, value)


def scale(mode, **how):
    return lambda x: F.interpolate(x, mode=mode, **how)


OPS = {
    "constant 1-D": ((2, C, W), pad((3, 0), value=-1.5)),
    "constant 3-D": ((2, C, 2, 3, W), pad((1, 1, 1, 1, 2, 0))),
    "constant, cropping too": ((2, C, 4, W), pad((-1, 2, 1, -2))),
    "constant, channels": ((2, C, 3, W), pad((0, 0, 0, 0, 1, 2))),
    "reflect 1-D": ((2, C, W), pad((5, 4), "reflect")),
    "reflect 2-D": ((2, C, 3, W), pad((1, 2, 2, 2), "reflect")),
    "reflect 3-D": ((1, C, 2, 3, W), pad((1, 1, 0, 1, 1, 1), "reflect")),
    "replicate 1-D": ((2, C, W), pad((9, 0), "replicate")),
    "replicate 2-D": ((2, C, 3, W), pad((1, 2, 0, 3), "replicate")),
    "replicate one frame": ((1, C, 1, 3, W), pad((1, 1, 1, 1, 2, 1), "replicate")),
    "nearest 1-D": ((2, C, W), scale("nearest", scale_factor=3.0)),
    "nearest 2-D": ((2, C, 3, W), scale("nearest", scale_factor=2.0)),
    "nearest 3-D": ((1, C, 2, 3, W), scale("nearest", scale_factor=(1.0, 2.0, 2.0))),
    "nearest, to a size": ((2, C, 7, W), scale("nearest", size=(4, 2 * W + 4))),
    "nearest, from one pixel": ((2, C, 1, 1), scale("nearest", size=(5, 6))),
    "exact 2-D": ((2, C, 4, W), scale("nearest-exact", scale_factor=1.5)),
    "exact 3-D": ((1, C, 2, 3, W), scale("nearest-exact", size=(3, 6, W // 2))),
}


def on_cpu(function):
    """Stock's CUDA gradient of an upsampling rounds by a formula of its own."""
    return lambda x: function(x.cpu()).to(DEVICE)


@pytest.mark.parametrize("layout", ["first", "last", "sliced last", "unaligned"])
@pytest.mark.parametrize("name", OPS)
def test_values_and_stocks_strides(name, layout):
    shape, function = OPS[name]
    x = randn(*shape, dtype=DTYPES[len(name) % 3], layout=layout)
    grad = randn(*function(x).shape, dtype=x.dtype, layout=layout)
    with stridewise.trace(), only_ours(), poisoned():
        results = with_gradients(function, [x], grad)
    answers = with_gradients(on_cpu(function), [exact(x)], exact(grad))
    assert torch.equal(results[0].double(), answers[0])
    assert_right(results[1], answers[1])
    if ON_GPU:
        assert [t.stride() for t in results] == [
            t.stride() for t in with_gradients(function, [x], grad)
        ]


@pytest.mark.parametrize("grad_layout", ["first", "last"])
@pytest.mark.parametrize("name", OPS)
def test_channels_last_is_kept(name, grad_layout):
    shape, function = OPS[name]
    x = randn(*shape, dtype=torch.bfloat16, layout="last")
    grad = randn(*function(x).shape, dtype=x.dtype, layout=grad_layout)
    results, _ = check_training(function, [x], grad, on_cpu(function), keep_channels_last=True)
    assert [t.stride() for t in results] == [dense_strides(t.shape, True) for t in results]


@pytest.mark.parametrize("function", [pad((1, 1, 1, 1, 2, 0)), scale("nearest", scale_factor=2.0)])
def test_one_frame_with_any_stride_is_still_channels_last(function):
    x = (
        randn(2, 8, 4, 6, layout="last")
        .unsqueeze(2)
        .as_strided((2, 8, 1, 4, 6), (192, 1, 1, 48, 8))
    )
    with only_ours(keep_channels_last=True):
        y = function(x)
    assert y.is_contiguous(memory_format=torch.channels_last_3d)
    assert torch.equal(y, function(x))


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
@pytest.mark.parametrize("shape", [(2, 8, 5), (2, 8, 1, 5), (1, 4, 2, 3, 5)])
def test_channel_softmax_keeps_the_layout(shape, function):
    x, grad = randn(*shape, layout="last"), randn(*shape, layout="last")
    results, _ = check_training(lambda x: function(x, 1), [x], grad, keep_channels_last=True)
    assert all(t.movedim(1, -1).is_contiguous() for t in results)
    with stridewise.enabled(keep_channels_last=True):
        assert not any(function(t, 1)._is_view() for t in (x, x.clone().requires_grad_()))


@pytest.mark.parametrize("name", ["constant 1-D", "reflect 2-D", "nearest 2-D"])
def test_autocast_gives_stocks_dtype_with_the_mode_on(name):
    shape, function = OPS[name]
    x = randn(*shape, dtype=torch.bfloat16, layout="last")
    with torch.autocast(DEVICE, torch.bfloat16):
        expected = function(x)
        with only_ours(keep_channels_last=True):
            torch.testing.assert_close(function(x), expected, rtol=0, atol=0)


@settings(max_examples=sized(25, 60), derandomize=True, deadline=None, database=None)
@given(st.integers(1, 300), st.integers(1, 700), st.sampled_from(["nearest", "nearest-exact"]))
def test_the_gradient_is_the_transpose_of_the_upsampling_at_any_ratio(inputs, outputs, mode):
    function = scale(mode, size=outputs)
    x = torch.arange(inputs, dtype=torch.float32, device=DEVICE).view(1, 1, -1)
    grad = torch.randint(9, (1, 1, outputs), device=DEVICE).float()
    with only_ours():
        y, dx = with_gradients(function, [x], grad)
    assert torch.equal(y, function(x))
    assert torch.equal(dx, torch.zeros_like(x).index_add_(2, y.flatten().long(), grad))


@settings(max_examples=sized(40, 20), derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_padding_or_upsampling(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 13]), min_size=3, max_size=5))
    mode = data.draw(st.sampled_from(["constant", "reflect", "replicate", "nearest"]))
    if mode == "nearest":
        function = scale(mode, size=[n * data.draw(st.integers(1, 2)) + 1 for n in shape[2:]])
    else:
        most = [n - 1 if mode == "reflect" else 3 for n in shape[:1:-1] for _ in "ab"]
        amounts = [data.draw(st.integers(0, min(n, 3))) for n in most]
        assume(any(amounts))
        function = pad(amounts, mode)
    x = any_view(data, shape, data.draw(st.sampled_from(DTYPES)))
    grad, keep = any_view(data, function(x).shape, x.dtype), data.draw(st.booleans())
    with only_ours(keep_channels_last=keep), poisoned():
        y, dx = with_gradients(function, [x], grad)
    answers = with_gradients(on_cpu(function), [exact(x)], exact(grad))
    assert torch.equal(y.double(), answers[0])
    assert_right(dx, answers[1])


@pytest.mark.parametrize("value", [0.0, -0.0, float("nan"), float("-inf"), True])
def test_every_fill_and_rank(value):
    for shape, amounts in [((5,), (1, 2)), ((3, 1), (0, 0, 1, 0)), ((2,) * 6, (1, 0) * 6)]:
        x = randn(*shape, dtype=torch.float16)
        with only_ours():
            y = F.pad(x, amounts, value=value)
        expected = F.pad(x, amounts, value=value)
        torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)
        assert value != value or torch.equal(y.signbit(), expected.signbit())


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        pad((4, 0, 0, 0), "reflect"),
        pad((-3, -2)),
        pad((1,)),
        pad((1, 1), value=1e9),
        pad((1, 1, 1, 1), "replicate", 2.0),
        scale("nearest", size=(0, 3)),
    ],
)
def test_invalid_arguments_raise_stocks_error(function, keep):
    x = randn(2, 3, 4, 4, dtype=torch.float16, layout="last")
    check_stocks_error(lambda: function(x), keep_channels_last=keep)


@pytest.mark.parametrize("name", ["constant 1-D", "reflect 2-D", "nearest 2-D"])
def test_double_backward_with_the_mode_on(name):
    shape, function = OPS[name]
    check_double_backward(function, randn(*shape, layout="last"))


def test_a_traced_graph_has_stocks_strides_with_the_mode_on():
    def function(x):
        return F.interpolate(F.pad(x, (1, 1), "reflect"), scale_factor=2.0).softmax(1).view(2, -1)

    x = randn(2, 8, 6, layout="last")
    with stridewise.enabled(backend="triton", keep_channels_last=True):
        result = torch.compile(function, backend=sized("aot_eager", "inductor"))(x)
        with FakeTensorMode() as mode:
            assert F.pad(mode.from_tensor(x), (1, 1)).is_contiguous()
    assert_right(result, function(exact(x)))


@pytest.mark.parametrize("case", benchmark_cases("layout"), ids=lambda case: case.name)
def test_a_spot_check_finds_a_small_problem(case):
    h100 = arch.TARGETS["sm_90"]
    for layout in case.layouts:
        for which in case.passes:
            problem = case.tasks(layout, which)[0].problem
            best = family.candidates(problem, h100)[:1]
            variants = trials.variants_of(family, problem, h100, best)
            small = spot_check.find_proxy(h100, family, problem, best[0], variants)[0]
            assert max(view.span for view in small.operands) < 8_000_000


@pytest.mark.gpu
@pytest.mark.xdist_group("memory")
def test_past_2_to_the_31_elements():
    x = torch.empty(1, 66, 2880, 2880, dtype=torch.bfloat16, device=DEVICE).normal_()
    with only_ours():
        y = F.interpolate(x, scale_factor=2.0)
        back = torch.ops.aten.upsample_nearest2d_backward(y, y.shape[2:], x.shape)
    assert torch.equal(y[:, -1, 1::2, ::2], x[:, -1])
    assert torch.equal(back, 4 * x)
    del x, y, back
    torch.cuda.empty_cache()
