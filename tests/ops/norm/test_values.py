"""The norms through PyTorch's own functions, against float64."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, DTYPES, assert_right, check_training, exact, only_ours, randn, sized
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")


def frozen_batch_norm(x, w=None, b=None):
    mean = torch.arange(x.shape[1], device=DEVICE, dtype=x.dtype if w is None else w.dtype) / 8
    return F.batch_norm(x, mean - 1, mean + 0.5, w, b)


NORMS = {
    "batch": lambda x, w=None, b=None: F.batch_norm(x, None, None, w, b, training=True),
    "frozen": frozen_batch_norm,
    "group": lambda x, w=None, b=None: F.group_norm(x, 2, w, b),
    "instance": lambda x, w=None, b=None: F.instance_norm(x, None, None, w, b),
    "layer": lambda x, w=None, b=None: F.layer_norm(x, x.shape[-1:], w, b),
    "rms": lambda x, w=None: F.rms_norm(x, x.shape[-1:], w, 1e-5),
}


def operands(name, x, dtype=None):
    size = x.shape[-1 if name in ("layer", "rms") else 1]
    return [x, *(randn(size, dtype=dtype or x.dtype) for _ in range(1 if name == "rms" else 2))]


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("name", NORMS)
def test_every_norm_in_every_form(name, layout, form):
    shape = (2, 8, 6, 8) if form == "persistent" else sized((2, 8, 9, 24), (3, 72, 61, 40))
    x, grad = (randn(*shape, dtype=torch.bfloat16, layout=layout) for _ in range(2))
    results, trace = check_training(NORMS[name], operands(name, x), grad, keep_channels_last=True)
    assert [t.stride() for t in results[:2]] == [x.stride()] * 2
    assert trace.calls[1].solver == form
    assert not results[0]._is_view()


@pytest.mark.parametrize("shape", [(2, 8, 3, 5), (2, 4, 2, 3, 2)])
@pytest.mark.parametrize("layout", ["first", "sliced last"])
def test_a_kept_batch_norm_with_running_statistics_reads_any_gradient(shape, layout):
    running = {
        t: [torch.ones(shape[1], dtype=t, device=DEVICE) for _ in "mv"]
        for t in (torch.float32, torch.float64)
    }
    x, grad = randn(*shape, layout="last"), randn(*shape, layout=layout)
    results, _ = check_training(
        lambda x, w, b: F.batch_norm(x, *running[x.dtype], w, b, True),
        operands("batch", x),
        grad,
        keep_channels_last=True,
    )
    assert [t.stride() for t in results[:2]] == [x.stride()] * 2
    for result, answer in zip(*running.values(), strict=True):
        assert_right(result, answer)


@settings(max_examples=sized(30, 40), deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(list(NORMS)),
    st.lists(st.sampled_from([3, 4, 7, 8, 17]), min_size=1, max_size=3),
    st.tuples(st.integers(1, 3), st.sampled_from([2, 6, 8, 18])),
    st.tuples(*[st.sampled_from(["first", "last", "sliced", "sliced last", "unaligned"])] * 2),
    st.sampled_from(DTYPES),
)
def test_any_norm(name, sizes, leading, layouts, dtype):
    torch.manual_seed(0)
    x, grad = (randn(*leading, *sizes, dtype=dtype, layout=layout) for layout in layouts)
    check_training(NORMS[name], operands(name, x), grad)


@pytest.mark.parametrize("shape", [(3, 6, 7), (2, 2, 3, 1, 5)], ids=["rank 3", "rank 5"])
@pytest.mark.parametrize("name", NORMS)
def test_half_input_with_fp32_parameters(name, shape):
    for layout, keep in (("first", False), ("last", False), ("last", True)):
        x, grad = (randn(*shape, dtype=torch.float16, layout=layout) for _ in range(2))
        tensors = operands(name, x, torch.float32)
        results, _ = check_training(NORMS[name], tensors, grad, keep_channels_last=keep)
        assert not keep or [t.stride(1) for t in results[:2]] == [1, 1]


@pytest.mark.parametrize("layout", ["sliced last", "sliced first", "unaligned first", "expanded"])
@pytest.mark.parametrize("name", NORMS)
def test_strided_inputs_and_gradients(name, layout):
    shape = (2, 8, 3, 8)
    grad = randn(*shape, layout=layout)
    before = grad.clone()
    x = randn(*shape, layout="last" if layout == "expanded" else layout)
    weights = [t.repeat_interleave(2)[::2] for t in operands(name, x)[1:]]
    if layout == "expanded":  # a gradient that is constant along a sum would cancel to nothing
        grad = before = randn(1, 8, 3, 8).expand(shape)
    check_training(NORMS[name], [x, *weights], grad)
    assert torch.equal(grad, before)


@pytest.mark.parametrize("name", NORMS)
def test_only_some_gradients(name, form):
    shape = (2, 4, 5, 40) if form == "persistent" else sized((2, 4, 5, 40), (2, 16, 50, 400))
    x, w, *b = operands(name, randn(*shape))
    grad, function = randn(*x.shape), NORMS[name]
    check_training(function, [x], grad)
    check_training(lambda x: function(x, *[t.to(x.dtype) for t in (w, *b)]), [x], grad)
    check_training(lambda w: function(x.to(w.dtype), w), [w], grad)
    if b:
        ones = torch.ones_like(exact(w))  # stock's group norm cannot differentiate a bias alone
        check_training(
            lambda x, b: function(x, None, b), [x, *b], grad, lambda x, b: function(x, ones, b)
        )


def test_several_normalised_dimensions(form):
    x = randn(3, 5, sized(40, 1000))
    tensors = [x, randn(x.shape[2], 5).t(), randn(*x.shape[1:])]
    check_training(lambda x, w, b: F.layer_norm(x, w.shape, w, b), tensors, randn(*x.shape))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("batch", (9, 5)),
        ("batch", (3, 1, 7)),
        ("group", (3, 6)),
        ("group", (1, 2, 9)),
        ("rms", (9,)),
    ],
)
def test_few_dimensions_and_channels(name, shape):
    check_training(NORMS[name], operands(name, randn(*shape)), randn(*shape))


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("kind", [torch.nn.BatchNorm2d, torch.nn.InstanceNorm2d])
def test_running_statistics(kind, layout, form):
    ours, stock = (kind(6, momentum=0.3, affine=True, track_running_stats=True) for _ in range(2))
    ours, stock = ours.to(DEVICE), stock.to(DEVICE, torch.float64)
    for training in (True, True, False):
        x = randn(2, 6, *sized((5, 9), (15, 30)), layout=layout) * 2 + 1
        with only_ours():
            y = ours.train(training)(x)
        assert_right(y, stock.train(training)(exact(x)))
        assert_right(ours.running_mean, stock.running_mean)
        assert_right(ours.running_var, stock.running_var)


@pytest.mark.parametrize("name", ["batch", "group", "instance", "layer"])
def test_a_large_mean_and_constant_input(name, form):
    x = randn(2, 4, 5, 60 if form == "persistent" else sized(60, 600), layout="last") / 10 + 1e4
    with only_ours():
        y, flat = NORMS[name](x), NORMS[name](torch.full_like(x, 12345.678))
    assert not flat.any()
    # Rounding the mean to fp32 moves it by up to 0.005 of the standard deviation.
    torch.testing.assert_close(y.double(), NORMS[name](exact(x)), atol=6e-3, rtol=0)


@pytest.mark.parametrize("name", NORMS)
def test_nan_spreads_as_in_stock(name):
    x = randn(2, 4, 3, 5)
    x[1, 2, 1, 3] = float("nan")
    with only_ours():
        y = NORMS[name](x)
    assert torch.equal(y.isnan(), NORMS[name](exact(x)).isnan())


def test_rms_norms_default_epsilon():
    for dtype in (torch.bfloat16, torch.float32):
        x = randn(3, 8, dtype=dtype) / 4096
        with only_ours():
            y = F.rms_norm(x, [8])
        torch.testing.assert_close(y, F.rms_norm(x, [8]))


@pytest.mark.parametrize("vendor", ["cudnn", "miopen"])
def test_the_vendors_own_batch_norm(vendor):
    def call(x, w, b, training=True):
        stats = torch.zeros_like(w).detach(), torch.ones_like(w).detach()
        if x.dtype == torch.float64:
            return F.batch_norm(x, *stats, w, b, training)
        return getattr(torch, f"{vendor}_batch_norm")(x, w, b, *stats, training, 0.1, 1e-5)[0]

    x = randn(2, 8, 3, 5, dtype=torch.float16, layout="last")
    tensors, grad = operands("batch", x, torch.float32), torch.randn_like(x)
    check_training(call, tensors, grad)
    check_training(lambda *a: call(*a, training=False), tensors, grad)
