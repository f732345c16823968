"""Tests run on the GPU if there is one, and otherwise in Triton's interpreter at smaller sizes."""

import contextlib
import dataclasses
import functools
import os
import random
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch

# Triton fixes its mode when it is imported, so this comes before any test does that.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
for name in [name for name in os.environ if name.startswith("STRIDEWISE_")]:
    del os.environ[name]
_cache = tempfile.TemporaryDirectory(prefix="stridewise-tests-")
os.environ["STRIDEWISE_CACHE_DIR"] = _cache.name
os.environ["STRIDEWISE_WAIT"] = "1"  # tests assert that our kernels ran
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--survey", action="store_true", help="also run the tests marked so")
    parser.addoption("--executor", choices=["native", "python"], default="native")
    parser.addoption("--most-cases", type=int, help="run a fixed sample of a test's cases")


def pytest_configure(config):
    """All runs share one build of the core, as a user's do."""
    os.environ["STRIDEWISE_NATIVE"] = str(int(config.getoption("--executor") == "native"))
    (builds := config.rootpath / "build" / "core").mkdir(parents=True, exist_ok=True)
    Path(_cache.name, "core").symlink_to(builds)


@pytest.fixture(autouse=True, scope="session")
def _executor(request):
    from stridewise.runtime.native import activation

    found = activation.describe()
    assert request.config.getoption("--executor") in found.partition(",")[0].lower(), found


def _sampled(items, most):
    """All the commands' cases run, since each reads an input of its own kind."""
    cases = defaultdict(list)
    for item in items:
        if not item.get_closest_marker("gpu") and not item.nodeid.startswith("tests/cli"):
            cases[item.nodeid.partition("[")[0]].append(item.nodeid)
    left_out = set()
    for name, nodes in cases.items():
        left_out.update(random.Random(name).sample(sorted(nodes), max(0, len(nodes) - most)))
    return [item for item in items if item.nodeid not in left_out]


@pytest.hookimpl(trylast=True)  # after `-k` has chosen
def pytest_collection_modifyitems(config, items):
    from helpers import ON_GPU

    if most := config.getoption("--most-cases"):
        items[:] = _sampled(items, most)

    executor = config.getoption("--executor")
    for item in items:
        if item.get_closest_marker("gpu") and not ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if (only := item.get_closest_marker("executor")) and only.args != (executor,):
            item.add_marker(pytest.mark.skip(reason=f"needs --executor={only.args[0]}"))
        if item.get_closest_marker("survey") and not config.getoption("--survey"):
            item.add_marker(pytest.mark.skip(reason="takes two minutes; needs --survey"))


def pytest_terminal_summary(terminalreporter):
    """Adds up what the tests have counted."""
    totals = Counter()
    for report in terminalreporter.stats.get("passed", ()):
        totals.update(dict(report.user_properties))
    for name, total in totals.items():
        terminalreporter.write_line(f"{name}: {total}")


@pytest.fixture(autouse=True)
def _fresh_state():
    import stridewise
    from stridewise.core import notices
    from stridewise.ops.families import selection
    from stridewise.runtime.dispatch import recomputation

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    yield
    stridewise.disable()
    for family in selection.vendors:
        selection.prefer(family, None)
    notices._given.clear()
    recomputation._unframed.clear()
    recomputation._first_kept_at = None


@pytest.fixture(autouse=True)
def _no_unexpected_warning(monkeypatch):
    """The product prints a warning that has been made an error. In a test, it is a failure."""
    from stridewise.core import notices

    monkeypatch.setattr(notices, "print_escalated", pytest.fail)


@pytest.fixture(params=["persistent", "looped", "split"])
def form(request, monkeypatch):
    """Forces one form of the reduction engine wherever it applies, with the smallest tiles.

    The test fails if none of its calls takes that form. A test to which some form cannot apply
    lists the others: `@pytest.mark.parametrize("form", [...], indirect=True)`.
    """
    from helpers import ON_GPU, handle

    from stridewise.core.errors import Unsupported
    from stridewise.core.family import Family
    from stridewise.ops.families import family_named
    from stridewise.ops.norm.sync import family as sync
    from stridewise.ops.reduce.engine import program, tiling

    def forget():
        handle().forget_plans()
        program.by_default.cache_clear()

    def in_the_form_if_it_applies(family, problem, arch, only_best=False, ceiling_us=None):
        alone = dataclasses.replace(family, solvers={request.param: family.solvers[request.param]})
        with contextlib.suppress(Unsupported):
            return alone.candidates(problem, arch, only_best=True)
        return Family.candidates(family, problem, arch, only_best=True)

    def build(family, problem, arch, candidate):
        taken.add(candidate.solver)
        return Family.build(family, problem, arch, candidate)

    knobs, taken = tiling._default_knobs, set()
    for family in (family_named("norm"), family_named("reduce"), sync.family):
        for name, function in (("candidates", in_the_form_if_it_applies), ("build", build)):
            monkeypatch.setattr(family, name, functools.partial(function, family))
    if not ON_GPU:
        small = {"threads": 32, "vectors": 2, "width": 8, "grid_factor": 1}
        monkeypatch.setattr(tiling, "_default_knobs", lambda *a: knobs(*a)._replace(**small))
    forget()
    yield request.param
    forget()
    assert request.param in taken, f"no call took the {request.param} form, only {sorted(taken)}"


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

    from stridewise.runtime.dispatch import planner

    if not ON_GPU:
        monkeypatch.setattr(planner, "require_checked", lambda *arguments: None)


@pytest.fixture
def open_gate():
    """Lets elementwise calls of any size reach our kernels."""
    from stridewise.runtime.native import core

    core.library.sw_set_gate(1)
    yield
    core.library.sw_set_gate(core.MIN_GATED_ELEMENTS)
