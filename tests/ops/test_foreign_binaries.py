"""The script that carries another Triton's binaries to an H100."""

import cross_compile
import foreign_binaries
import pytest
import torch
from foreign_binaries import H100
from helpers import ROOT, handle, python

from stridewise.ops.attention.solver import SOLVERS as ATTENTION
from stridewise.ops.conv.family import family as conv
from stridewise.ops.conv.ranking import SOLVERS
from stridewise.ops.reduce.engine.program import FORMS

PACK_ONE = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
from foreign_binaries import GemmCase, best, pack
(family, problem, *_), = GemmCase("", 200, 136, 264, "nt").tasks("first", "fwd")
pack(pathlib.Path(sys.argv[2]), [best(family, problem, "hopper")])
"""


def test_the_problems_cover_every_solver_and_kernel():
    recipes = [conv.build(problem, H100, best) for problem, best in cross_compile.choices(H100)]
    for more in (cross_compile.reductions, cross_compile.specialists, cross_compile.matrices):
        recipes += more(H100)
    jobs = foreign_binaries.all_jobs()
    covered = {variant.kernel for job in jobs for variant in job.variants}
    assert covered >= {launch.kernel for recipe in recipes for launch in recipe.launches}
    assert {job.candidate.solver for job in jobs} >= {*SOLVERS, *FORMS, *ATTENTION}


def test_a_kernel_that_is_not_in_the_file_is_a_fault():
    packed = foreign_binaries.PackedHandle(torch.device("cpu"), {})
    assert "is not in the file" in foreign_binaries.fault_of(packed, foreign_binaries.all_jobs()[0])


@pytest.mark.gpu
def test_a_packed_kernel_passes(tmp_path):
    if handle().arch.name != H100.name:
        pytest.skip("needs an H100")
    packed = python("-c", PACK_ONE, ROOT / "tests" / "support", file := tmp_path / "one.xz")
    assert packed.returncode == 0, packed.stderr
    done = python(ROOT / "tests" / "support" / "foreign_binaries.py", "check", file)
    assert (done.returncode, "1 of 1 passed" in done.stdout) == (0, True), done.stdout + done.stderr
