"""fp32 is as accurate as stock's: a switch that allows TF32 is not enough for us to use it."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, exact, only_ours, python, randn, with_gradients

import stridewise
from stridewise.device.arch import TARGETS
from stridewise.ops.conv.geometry import Geometry
from stridewise.ops.conv.operator import CONVOLUTION, CONVOLUTION_BACKWARD, ConvArgs, ConvGradArgs

# The input's and the filter's shapes, the stride and the groups.
EXACT = {
    "depthwise": ((16, 3, 256, 256), (3, 1, 1, 11), 1, 3),
    "wide depthwise": ((8, 64, 56, 56), (64, 1, 31, 31), 1, 64),
    "one channel": ((2, 1, 64, 64, 64), (1, 1, 9, 9, 9), 1, 1),
    "stem": ((16, 3, 224, 224), (64, 3, 7, 7), 2, 1),
    "head": ((4, 128, 128, 128), (3, 128, 3, 3), 1, 1),
    "filter bank": ((16, 1, 16000), (258, 1, 256), 64, 1),
    "grouped": ((16, 128, 28, 28), (128, 16, 3, 3), 1, 8),
    "small": ((1, 32, 8, 8), (32, 32, 3, 3), 1, 1),
}
DENSE = ((16, 64, 56, 56), (64, 64, 3, 3), 1, 1)


@pytest.fixture(autouse=True)
def _tf32_allowed(_fresh_state):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True


def planned_with_tf32(x, w, stride, groups):
    """For each pass on an H100."""
    x, w, rank = torch.empty(x, device="meta"), torch.empty(w, device="meta"), len(w) - 2
    geometry = Geometry((stride,) * rank, (0,) * rank, (1,) * rank, False, (0,) * rank, groups)
    forward = CONVOLUTION.describe(ConvArgs(x, w, None, geometry), TARGETS["sm_90"])
    args = ConvGradArgs(x.new_empty(forward.outputs[0].shape), x, w, geometry, (True, True, False))
    backward = CONVOLUTION_BACKWARD.describe(args, TARGETS["sm_90"])
    return [task.problem.tf32 for task in (*forward.tasks, *backward.tasks)]


@pytest.mark.parametrize("name", EXACT)
def test_classes_that_cudnn_runs_exactly_are_planned_so(name, monkeypatch):
    assert planned_with_tf32(*EXACT[name]) == [False] * 3


def test_a_dense_layer_is_planned_with_tf32_unless_the_override_is_set(monkeypatch):
    assert planned_with_tf32(*DENSE) == [True] * 3
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert planned_with_tf32(*DENSE) == [False] * 3


def worst_error(function, tensors):
    """Of the output and the gradients on our kernels, relative to the largest element of each."""
    grad = torch.randn_like(function(*tensors))
    answers = with_gradients(function, map(exact, tensors), grad)
    with only_ours():
        results = with_gradients(function, tensors, grad)
    return max((r - a).abs().max() / a.abs().max() for r, a in zip(results, answers, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("name", EXACT)
def test_those_classes_have_fp32s_accuracy(name, layout):
    x, w, stride, groups = EXACT[name]
    convolve = getattr(F, f"conv{len(w) - 2}d")
    tensors = [randn(*x, layout=layout), randn(*w)]
    assert worst_error(lambda x, w: convolve(x, w, None, stride, 0, 1, groups), tensors) < 2e-5


@pytest.mark.gpu
def test_thin_products_and_fused_attention_have_fp32s_accuracy():
    assert worst_error(F.linear, [randn(1, 512), randn(256, 512)]) < 2e-5
    assert worst_error(F.scaled_dot_product_attention, [randn(1, 2, 200, 64) for _ in "qkv"]) < 2e-5


@pytest.mark.gpu
def test_a_local_variance_survives_by_default():
    """As in SSIM, it is the difference of two blurred images that nearly cancel."""
    image = 0.8 + 0.004 * randn(16, 3, 256, 256)
    window = torch.full((3, 1, 1, 11), 1 / 11, device=DEVICE)

    def variance(image, window):
        return F.conv2d(image * image, window, groups=3) - F.conv2d(image, window, groups=3) ** 2

    answer = variance(exact(image), exact(window))
    stocks = (variance(image, window) - answer).abs().max()
    with stridewise.enabled():
        assert (variance(image, window) - answer).abs().max() <= 2 * stocks


@pytest.mark.gpu
def test_the_override_holds_on_the_card():
    program = """
import torch, stridewise
x, w = torch.randn(16, 64, 56, 56, device="cuda"), torch.randn(64, 64, 3, 3, device="cuda")
exact = torch.conv2d(x.double(), w.double())
with stridewise.enabled(backend="triton"), stridewise.trace() as trace:
    error = (torch.conv2d(x, w) - exact).abs().max() / exact.abs().max()
print(trace.calls[0].backend, bool(error < 1e-5))
"""
    assert python("-c", program, NVIDIA_TF32_OVERRIDE="0").stdout.split() == ["triton", "True"]
