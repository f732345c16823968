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
    from stridewise.ops.families import selection
    from stridewise.runtime import notices

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    yield
    stridewise.disable()
    for family in selection.vendors:
        selection.prefer(family, None)
    notices._given.clear()


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """An empty cache and no handles. Calling it forgets the handles again, as a restart would."""
    from stridewise.runtime import handle

    earlier = dict(handle._handles)
    handle.forget_handles()
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))
    yield handle.forget_handles
    handle.forget_handles()
    handle._handles.update(earlier)


@pytest.fixture
def unchecked_when_interpreted(monkeypatch):
    """For tests of many kernels' values: interpreting a spot check of each would take minutes."""
    from helpers import ON_GPU

    from stridewise.runtime import planner

    if not ON_GPU:
        monkeypatch.setattr(planner, "require_checked", lambda *arguments: None)
