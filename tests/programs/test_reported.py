"""Cases from public bug reports against other libraries: at full size on a GPU, and otherwise cut
down. Each id names its report on GitHub."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    DEVICE,
    ON_GPU,
    assert_right,
    check_convolution,
    check_training,
    exact,
    only_ours,
    poisoned,
    randn,
    sized,
    with_gradients,
)

import stridewise
from stridewise.core.recipe import WORKSPACE_LIMIT

pytestmark = [
    pytest.mark.usefixtures("unchecked_when_interpreted"),
]
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
K3, K5 = (3, 3, 3), (5, 5, 5)

# The input, the filter, the stride, the padding and the dtype.
LARGE = {
    "pytorch#146998": [
        ((1, 128, 67, 258, 258), (128, 128, *K3), 1, 0, BF16),
        ((1, 128, 67, 258, 258), (128, 128, *K3), 1, 0, FP16),
        ((1, 256, 35, 130, 130), (256, 256, *K3), 1, 0, BF16),
        ((1, 512, 35, 130, 130), (512, 512, *K3), 1, 0, BF16),
        ((1, 128, 67, 258, 258), (256, 128, 1, 1, 1), 1, 0, BF16),
        ((1, 512, 35, 130, 130), (512, 512, *K3), 2, 0, BF16),
        ((1, 256, 27, 258, 258), (256, 256, *K3), 2, 0, BF16),
        ((1, 128, 67, 258, 258), (3, 128, *K3), 1, 0, BF16),
    ],
    "rocm-libraries#1329": [((1, 96, 6, 482, 834), (k, 96, *K3), 1, 0, FP16) for k in (96, 3)],
    "pytorch#128936": [((n, 128, 513, 513), (128, 128, 3, 3), 2, 0, BF16) for n in (63, 64)],
    "pytorch#132300": [
        ((1, 3, 24, *frame), (128, 3, *K3), 1, 1, BF16)
        for frame in ((740, 1316), (864, 1536), (1008, 1792))
    ],
    "rocm-libraries#4611": [((1, 256, 19, 146, 258), (256, 256, *K3), 1, 0, FP16)],
}
# And then the layout. These are small enough for every gradient in float64.
SMALL = {
    "pytorch#166122": [
        ((1, c, 24, 32, 32), (2 * c, c, *taps), 1, taps[0] // 2, FP16, "first")
        for c in (16, 32)
        for taps in (K3, K5)
    ],
    "rocm-libraries#9168": [((8, 192, 56, 56), (192, 1, 7, 7), 1, 3, BF16, "last")],
    "rocm-libraries#9375": [((32, 192, 14, 14), (192, 1, 3, 3), 1, 1, FP16, "first")],
    "TheRock#1899": [((32, 64, 256, 256), (64, 64, 3, 3), 1, 1, FP16, "last")],
    "MIOpen#2496": [((5, 1, 3, 3), (3, 1, 1, 1), 1, 0, FP16, "first")],
    "TheRock#2458": [
        ((1, 8, 32, 32), (16, 8, 3, 3), 1, 1, FP32, "first"),
        ((4, 32, 56, 56), (64, 32, 5, 5), 1, 2, FP32, "first"),
    ],
    "MIOpen#1878": [((20, 2, 50, 50), (28, 2, 3, 3), 1, 0, FP32, "first")],
    "pytorch#184013": [((2, 16, 8, 8), (16, 16, 3, 3), 1, 1, FP32, "first")],
}


def each(cases):
    """Cut down, the cases of one report are much the same."""
    listed = [(name, case) for name, found in cases.items() for case in found[: sized(1, None)]]
    return pytest.mark.parametrize("case", [pytest.param(case, id=name) for name, case in listed])


def operands(x, w, dtype, layout="first"):
    if not ON_GPU:
        x = (min(x[0], 2), min(x[1], 8), *[min(n, 5) for n in x[2:]])
        w = (min(w[0], 8), min(w[1], 8), *w[2:])
    order = [0, *range(2, len(x)), 1] if layout == "last" else range(len(x))
    x = torch.empty_permuted(x, list(order), dtype=dtype, device=DEVICE).normal_()
    return x, randn(*w, dtype=dtype) / 16, randn(w[0], dtype=dtype)


@pytest.fixture
def _room():
    if ON_GPU and torch.cuda.get_device_properties().total_memory < 40e9:
        pytest.skip("needs 40 GB of memory")
    yield
    torch.cuda.empty_cache()


def window(x, w, bias, stride, padding, starts):
    """Two results along each axis of one sample, in float64."""
    for dim, (start, taps) in enumerate(zip(starts, w.shape[2:], strict=True), 2):
        read = torch.arange(stride + taps, device=DEVICE) + start * stride - padding
        inside = ((read >= 0) & (read < x.shape[dim])).view(-1, *[1] * (x.dim() - dim - 1))
        x = x.index_select(dim, read.clamp(0, x.shape[dim] - 1)) * inside
    return getattr(F, f"conv{len(starts)}d")(exact(x), exact(w), exact(bias), stride)


@pytest.mark.xdist_group("memory")
@pytest.mark.usefixtures("_room")
@each(LARGE)
def test_a_large_convolution_is_whole_and_needs_little_memory(case):
    (x, w, bias), (stride, padding) = operands(*case[:2], case[4]), case[2:4]
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with only_ours(), poisoned():
        y = getattr(F, f"conv{x.dim() - 2}d")(x, w, bias, stride, padding)
    if ON_GPU:
        copies = x.nbytes * max(8 // x.shape[1], 1) + y.nbytes
        assert torch.cuda.max_memory_allocated() - before <= y.nbytes + copies + WORKSPACE_LIMIT
    assert y.sum(dtype=FP32).isfinite()
    for share in (0, 0.37, 0.5, 0.81, 1):
        n, starts = round(share * (len(y) - 1)), [round(share * (m - 2)) for m in y.shape[2:]]
        found = y[(slice(n, n + 1), slice(None), *[slice(s, s + 2) for s in starts])]
        assert_right(found, window(x[n : n + 1], w, bias, stride, padding, starts))


@each(SMALL)
def test_a_convolution_trains(case):
    (x, w, bias), (stride, padding) = operands(*case[:2], *case[4:]), case[2:4]
    groups = x.shape[1] // w.shape[1]
    check_convolution(x, w, bias, ([stride], [padding], [1], False, [0], groups), case[5])


@pytest.mark.xdist_group("memory")
@pytest.mark.usefixtures("_room")
@pytest.mark.parametrize("rows", sized([3], [2048, 5247]))
def test_layer_norm_reaches_every_row(rows):
    """pytorch#184826"""
    x = torch.empty(1, 1, rows, sized(5, 5247), 267, dtype=FP16, device=DEVICE).normal_()
    with only_ours(), poisoned():
        y = F.layer_norm(x, [267])
    assert y.sum(dtype=FP32).isfinite()
    for picked in (slice(None, None, 9973), slice(-2000, None)):
        assert_right(y.view(-1, 267)[picked], F.layer_norm(exact(x.view(-1, 267)[picked]), [267]))


@pytest.mark.parametrize("side", sized([40], [2048, 4096, 8192]))
def test_a_square_product_with_a_transposed_factor(side):
    """TheRock#5314"""
    left, right = randn(side, side, dtype=FP16) / 16, randn(side, side, dtype=FP16).t()
    with only_ours(), poisoned():
        result = left @ right
    assert_right(result, exact(left) @ exact(right))


def batch_norm(x):
    return F.batch_norm(x, None, None, training=True, momentum=0.7, eps=1e-3)


@pytest.mark.parametrize(
    ("function", "shape", "dtype", "layout"),
    [
        pytest.param(
            batch_norm, sized((2, 10, 3, 45), (20, 100, 35, 45)), FP32, "first", id="MIOpen#3956"
        ),
        pytest.param(batch_norm, (2, 3, 4, 4, 4), FP32, "last", id="pytorch#107199"),
        pytest.param(
            lambda x: F.group_norm(x, 8),
            sized((2, 32, 3, 4), (4, 32, 24, 24)),
            FP32,
            "last",
            id="pytorch#111824",
        ),
        pytest.param(
            lambda x: F.interpolate(x, scale_factor=2.0, mode="nearest-exact"),
            sized((1, 16, 3, 4), (1, 192, 240, 416)),
            BF16,
            "last",
            id="sglang#38182",
        ),
        pytest.param(
            lambda x: F.pad(x, (1, 2, 3, 4), "reflect"),
            (3, 4, 5, 6),
            FP32,
            "last",
            id="pytorch#96738",
        ),
    ],
)
def test_the_layout_is_kept_in_both_passes(function, shape, dtype, layout):
    x = randn(*shape, dtype=dtype, layout=layout)
    grad = randn(*function(x).shape, dtype=dtype, layout=layout)
    (y, dx), trace = check_training(function, [x], grad, keep_channels_last=True)
    assert (y.stride()[1:], dx.stride()[1:]) == (grad.stride()[1:], x.stride()[1:])
    assert [call.copies for call in trace.calls] == [0, 0]


@pytest.mark.parametrize("layout", ["sliced", "expanded", "last"])
def test_a_strided_gradient_is_read_and_never_written(layout):
    """FlagGems#1084"""
    grad = randn(3, 5, 24, layout=layout)
    before = grad.clone()
    check_training(lambda x, w: F.rms_norm(x, [24], w, 1e-5), [randn(3, 5, 24), randn(24)], grad)
    assert torch.equal(grad, before)


def test_an_empty_batch_changes_nothing():
    """pytorch#12013"""
    norm, x = torch.nn.BatchNorm1d(5, device=DEVICE), torch.empty(0, 5, 9, device=DEVICE)
    with stridewise.enabled(backend="triton"):
        (y := norm(x)).sum().backward()
    assert y.shape == x.shape
    assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([0] * 5, [1] * 5)
    assert not torch.cat([norm.weight.grad, norm.bias.grad]).any()


def test_a_maximum_is_the_nan():
    """triton#10291"""
    x = torch.tensor([torch.nan, 6.0, 8.0], device=DEVICE)
    with only_ours():
        (value, index), top, first = x.max(0), x.max(), x.argmax()
    assert (value.isnan().item(), top.isnan().item(), int(index), int(first)) == (True, True, 0, 0)


def test_queries_that_see_no_key_give_zeros():
    """pytorch#103963"""
    mask = torch.zeros(1, 1, 8, 8, dtype=torch.bool, device=DEVICE)
    mask[..., :4, :4] = True
    *operands, grad = (randn(1, 1, 8, 8) for _ in range(4))
    with only_ours(), poisoned():
        results = with_gradients(
            lambda *t: F.scaled_dot_product_attention(*t, mask), operands, grad
        )
    seen = [exact(t[:, :, :4]) for t in (*operands, grad)]
    answers = with_gradients(F.scaled_dot_product_attention, seen[:3], seen[3])
    for result, answer in zip(results, answers, strict=True):
        assert_right(result, F.pad(answer, (0, 0, 0, 4)))


@pytest.mark.parametrize(
    ("width", "heads"),
    [
        pytest.param(384, 1, id="TheRock#6561-384"),
        pytest.param(512, 1, id="TheRock#6561-512"),
        pytest.param(512, 4, id="transformers#46960"),
    ],
)
def test_a_wide_head_is_right(width, heads):
    q, k, v = (randn(1, n, sized(20, 8192), width, dtype=BF16) for n in (heads, 1, 1))
    with only_ours(), poisoned():
        out = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    answer = (exact(q[:, :, -256:]) @ exact(k).mT / width**0.5).softmax(-1) @ exact(v)
    assert (out[:, :, -256:] - answer).abs().max() <= 2**-7 * answer.abs().max()
    assert out.isfinite().all()
