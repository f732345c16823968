"""The spot checks' bound, and the tests' own, each on errors of a known size."""

import pytest
import torch
from helpers import assert_right

from stridewise.runtime.verify.tolerance import excess_error

EXACT = torch.linspace(-2, 2, 101, dtype=torch.float64)


def spoilt(dtype, error):
    result = EXACT.clone()
    result[70] += error
    return result.to(dtype)


@pytest.mark.parametrize(
    ("dtype", "tf32", "passes", "fails"),
    [
        (torch.float32, False, 2e-4, 6e-4),
        (torch.float32, True, 4e-3, 6e-3),
        (torch.float16, False, 0, 2e-3),
        (torch.bfloat16, False, 0, 1e-2),
        (torch.float32, False, 0, torch.nan),
        (torch.float32, False, 0, torch.inf),
    ],
)
def test_one_wrong_element_is_noticed(dtype, tf32, passes, fails):
    assert excess_error(spoilt(dtype, passes), EXACT, tf32) <= 1
    assert excess_error(spoilt(dtype, fails), EXACT, tf32) > 1
    assert_right(spoilt(dtype, passes), EXACT, tf32)
    with pytest.raises(AssertionError, match="1 elements"):
        assert_right(spoilt(dtype, fails), EXACT, tf32)
