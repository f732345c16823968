"""NVIDIA's compute-sanitizer finds nothing in any solver."""

import gc
import os
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, handle

from stridewise.cli.doctor import self_test
from stridewise.core.family import Family
from stridewise.device.arch import named
from stridewise.runtime.handle import Handle


def solvers():
    families = [each for each in gc.get_objects() if issubclass(type(each), Family)]
    return {name for family in families for name in family.solvers}


def test_the_self_test_has_every_solver():
    jobs = list(self_test.jobs_for(Handle(torch.device("cpu"), named("sm_90"))))
    assert {job.best.solver for job in jobs} >= solvers() >= {"halo", "nll", "repack"}


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_every_solver_stays_within_its_tensors(tmp_path):
    command = ["compute-sanitizer", "--error-exitcode=9", "--report-api-errors=no"]
    command += ["--target-processes=application-only"]  # not the compiler's
    command += [sys.executable, "-m", "stridewise", "doctor", "--self-test", "--no-timing"]
    # Without PyTorch's cache each tensor is an allocation, whose ends the sanitizer then knows.
    more = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": str(ROOT / "src")}
    done = subprocess.run(
        command, env=os.environ | more, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr
    assert "ERROR SUMMARY: 0 errors" in done.stdout
    ran = {line.split()[1] for line in done.stdout.splitlines() if line.endswith(": ok")}
    assert ran == {job.best.solver for job in self_test.jobs_for(handle())}
