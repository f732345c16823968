"""The default plan, `auto`, and tuning."""

import itertools
import json
import os
import signal
import subprocess
import sys
from math import prod

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, assert_right, cli, exact, only_ours, randn

import stridewise
from stridewise.core.errors import refusal, require
from stridewise.core.notices import StridewiseWarning
from stridewise.device import arch as archs
from stridewise.ops.common.case import LAYOUTS
from stridewise.ops.conv.cases import PASSES, load_cases
from stridewise.ops.conv.configs import tiles_for
from stridewise.ops.conv.family import family
from stridewise.ops.conv.operator import CONVOLUTION_BACKWARD, ConvGradArgs
from stridewise.runtime import identity
from stridewise.runtime.settings import Choice
from stridewise.runtime.tuning import trials, tuner
from stridewise.runtime.tuning.records import Store

CASES = {case.name: case for case in load_cases()}
H100, A100 = archs.TARGETS["sm_90"], archs.nvidia(80, 108, 163 << 10)


def auto_takes(name, layout, which, arch):
    problem = CASES[name].problem(layout, which, "bf16")
    best = family.candidates(problem, arch, only_best=True)[0]
    return family.gains(problem, arch, best.microseconds)


@pytest.mark.parametrize("arch", archs.TARGETS.values(), ids=lambda arch: arch.name)
def test_pruning_finds_the_best_candidate(arch):
    for case, layout, which in itertools.product(CASES.values(), LAYOUTS, PASSES):
        problem = case.problem(layout, which)
        assert (
            family.candidates(problem, arch, only_best=True) == family.candidates(problem, arch)[:1]
        )


def test_auto_on_a_timed_card_takes_the_whole_benchmark():
    for name, layout, which in itertools.product(CASES, LAYOUTS, PASSES):
        assert auto_takes(name, layout, which, H100), (name, layout, which)


def reason_for(case, layout, which, dtype="bf16"):
    torch.backends.cudnn.allow_tf32 = True
    reason = refusal(family.require_gain, case.problem_on(H100, layout, which, dtype), H100, 1e9)
    return reason and str(reason).removeprefix("auto: the vendor is faster on ")


def test_the_classes_that_a_timed_card_leaves_to_the_vendor():
    assert reason_for(CASES["resnet.stem"], "first", "fwd", "fp32") == "fp32 without TF32"
    assert reason_for(CASES["mobilenet.dw3"], "first", "fwd", "fp32") is None
    blur = CASES["resnet.3x3.56"]._replace(input=(8, 1, 512, 512), weight=(1, 1, 3, 3))
    assert [reason_for(blur, "first", which, "fp32") for which in PASSES] == [None] * 3
    pointwise = CASES["resnet.1x1.down"]
    assert "TF32 weight gradient" in reason_for(pointwise, "last", "wgrad", "fp32")
    assert reason_for(pointwise, "first", "wgrad", "fp32") is None
    strided = CASES["resnet.3x3.56"]._replace(stride=(3, 3))
    assert "widely strided" in reason_for(strided, "first", "wgrad", "fp32")
    assert reason_for(strided, "first", "wgrad") is None
    wide = CASES["resnext.g32.14"]._replace(weight=(512, 64, 3, 3), groups=8)
    assert reason_for(wide, "last", "dgrad") == "channels-last groups of 64 channels"
    assert reason_for(wide._replace(stride=(2, 2)), "last", "dgrad") is None
    assert reason_for(wide, "first", "fwd") is None


@pytest.mark.parametrize(
    ("layout", "left"),
    [("first", ["resnet.1x1.up"]), ("last", ["resnet.1x1.up", "resnet.1x1.down", "vae.512"])],
)
def test_an_nvidia_card_never_timed_takes_the_portable_solvers_wins(layout, left):
    names = ["resnet.1x1.up", "resnet.1x1.down", "vae.512", "unet3d.32", "hifigan.1d"]
    names += ["resnet.stem", "regnet.g9", "mobilenet.dw3"]
    assert [name for name in names if not auto_takes(name, layout, "fwd", A100)] == left


@pytest.mark.parametrize("arch", [H100, A100], ids=lambda arch: arch.name)
def test_no_split_sums_so_many_pixels_that_the_tensor_cores_lose_accuracy(arch):
    for name in ("unet3d.32", "videovae.96"):
        problem = CASES[name].problem("last", "wgrad")
        pixels = prod(problem.y.shape) // problem.y.shape[1]
        likely = [c for c in family.candidates(problem, arch) if c.microseconds < 1e9]
        assert "narrow" in {candidate.solver for candidate in likely}
        assert max(pixels / candidate.config.num_splits for candidate in likely) < 55_000


def test_a_tf32_weight_gradient_reads_the_output_gradient_where_that_is_faster():
    class Planner:
        arch, choice = H100, Choice("auto")

        def solve(self, task, choice=None):
            return task.family.candidates(task.problem, H100, only_best=True)[0]

    torch.backends.cudnn.allow_tf32, case = True, CASES["whisper.1d"]
    grad, x, w = (torch.empty(s, device="meta") for s in (case.output, case.input, case.weight))
    args = ConvGradArgs(grad, x, w, case.geometry, (True, True, False), "contiguous")
    _, dgrad, wgrad = CONVOLUTION_BACKWARD.plan(args, Planner()).tasks
    assert (dgrad.problem.y.strides[1], wgrad.problem.y.strides[1]) == (1, case.output[2])


def test_a_hopper_tile_reuses_its_store_buffers_in_turn():
    """Otherwise a tile's first slice would overwrite the last one's while that is being stored."""
    for precision in ("half", "tf32"):
        for tile, _ in tiles_for(H100, "hopper", "fprop_dgrad", precision):
            slices = -(-(tile.block_m if tile.swap_ab else tile.block_n) // 64)
            assert slices % tile.store_buffers == 0, tile


@pytest.mark.parametrize("target", ["gfx942", "gfx1030", "gfx1201"])
def test_auto_on_amd_passes_no_convolution_to_miopen(target):
    for name, layout, which in itertools.product(CASES, LAYOUTS, PASSES):
        assert auto_takes(name, layout, which, archs.TARGETS[target])


def test_auto_takes_ours_when_pytorch_has_the_vendor_switched_off(monkeypatch, new_process):
    monkeypatch.setattr(family, "require_gain", lambda *a: require(False, "auto: slower"))
    with stridewise.enabled(), stridewise.trace() as trace:
        for enabled in (True, False):
            monkeypatch.setattr(torch.backends.cudnn, "enabled", enabled)
            F.conv2d(randn(1, 4, 5, 5), randn(4, 4, 3, 3))
    assert [call.reason for call in trace.calls] == ["auto: slower", None]


def test_nothing_is_timed_by_default(monkeypatch, new_process):
    monkeypatch.setattr(tuner, "tune", pytest.fail)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with only_ours():
        F.conv2d(randn(1, 4, 5, 5), randn(4, 4, 3, 3))
    assert not Store().names


@pytest.fixture
def tuned(new_process, capsys):
    """Tunes one convolution. Gives the call, and the path of its record."""
    x, w = randn(2, 16, 9, 9, layout="last"), randn(16, 16, 3, 3, layout="last")

    def call(**settings):
        new_process()
        with stridewise.enabled(**settings), stridewise.trace() as trace:
            y = F.conv2d(x, w)
        assert_right(y, F.conv2d(exact(x), exact(w)))
        return trace.calls[0]

    assert call(backend="triton", tune=True).backend == "triton"
    assert "tuned conv forward fp32 last x=2x16x9x9 w=16x16x3x3: pointer" in capsys.readouterr().err
    (path,) = Store().folder.iterdir()
    return call, path


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_users_record_beats_the_shipped_tables(tuned, monkeypatch):
    call, path = tuned
    monkeypatch.setattr(tuner, "tune", pytest.fail)
    ranked, candidates = [], family.candidates
    monkeypatch.setattr(
        family, "candidates", lambda *a, **k: ranked.append(candidates(*a, **k)) or ranked[-1]
    )
    call(backend="triton", tune=True)
    second = ranked[0][1]
    edit(path, solver=second.solver, config=identity.plain(second.config), vendor_microseconds=1e9)
    built, build = [], family.build
    monkeypatch.setattr(family, "build", lambda *a: built.append(a[2]) or build(*a))
    assert (call().backend, built[0]) == ("triton", second)
    edit(path, vendor_microseconds=1e-3)
    assert call().reason == "auto: the vendor was faster when this was tuned"
    assert call(backend="triton").backend == "triton"


def test_a_config_that_no_solver_offers_is_never_used(tuned):
    call, path = tuned
    edit(
        path, config={"route": "__import__('os').abort()", "tile": {"block_n": 3}, "num_splits": -1}
    )
    with pytest.warns(StridewiseWarning, match="not one of the solver's"):
        assert call(backend="triton").backend == "triton"


def test_the_budget_stops_the_search(monkeypatch, new_process, capsys):
    monkeypatch.setattr(tuner, "budget_seconds", 1e-6)
    with only_ours(tune=True):
        F.conv2d(randn(1, 16, 9, 9), randn(16, 16, 3, 3))
    assert "(1 of " in capsys.readouterr().err


def test_a_wrong_candidate_never_wins(monkeypatch, new_process):
    errors = iter([2.0])
    real = trials.trial_error
    monkeypatch.setattr(trials, "trial_error", lambda *a: next(errors, None) or real(*a))
    monkeypatch.setattr(tuner, "_SLACK", 100)
    offered, shortlist = [], trials.shortlist
    monkeypatch.setattr(
        trials, "shortlist", lambda *a: offered.extend(shortlist(*a)[:2]) or offered
    )
    with only_ours(tune=True), pytest.warns(StridewiseWarning, match="wrong values"):
        F.conv2d(randn(1, 16, 9, 9), randn(16, 16, 3, 3))
    assert [record.config for record in Store().records()] == [identity.plain(offered[1].config)]


def test_no_tuning_when_pytorch_asks_for_determinism(monkeypatch, new_process):
    monkeypatch.setattr(tuner, "tune", pytest.fail)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with only_ours(tune=True):
        F.conv2d(randn(1, 4, 5, 5), randn(4, 4, 3, 3))


ENDLESS = """
import itertools, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
for size in itertools.count(5):
    torch.conv1d(torch.ones(1, 4, size, device=device), torch.ones(4, 4, 3, device=device))
    print(size, flush=True)
"""


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_tune_command_keeps_its_records_on_ctrl_c(tmp_path):
    (tmp_path / "job.py").write_text(ENDLESS)
    variables = {"STRIDEWISE_CACHE_DIR": str(tmp_path / "cache")}
    process = subprocess.Popen(
        [sys.executable, "-m", "stridewise", "tune", "--budget", "1", tmp_path / "job.py"],
        env={**os.environ, "PYTHONPATH": str(ROOT / "src"), **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        assert [process.stdout.readline() for _ in range(2)] == ["5\n", "6\n"]
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=120)[1]
    finally:
        process.kill()
    assert (process.returncode, "Traceback" in errors, "is kept" in errors) == (130, False, True), (
        errors
    )
    listed = cli("db", "list", **variables).stdout
    assert ("x=1x4x5 " in listed, "x=1x4x6 " in listed, "stale" in listed) == (True, True, False)
