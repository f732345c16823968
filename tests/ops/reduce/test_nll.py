"""The negative log-likelihood over the class axis of a map."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    DEVICE,
    DTYPES,
    ON_GPU,
    assert_right,
    check_training,
    exact,
    only_ours,
    python,
    randn,
    sized,
    with_gradients,
)
from torch import nn

import stridewise

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")


def labels(classes, *shape):
    return torch.randint(classes, shape, device=DEVICE)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(
    ("sizes", "layout", "weighted"),
    [((sized(23, 203), 50), "first", False), ((9,), "last", True), ((3, 4, 8), "last", False)],
)
def test_values(sizes, layout, weighted, reduction):
    dtype, target = DTYPES[0 if reduction == "mean" else len(sizes) % 3], labels(21, 2, *sizes)
    x, weight = randn(2, 21, *sizes, dtype=dtype, layout=layout), randn(21, dtype=dtype).abs()
    target[0, 1], ignored = (3, 3) if weighted else (255, 255)

    def loss(x):
        each = weight.to(x.dtype) if weighted else None
        return F.nll_loss(x, target, each, ignore_index=ignored, reduction=reduction)

    grad = torch.randn_like(loss(x.float())).to(dtype)
    (_, dx), _ = check_training(loss, [x], grad, keep_channels_last=True)
    assert dx.stride() == x.stride()


def test_a_map_that_is_all_ignored_has_no_mean_and_no_gradient():
    x, target = randn(1, 3, 4, 5), torch.full((1, 4, 5), -100, device=DEVICE)
    x[:, 0] = -torch.inf
    with only_ours():
        loss, dx = with_gradients(lambda x: F.nll_loss(x, target), [x], x.new_ones(()))
        assert F.nll_loss(x, target, reduction="sum") == 0
    assert loss.isnan()
    assert not dx.any()


def test_an_fp16_mean_whose_count_overflows_is_stocks():
    x, target = randn(1, 2, 256, 256, dtype=torch.half), labels(2, 1, 256, 256)
    with stridewise.enabled(backend="triton"), stridewise.trace() as trace:
        F.nll_loss(x, target)
    assert "may overflow" in trace.calls[0].reason


def test_double_backward_with_the_mode_on():
    target = labels(4, 2, 3, 5)
    target[0, 0] = -100

    def second(x):
        loss = F.nll_loss((x := x.detach().requires_grad_()).sin(), target)
        (first,) = torch.autograd.grad(loss.square(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    x = randn(2, 4, 3, 5, layout="last")
    with stridewise.enabled(keep_channels_last=True):
        result = second(x)
    assert_right(result, second(exact(x)))


def test_a_target_that_is_no_class_is_never_passed_over():
    """On a GPU it fails an assertion, as in stock, which ends the process's use of the device."""
    program = f"""
import torch, stridewise
stridewise.enable(backend="triton")
x = torch.zeros(1, 3, 2, 2, device="{DEVICE}")
print(float(torch.nn.functional.nll_loss(x, torch.tensor([[[0, 1], [3, 2]]]).to(x.device))))
"""
    done = python("-c", program)
    assert "neither a class" in done.stderr if ON_GPU else done.stdout == "nan\n", done.stderr


def test_a_segmentation_network_trains_in_a_deterministic_run():
    """Stock has no deterministic kernel for the loss, or for these gradients."""
    layers = [nn.Conv3d(2, 4, 1), nn.MaxPool3d(3, 2, 1), nn.AvgPool3d(2, 1)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool3d((2, 3, 2))).to(DEVICE)
    x, target = randn(2, 2, 6, 8, 8), labels(4, 2, 6, 8, 8)

    def gradient(x):
        logits = torch.ops.aten.upsample_trilinear3d(model(x), x.shape[2:], False)
        return torch.autograd.grad(F.cross_entropy(logits, target), model[0].weight)[0]

    torch.use_deterministic_algorithms(True)
    try:
        with stridewise.enabled(), stridewise.trace() as trace:
            first, second = gradient(x), gradient(x)
    finally:
        torch.use_deterministic_algorithms(False)
    taken = {call.op for call in trace.calls if call.backend == "triton"}
    assert taken >= {"nll_loss", "upsample_trilinear_backward", "adaptive_avg_pool_backward"}
    assert torch.equal(first, second)
    model.double()
    assert_right(first, gradient(exact(x)))
