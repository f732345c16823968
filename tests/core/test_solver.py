"""The ranking loop that all families share, and the reasons that their solvers give."""

import dataclasses

import pytest
import torch

from stridewise.cli.bench.operators import default_plans
from stridewise.core.errors import Unsupported, refusal, require
from stridewise.core.tensors import require_float
from stridewise.core.view import make_view
from stridewise.device.arch import TARGETS
from stridewise.ops.common.case import LAYOUTS, jobs_of
from stridewise.ops.conv.cases import PASSES, load_cases
from stridewise.ops.conv.family import family as conv
from stridewise.ops.families import benchmark_cases
from stridewise.ops.gemm.family import family as gemm
from stridewise.ops.gemm.problem import RESULT, A, B, GemmProblem

H100 = TARGETS["sm_90"]


class Offers:
    def __init__(self, *times, reason=None):
        self.times, self.reason, self.ceilings = times, reason, []

    def configs(self, problem, arch, search):
        require(not self.reason, self.reason)
        for position, time in enumerate(self.times):
            self.ceilings.append(search.ceiling_us)
            yield time, position


def test_the_fastest_is_first_and_the_earlier_wins_a_tie():
    solvers = {"a": Offers(3, 2), "b": Offers(reason="no"), "c": Offers(2, 5)}
    family = dataclasses.replace(conv, solvers=solvers)
    assert family.candidates(None, H100) == [(2, "a", 1), (2, "c", 0), (3, "a", 0), (5, "c", 1)]
    assert family.candidates(None, H100, only_best=True) == [(2, "a", 1)]
    assert solvers["c"].ceilings == [float("inf")] * 2 + [2] * 2


def test_with_no_candidate_every_solver_has_a_reason():
    family = dataclasses.replace(conv, solvers={"a": Offers(reason="too wide"), "b": Offers()})
    with pytest.raises(Unsupported, match=r"^a: too wide; b: no tile fits$"):
        family.candidates(None, H100)


def why_not(family, name, problem, arch):
    alone = dataclasses.replace(family, solvers={name: family.solvers[name]})
    return refusal(alone.candidates, problem, arch)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_solver_that_offers_nothing_says_why(target):
    arch, cases = (
        TARGETS[target],
        [*load_cases(), *benchmark_cases("reduce", "norm"), *benchmark_cases("gemm", "attention")],
    )
    refused = 0
    for job in jobs_of(cases, LAYOUTS, (*PASSES, "train"), ["bf16"])[::5]:
        for family, problem, _ in default_plans(job, arch, None):
            offered = {candidate.solver for candidate in family.candidates(problem, arch)}
            for name in family.solvers:
                reason = why_not(family, name, problem, arch)
                assert (reason is None) == (name in offered), (job, name)
                refused += reason is not None
    assert refused > 100


@pytest.mark.parametrize(
    ("target", "dtype", "tf32", "a_strides", "reason"),
    [
        ("sm_80", "bf16", False, (64, 1), "needs a Hopper GPU"),
        ("sm_90", "fp32", False, (64, 1), "cannot read these fp32 operands"),
        ("sm_90", "fp32", True, (1, 64), "TF32 operands need K contiguous"),
        ("sm_90", "bf16", False, (0, 1), "expanded matrix"),
        ("sm_90", "bf16", False, (128, 2), "no contiguous dimension"),
    ],
)
def test_the_hopper_gemm_says_why_it_does_not_apply(target, dtype, tf32, a_strides, reason):
    layouts = ((A, a_strides), (B, (1, 64)), (RESULT, (64, 1)))
    views = [make_view(slot, dtype, (1, 64, 64), (0, *strides)) for slot, strides in layouts]
    assert reason in str(why_not(gemm, "hopper", GemmProblem(*views, tf32=tf32), TARGETS[target]))


def test_only_a_float_has_a_class_of_precision():
    classes = [make_view(0, dtype, (1,), (1,)).precision for dtype in ("fp32", "bf16", "i32", "u8")]
    assert classes == ["fp32", "half", "", ""]
    assert str(refusal(require_float, torch.zeros(1, dtype=torch.int32))) == (
        "torch.int32 is not supported: only float32, float16 and bfloat16 are"
    )
