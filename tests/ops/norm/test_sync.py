"""The passes of a synchronised batch norm. `tests/programs/test_training.py` runs them on ranks."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    DEVICE,
    ON_GPU,
    assert_right,
    exact,
    only_ours,
    poisoned,
    randn,
    sized,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")


def passes(x, weight, grad):
    """On one rank, whose count comes in two parts."""
    count = x.numel() // x.shape[1]
    counts = torch.tensor([[1], [count - 1]], dtype=torch.int32, device=DEVICE)
    stats, affine = torch.batch_norm_stats(x, 1e-3), weight is not None
    y = torch.batch_norm_elemt(x, weight, weight, *stats, 1e-3)
    *sums, dw, db = torch.batch_norm_backward_reduce(grad, x, *stats, weight, True, affine, affine)
    dx = torch.batch_norm_backward_elemt(grad, x, *stats, weight, *sums, counts)
    return y, dx, *[dw, db] * affine


@pytest.mark.parametrize(
    ("layout", "grad_layout", "dtype", "affine"),
    [
        ("first", "first", torch.float32, True),
        ("last", "last", torch.bfloat16, True),
        ("last", "first", torch.float16, False),
    ],
)
def test_the_passes_make_a_batch_norm(layout, grad_layout, dtype, affine, form):
    shape = (3, sized(8, 72) if layout == "last" else 2, 5, sized(40, 2800))
    x, grad = (randn(*shape, dtype=dtype, layout=how) for how in (layout, grad_layout))
    weight = randn(shape[1]) if affine else None
    with only_ours(), poisoned():
        results = passes(x, weight, grad)
    answers = with_gradients(
        lambda x, w=None, b=None: F.batch_norm(x, None, None, w, b, True, eps=1e-3),
        map(exact, [x, *[weight] * 2 * affine]),
        exact(grad),
    )
    for result, answer in zip(results, answers, strict=True):
        assert_right(result, answer)
    if ON_GPU:
        assert [t.stride() for t in results] == [t.stride() for t in passes(x, weight, grad)]
