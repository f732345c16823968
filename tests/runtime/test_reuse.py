"""A call prefers kernels that the process has, by a margin that depends on its model."""

import pytest
import torch
from torch import nn

from stridewise.core.view import View
from stridewise.device.arch import TARGETS
from stridewise.ops.conv.cases import load_cases
from stridewise.ops.conv.family import family
from stridewise.ops.conv.geometry import Geometry
from stridewise.ops.conv.operator import CONVOLUTION, ConvArgs
from stridewise.ops.conv.problem import BIAS_GRAD
from stridewise.ops.families import benchmark_cases
from stridewise.ops.layout import repack_family
from stridewise.runtime import callers, identity
from stridewise.runtime.callers import Sizes
from stridewise.runtime.dispatch import planner, reuse
from stridewise.runtime.handle import Handle
from stridewise.runtime.jit.variant import lower
from stridewise.runtime.settings import Choice
from stridewise.runtime.tuning.records import Record
from stridewise.runtime.tuning.trials import variants_of

H100 = TARGETS["sm_90"]


def test_a_models_sizes_vary_while_it_meets_new_ones_after_the_third():
    seen = []

    class Probe(nn.Module):
        def forward(self, x):
            seen.append(callers.sizes())

    model = nn.Sequential(Probe())
    for length in (1, 2, 3, 2, 4, 4, 1):
        model(torch.empty(length))
    nn.Sequential(Probe())(torch.empty(1))
    Probe()(torch.empty(1))
    assert seen == [*[Sizes.STEADY] * 4, *[Sizes.VARYING] * 2, *[Sizes.STEADY] * 2, Sizes.UNKNOWN]
    assert callers.sizes() is Sizes.UNKNOWN


@pytest.mark.parametrize(("sizes", "margin"), [(Sizes.UNKNOWN, 1.03), (Sizes.VARYING, 1.5)])
def test_a_rival_that_is_compiled_wins_within_the_margin_alone(monkeypatch, sizes, margin):
    monkeypatch.setattr(callers, "sizes", lambda: sizes)
    outcomes = set()
    for case in load_cases()[:8]:
        problem = case.problem("last", "fwd")
        best, *rivals = family.candidates(problem, H100)
        own = set(variants_of(family, problem, H100, [best]))
        for rival in [*rivals[:3], *rivals[-1:]]:
            chosen = set(variants_of(family, problem, H100, [rival]))
            taken, recipe = reuse.preferred(family, problem, H100, best, chosen)
            used = {lower(launch, "cuda").variant for launch in recipe.launches}
            if rival.microseconds < margin * best.microseconds:
                assert used <= chosen
            assert taken.microseconds <= margin * best.microseconds + 10 * (sizes is Sizes.VARYING)
            outcomes.add(used == own)
    assert outcomes == {False, True}


@pytest.mark.parametrize("sizes", Sizes)
def test_a_large_bias_gradient_is_never_left_to_a_few_blocks(monkeypatch, sizes):
    monkeypatch.setattr(callers, "sizes", lambda: sizes)
    problem = load_cases()[0].problem("last", "wgrad")
    bias = View(problem.w.slot, "bf16", problem.y.shape[1:2], (1,), True)
    problem = problem._replace(direction=BIAS_GRAD, x=problem.y, w=bias)
    best, serial = family.candidates(problem, H100)
    chosen = set(variants_of(family, problem, H100, [serial]))
    assert reuse.preferred(family, problem, H100, best, chosen)[0].config.num_splits > 1


@pytest.mark.parametrize(
    ("side", "channels", "is_served"),
    [(72, 256, True), (56, 256, True), (88, 256, False), (64, 16, False)],
)
def test_a_tuning_record_serves_nearby_sizes(new_process, side, channels, is_served):
    def problem_of(side, channels):
        x, w = (
            torch.empty(s, dtype=torch.bfloat16, device="meta")
            for s in ((8, channels, side, side), (256, channels, 3, 3))
        )
        geometry = Geometry((1,), (1,), (1,), False, (0,), 1)
        return CONVOLUTION.describe(ConvArgs(x, w, None, geometry), H100).tasks[0].problem

    card, tuned, other = (
        Handle(torch.device("cpu"), H100),
        problem_of(64, 256),
        problem_of(side, channels),
    )
    default = family.candidates(other, H100, only_best=True)[0]
    winner = next(c for c in family.candidates(tuned, H100) if c.config.tile != default.config.tile)
    key, config = identity.record_key(family, tuned, H100), identity.plain(winner.config)
    card.store.put(Record(key, "", winner.solver, config, 1.0, 2.0))
    chosen = planner.choose(card, family, other, Choice("auto"))
    assert chosen.config.tile == (winner if is_served else default).config.tile


def test_every_task_keeps_a_plan_when_other_kernels_are_at_hand():
    copy = repack_family.RepackProblem(View(0, "fp16", (2, 32, 64), (2048, 64, 1)))
    tasks = [task for case in benchmark_cases()[::7] for task in case.tasks(case.layouts[0], "fwd")]
    for kind, problem, *_ in [(repack_family.family, copy), *tasks]:
        best = kind.candidates(problem, H100, only_best=True)[0]
        taken, recipe = reuse.preferred(kind, problem, H100, best, {"another kernel"})
        assert recipe.launches
        assert taken.microseconds <= 1.03 * best.microseconds
