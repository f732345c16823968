"""What a caller sees beside values: strides, masks, errors, workspace."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from contract_helpers import check_stocks_error
from helpers import (
    DEVICE,
    MAIN_TARGETS,
    ON_GPU,
    REAL_MODELS,
    assert_right,
    exact,
    handle,
    no_memory_for_workspace,
    only_ours,
    randn,
    sized,
)
from torch._subclasses.fake_tensor import FakeTensorMode

import stridewise
from stridewise.core.recipe import WORKSPACE_LIMIT
from stridewise.device import arch as archs
from stridewise.ops.common.case import LAYOUTS
from stridewise.ops.conv.cases import BENCHMARK, PASSES, load_cases
from stridewise.ops.conv.family import family
from stridewise.ops.conv.problem import PARTIALS

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")

backward = torch.ops.aten.convolution_backward


def strides_of(x, w, groups, transposed):
    rank = x.dim() - 2
    geometry = ([1] * rank, [0] * rank, [1] * rank, transposed, [0] * rank, groups)
    y = torch.convolution(x, w, None, *geometry)
    dx, dw, _ = backward(torch.ones_like(y), x, w, None, *geometry, [True, True, False])
    return [t.stride() for t in (y, dx, dw)]


def stock_strides(x, w, *rest):
    if ON_GPU:
        return strides_of(x, w, *rest)
    with FakeTensorMode() as mode:
        mode.cache_enabled = False  # the cache does not know whether cuDNN is on
        return strides_of(
            *(torch.empty_strided(t.shape, t.stride(), device="cuda") for t in (x, w)), *rest
        )


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "groups", "transposed"),
    [
        ((2, 8, 5, 6), (8, 8, 3, 3), 1, False),
        ((2, 8, 5, 6), (8, 8, 3, 3), 1, True),
        ((2, 8, 5, 6), (8, 8, 1, 1), 1, False),  # the weight is in both layouts at once
        ((2, 1, 5, 6), (8, 1, 3, 3), 1, False),  # so are both
        ((2, 8, 1, 1), (8, 8, 1, 1), 1, False),
        ((2, 4, 5, 6), (4, 1, 3, 3), 4, False),
        ((2, 8, 3, 4, 5), (8, 8, 2, 2, 2), 1, False),
        pytest.param((2, 4, 3, 4, 5), (4, 1, 2, 2, 2), 4, False, marks=pytest.mark.gpu),
        # At this rank fake tensors are no guide to what a GPU does.
        pytest.param((2, 8, 9), (8, 8, 3), 1, False, marks=pytest.mark.gpu),
        pytest.param((2, 8, 9), (8, 8, 3), 1, True, marks=pytest.mark.gpu),
    ],
)
def test_strides_are_stocks(x_shape, w_shape, groups, transposed):
    for x_layout, w_layout in itertools.product(["first", "last", "sliced last"], LAYOUTS):
        x, w = randn(*x_shape, layout=x_layout), randn(*w_shape, layout=w_layout)
        expected = stock_strides(x, w, groups, transposed)
        with only_ours():
            assert strides_of(x, w, groups, transposed) == expected, (x_layout, w_layout)


def test_strides_follow_stock_when_cudnn_is_off():
    x, w = randn(2, 8, 5, 6, layout="last"), randn(8, 8, 3, 3, layout="last")
    with only_ours():
        assert strides_of(x, w, 1, False)[0][1] == 1
    torch.backends.cudnn.enabled = False
    try:
        expected = stock_strides(x, w, 1, False)[0]
        with only_ours():
            assert strides_of(x, w, 1, False)[0] == expected
    finally:
        torch.backends.cudnn.enabled = True


@pytest.mark.parametrize("function", [F.conv1d, F.conv_transpose1d])
def test_keep_channels_last_in_one_dimension(function):
    x, w = randn(2, 8, 20, layout="last").requires_grad_(), randn(8, 8, 3)
    with only_ours():
        assert function(x, w).is_contiguous()
    with only_ours(keep_channels_last=True) as trace:
        y = function(x, w, stride=2, padding=1)
        (dx,) = torch.autograd.grad(y, x, y)
        assert function(x.detach().contiguous(), w).is_contiguous()
    assert y.stride(1) == dx.stride(1) == 1
    assert [call.copies for call in trace.calls[:2]] == [0, 0]
    assert_right(y, function(exact(x), exact(w), stride=2, padding=1))


@pytest.mark.parametrize("shape", [(2, 8, 20), (1, 8, 3)])
@pytest.mark.parametrize("function", [F.conv1d, F.conv_transpose1d])
def test_a_kept_result_in_one_dimension_is_no_view(function, shape):
    x, w, adapter = randn(*shape, layout="last"), randn(8, 8, 3), randn(1).requires_grad_()
    with only_ours(keep_channels_last=True):
        function(x, w.clone().requires_grad_()).detach_()
        with torch.no_grad():
            y = function(x, w)
    y += adapter
    assert y.mT.is_contiguous()
    assert_right(y, function(exact(x), exact(w)) + exact(adapter))
    assert torch.autograd.grad(y.sum(), adapter)[0] == y.numel()


def test_keep_channels_last_with_padding_same():
    x, w = randn(2, 8, 20, layout="last"), randn(8, 8, 3)
    with only_ours(keep_channels_last=True):
        y = F.conv1d(x, w, padding="same", dilation=2)
    assert y.stride(1) == 1
    assert_right(y, F.conv1d(exact(x), exact(w), padding="same", dilation=2))


@pytest.mark.parametrize("mask", list(itertools.product([False, True], repeat=3))[1:])
def test_only_what_the_mask_asks_for(mask):
    tensors = randn(2, 4, 4, 4), randn(2, 3, 6, 6), randn(4, 3, 3, 3)
    rest = ([4], [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    with only_ours():
        results = backward(*tensors, *rest, mask)
    answers = backward(*map(exact, tensors), *rest, [True] * 3)
    assert [result is not None for result in results] == list(mask)
    for result, answer in zip(results, answers, strict=True):
        if result is not None:
            assert_right(result, answer)


X, W = (2, 4, 6, 6), (6, 4, 3, 3)
INVALID = {
    "channels": lambda: F.conv2d(randn(2, 3, 6, 6), randn(*W)),
    "filter past the input": lambda: F.conv2d(randn(2, 4, 2, 6), randn(*W)),
    "zero stride": lambda: F.conv2d(randn(*X), randn(*W), stride=0),
    "zero dilation": lambda: F.conv2d(randn(*X), randn(*W), dilation=0),
    "negative padding": lambda: F.conv2d(randn(*X), randn(*W), padding=-1),
    "three strides": lambda: F.conv2d(randn(*X), randn(*W), stride=(1, 1, 1)),
    "zero groups": lambda: F.conv2d(randn(*X), randn(*W), groups=0),
    "uneven groups": lambda: F.conv2d(randn(*X), randn(5, 2, 3, 3), groups=2),
    "short bias": lambda: F.conv2d(randn(*X), randn(*W), randn(1, 5)[0]),
    "bias matrix": lambda: F.conv2d(randn(*X), randn(*W), randn(6, 1)),
    "mixed dtypes": lambda: F.conv2d(randn(*X), randn(*W, dtype=torch.float16)),
    "bias dtype": lambda: F.conv2d(randn(*X), randn(*W), randn(1, 6, dtype=torch.float16)[0]),
    "weight rank": lambda: F.conv2d(randn(*X), randn(6, 4, 3)),
    "empty image": lambda: F.conv2d(randn(2, 4, 6, 6)[:, :, :0], randn(*W), padding=3),
    "output padding": lambda: F.conv_transpose2d(randn(*X), randn(4, 4, 3, 3), output_padding=1),
    "cropped away": lambda: F.conv_transpose2d(randn(*X), randn(4, 4, 1, 1), padding=4),
    "1-D with no stride": lambda: F.conv1d(randn(2, 4, 9, layout="last"), randn(4, 4, 3), None, ()),
    "1-D channels": lambda: F.conv1d(randn(2, 3, 9, layout="last"), randn(4, 4, 3)),
}


@pytest.mark.parametrize("name", INVALID)
def test_invalid_arguments_raise_stocks_error(name):
    check_stocks_error(INVALID[name], backend="triton", keep_channels_last=True)


def test_unsupported_dtype_goes_to_stock_with_a_reason():
    x, w = randn(*X, dtype=torch.float64).requires_grad_(), randn(*W, dtype=torch.float64)
    expected = F.conv2d(x, w)
    with stridewise.enabled(backend="triton"), stridewise.trace() as trace:
        y = F.conv2d(x, w)
        y.sum().backward()
    assert torch.equal(y, expected)
    assert [call.backend for call in trace.calls] == ["vendor"] * 3
    assert all("float64" in call.reason for call in trace.calls)


@pytest.fixture
def repacking(monkeypatch, new_process):
    """Ranks first the candidates that copy the most."""
    ranked = family.candidates
    monkeypatch.setattr(
        family,
        "candidates",
        lambda *a, **k: sorted(ranked(*a[:2]), key=lambda c: -len(c.config.route.strip("~"))),
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_backward_copies_the_gradient_once(transposed, repacking):
    x, w, grad = randn(2, 12, 6, 6), randn(12, 12, 3, 3), randn(2, 12, 6, 6)
    rest = ([12], [1, 1], [1, 1], [1, 1], transposed, [0, 0], 1, [True] * 3)
    with only_ours() as trace:
        results = backward(grad, x, w, *rest)
    assert trace.calls[0].copies == 3  # the gradient, the input, and the input's gradient
    for result, answer in zip(results, backward(*map(exact, (grad, x, w)), *rest), strict=True):
        assert_right(result, answer)


def test_no_memory_for_workspace(monkeypatch, repacking):
    x, w = randn(2, 16, sized(6, 64), 8), randn(16, 16, 3, 3)
    with only_ours() as trace:
        F.conv2d(x, w)
        with no_memory_for_workspace():
            y = F.conv2d(x, w)
    assert [call.copies for call in trace.calls] == [2, 0]
    assert_right(y, F.conv2d(exact(x), exact(w)))


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_workspace_is_bounded_and_whole_vectors_of_channels_are_never_copied(target):
    arch = archs.TARGETS[target]
    for case in BENCHMARK + load_cases(REAL_MODELS)[::7]:
        for layout, which in itertools.product(LAYOUTS, PASSES):
            problem = case.problem(layout, which)
            recipes = [family.build(problem, arch, c) for c in family.candidates(problem, arch)[:3]]
            is_padded = any(t.shape[1] % 8 for t in (problem.x, problem.y))
            for recipe in recipes:
                assert recipe.scratch.get(PARTIALS, 0) <= WORKSPACE_LIMIT
                assert layout == "first" or is_padded or recipe.copies == 0
                assert sum(recipe.scratch.values()) <= WORKSPACE_LIMIT + problem.nbytes, case


@pytest.mark.gpu
def test_tensors_on_two_devices_raise_stocks_error():
    with stridewise.enabled(backend="triton"), pytest.raises(RuntimeError, match=r"same|device"):
        F.conv2d(torch.randn(X), torch.randn(W, device=DEVICE))


def test_new_sizes_reuse_kernels():
    w = randn(16, 16, 3, 3, layout="last")
    with only_ours():
        F.conv2d(randn(2, 16, 6, 7, layout="last"), w)
        loaded = len(handle().kernels)
        F.conv2d(randn(1, 16, 9, 8, layout="last"), w)
    assert len(handle().kernels) == loaded
