"""Tests run on the GPU if there is one, and otherwise in Triton's interpreter at smaller sizes."""

import os
import tempfile

import pytest
import torch

# Triton fixes its mode when it is imported, so this comes before any test does that.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
for name in [name for name in os.environ if name.startswith("STRIDEWISE_")]:
    del os.environ[name]
_cache = tempfile.TemporaryDirectory(prefix="stridewise-tests-")
os.environ["STRIDEWISE_CACHE_DIR"] = _cache.name
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    from helpers import ON_GPU

    for item in items:
        if item.get_closest_marker("gpu") and not ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _fresh_state():
    import stridewise

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    yield
    stridewise.disable()


@pytest.fixture
def replanning():
    """For a test that changes how plans are made: no plan is carried in or out."""
    from helpers import handle

    handle().calls.clear()
    yield
    handle().calls.clear()
