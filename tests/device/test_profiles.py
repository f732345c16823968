"""The measured profiles, and which card gets which."""

import json
import pickle

import pytest

from stridewise.cli.bench.operators import default_plans
from stridewise.core.errors import refusal
from stridewise.device import arch as archs
from stridewise.device import profile as profiles
from stridewise.ops.common.case import LAYOUTS, jobs_of
from stridewise.ops.conv.cases import PASSES, load_cases
from stridewise.ops.conv.family import family as conv
from stridewise.ops.families import benchmark_cases

H100 = archs.TARGETS["sm_90"]


def hopper(name):
    return archs.nvidia(90, 132, 227 << 10, name)


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA H100 PCIe", "h100"),
        ("NVIDIA GH200 480GB", "h100"),
        ("", "h100"),
    ],
)
def test_the_devices_name_selects_the_profile(name, profile):
    assert (hopper(name).profile.name, hopper(name).is_timed) == (profile, True)
    assert (hopper(name) == H100) == (profile == "h100")


def test_only_hopper_was_timed():
    others = [arch for arch in (*archs.TARGETS.values(), archs.INTERPRETER) if arch != H100]
    assert not any(arch.is_timed for arch in others)
    assert not archs.nvidia(80, 108, 163 << 10, "NVIDIA H200").is_timed


def test_an_h200_has_its_own_floors_and_the_h100s_convolutions_and_reductions():
    h200 = hopper("NVIDIA H200")
    assert h200.profile.peak_dram_bytes_per_us > 1.4 * H100.profile.peak_dram_bytes_per_us
    cases = [*load_cases(), *benchmark_cases("reduce", "norm")]
    for job in jobs_of(cases, LAYOUTS, (*PASSES, "train"), ["bf16"]):
        plans = zip(default_plans(job, H100, None), default_plans(job, h200, None), strict=True)
        for (family, problem, best), (_, _, other) in plans:
            assert best == other
            takes = [family.gains(problem, arch, best.microseconds) for arch in (H100, h200)]
            assert takes[0] == takes[1]


def test_a_compile_worker_can_be_sent_the_card():
    assert vars(pickle.loads(pickle.dumps(H100)).profile) == vars(H100.profile)


@pytest.fixture
def add_profile(monkeypatch):
    """Adds a profile's text to those that are shipped."""
    files = dict(profiles._files())
    monkeypatch.setattr(profiles, "_files", lambda: files)
    monkeypatch.setattr(profiles, "profile_for", profiles.profile_for.__wrapped__)
    monkeypatch.setattr(archs, "profile_for", profiles.profile_for)
    return lambda name, text: files.update({name: json.loads(text)})


A100 = """{
  "architecture": "sm_80", "device_name": "A100", "is_default": false,
  "gemm_dram_bytes_per_sm_us": 16000,
  "tiles": {"conv": {"pointer.fprop_dgrad.half": [
    {"block_n": 64, "block_m": 256, "block_k": 16, "num_warps": 4, "num_stages": 2,
     "cost": {"launch": 1, "block": 0.1, "step": 0.01, "lone_step": 0.01}}]}}
}"""


def test_a_timed_card_is_one_file(add_profile):
    add_profile("a100", A100)
    timed, untimed = (archs.nvidia(80, 108, 163 << 10, name) for name in ("A100", "A30"))
    assert (timed.is_timed, untimed.is_timed) == (True, False)
    assert timed.dram_bytes_per_us == 16000 * 108
    problem = next(case for case in load_cases() if case.name == "vae.512").problem("last", "fwd")
    ranked = conv.candidates(problem, timed)
    assert {(c.config.tile.block_m, c.config.tile.block_k) for c in ranked} == {(256, 16)}
    assert conv.gains(problem, timed, ranked[0].microseconds)
    assert "no timings" in str(refusal(conv.require_gain, problem, untimed, 1.0))
