import pytest

import stridewise
from stridewise.ops.families import NAMES


@pytest.fixture(autouse=True)
def _ours(_fresh_state, unchecked_when_interpreted):
    """`auto` would leave exact fp32 to the vendor."""
    for family in NAMES:
        stridewise.ops.families.selection.prefer(family, "triton")


@pytest.fixture
def large(monkeypatch):
    """On a GPU, a small convolution's activation is not fused in training."""
    monkeypatch.setattr("stridewise.blocks.lowering._is_large", lambda node, times=1: True)
