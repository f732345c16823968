"""`grid_sample`, and its gradient with respect to the grid."""

import pytest
import torch
import torch.nn.functional as F
from contract_helpers import check_stocks_error
from helpers import (
    DEVICE,
    DTYPES,
    any_view,
    assert_right,
    exact,
    only_ours,
    poisoned,
    randn,
    sized,
    with_gradients,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import stridewise
from stridewise.ops.resample.grid.problem import MODES, PADDINGS

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")


def check(x, grid, grad, *options, **settings):
    """The grid is rounded to a few bits, so that float64 finds the same pixels."""
    grid.mul_(32).round_().div_(32)
    # With cuDNN, PyTorch would give one combination's backward pass to it.
    with torch.backends.cudnn.flags(enabled=False), only_ours(**settings), poisoned():
        results = with_gradients(lambda grid: F.grid_sample(x, grid, *options), [grid], grad)
    wide = exact(x)
    answers = with_gradients(lambda g: F.grid_sample(wide, g, *options), [exact(grid)], exact(grad))
    for result, answer in zip(results, answers, strict=True):
        assert result.dtype == x.dtype
        assert_right(result, answer)
    return results


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", MODES)
def test_values_and_strides(mode, padding, align_corners):
    dtype, channels = DTYPES[(len(mode) + len(padding)) % 3], sized(5, 72)
    x = randn(2, channels, 5, 8, dtype=dtype, layout="last" if align_corners else "first")
    grid, grad = 1.5 * randn(2, 7, 9, 2, dtype=dtype), randn(2, channels, 7, 9, dtype=dtype)
    assert all(t.is_contiguous() for t in check(x, grid, grad, mode, padding, align_corners))


@settings(max_examples=sized(20, 12), derandomize=True, deadline=None, database=None)
@given(st.data(), st.sampled_from([2, 3]), st.sampled_from(PADDINGS), st.booleans(), st.booleans())
def test_any_sampling(data, rank, padding, align_corners, keep):
    batch, channels, *sizes = [
        data.draw(st.sampled_from([1, 2, 3, 8])) for _ in range(2 + 2 * rank)
    ]
    dtype, mode = data.draw(st.sampled_from(DTYPES)), data.draw(st.sampled_from(MODES[: 5 - rank]))
    x = any_view(data, (batch, channels, *sizes[:rank]), dtype)
    grid = any_view(data, (batch, *sizes[rank:], rank), dtype)
    grad = any_view(data, (batch, channels, *sizes[rank:]), dtype)
    check(x, grid, grad, mode, padding, align_corners, keep_channels_last=keep)


def test_channels_last_is_kept_and_the_inputs_gradient_is_stocks():
    x, grid, grad = randn(2, 8, 5, 6, layout="last"), randn(2, 4, 3, 2), randn(2, 8, 4, 3)

    def sample(x, grid):
        return F.grid_sample(x, grid, align_corners=False)

    with stridewise.enabled(keep_channels_last=True), stridewise.trace() as trace:
        results = with_gradients(sample, [x, grid], grad)
    assert [call.backend for call in trace.calls] == ["triton", "vendor"]
    assert results[0].is_contiguous(memory_format=torch.channels_last)
    answers = with_gradients(sample, map(exact, (x, grid)), exact(grad))
    for result, answer in zip(results, answers, strict=True):
        assert_right(result, answer)


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_coordinate_that_is_huge_or_not_finite_reads_nothing(mode):
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -3e9], device=DEVICE)
    grid = torch.stack([values, torch.zeros_like(values)], 1).view(1, 1, 5, 2)
    with only_ours(), poisoned():
        y = F.grid_sample(randn(1, 2, 3, 4), grid, mode, align_corners=False)
    assert not y.any()


@pytest.mark.gpu
def test_the_call_that_pytorch_gives_to_cudnn_is_ours():
    x, grid = randn(2, 8, 20, 30), randn(2, 9, 7, 2)
    with only_ours():
        y = F.grid_sample(x, grid, align_corners=True)
    assert_right(y, F.grid_sample(exact(x), exact(grid), align_corners=True))


@pytest.mark.parametrize("shape", [(1, 2, 2, 2), (2, 2, 2, 3), (2, 2, 2)])
def test_invalid_arguments_raise_stocks_error(shape):
    x, grid = randn(2, 3, 4, 4, layout="last"), randn(*shape)
    check_stocks_error(lambda: F.grid_sample(x, grid, align_corners=False), keep_channels_last=True)
