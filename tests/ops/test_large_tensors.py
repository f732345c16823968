"""Past 2 GiB and past 2**31 elements."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_right, check_convolution, exact, only_ours

backward = torch.ops.aten.convolution_backward
SAME = ((1, 1), (1, 1), (1, 1), False, (0, 0), 1)


@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize("far", [0, 1, 2], ids=["batch", "channel", "row"])
@pytest.mark.parametrize("span", [2**30, 2**31], ids=["2 GiB", "2**31 elements"])
def test_a_view_that_spans_that_much(span, far):
    """Only the pages that the view touches are ever mapped on a CPU."""
    shape, strides = (2, 8, 5, 6), [240, 1, 48, 8]
    strides[far] = (span // (shape[far] - 1) // 256 + 1) * 256
    x = torch.empty_strided(shape, strides, dtype=torch.float16, device=DEVICE).normal_()
    check_convolution(x, torch.randn(8, 8, 3, 3, device=DEVICE).half(), None, SAME)


@pytest.mark.gpu
@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize(
    ("shape", "last"),
    [((1, 64, 5800, 5800), True), ((1, 64, 5800, 5800), False), ((1, 1, 46400, 46400), False)],
    ids=["last", "first", "2**31 pixels"],
)
def test_one_sample_past_2_to_the_31(shape, last):
    if torch.cuda.mem_get_info()[0] < 32e9:
        pytest.skip("needs 32 GB of free memory")
    layout = torch.channels_last if last else torch.contiguous_format
    options = {"dtype": torch.bfloat16, "device": "cuda", "memory_format": layout}
    x, w = (
        torch.empty(shape, **options).normal_(),
        torch.empty(shape[1], shape[1], 3, 3, **options).normal_(),
    )
    grad = torch.empty(shape, **options).zero_()
    corner = (..., slice(-9, None), slice(-9, None))
    grad[..., -8:, -8:].normal_()  # so that every gradient comes from the farthest corner
    rest = ([shape[1]], *SAME, [True] * 3)
    with only_ours():
        y = F.conv2d(x, w, padding=1)[..., -8:, -8:].clone()
        dx, dw, db = backward(grad, x, w, *rest)
    assert_right(y, F.conv2d(exact(x[corner]), exact(w), padding=1)[..., 1:, 1:])
    answers = backward(exact(grad[corner]), exact(x[corner]), exact(w), *rest)
    for result, answer in zip((dx[corner], dw, db), answers, strict=True):
        assert_right(result, answer)
    assert not dx[..., :100, :].any()
    del x, grad, dx
    torch.cuda.empty_cache()
