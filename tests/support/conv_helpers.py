"""Runs chosen candidates of a convolution between guard bands, and steers its planning."""

from helpers import assert_right, handle

from stridewise.core.errors import require
from stridewise.core.view import make_view
from stridewise.ops.common.epilogue import Epilogue
from stridewise.ops.conv.cases import ConvCase
from stridewise.ops.conv.family import family
from stridewise.ops.conv.problem import BIAS, RESIDUAL, WEIGHT_GRAD
from stridewise.ops.conv.reference import make_trial
from stridewise.runtime.dispatch import planner

GUARD = 4096


def case(x, w, stride=1, padding=0, dilation=1, groups=1):
    stride, padding, dilation = (
        v if isinstance(v, tuple) else (v,) * (len(x) - 2) for v in (stride, padding, dilation)
    )
    return ConvCase("", "", x, w, stride, padding, dilation, False, (0,) * len(stride), groups)


def with_epilogue(problem, activation, scaled=False):
    result = problem.result
    bias = make_view(BIAS, result.dtype, result.shape[1:2], (1,))
    if scaled:
        bias = make_view(BIAS, "fp32", (result.shape[1], 2), (2, 1))
    return problem._replace(
        epilogue=Epilogue(bias, result._replace(slot=RESIDUAL), 0.5, activation)
    )


def check(problem, candidates, on=None):
    on = on or handle()
    trial = make_trial(problem, on.device)
    view = problem.result
    assert candidates
    for candidate in candidates:
        memory = trial.results[0].new_full((view.span + 2 * GUARD,), float("nan"))
        result = memory.as_strided(view.shape, view.strides, GUARD)
        addresses = trial.addresses
        addresses[view.slot] = result.data_ptr()
        on.bind(candidate, family.build(problem, on.arch, candidate)).run(addresses)
        try:
            assert_right(result, trial.answers[0].exact, problem.tf32)
            assert memory[:GUARD].isnan().all()
            assert memory[-GUARD:].isnan().all()
        except AssertionError as error:
            raise AssertionError(f"{candidate} is wrong") from error


def best_of_each(problem, key, arch=None):
    best = {}
    for candidate in family.candidates(problem, arch or handle().arch):
        best.setdefault(key(candidate), candidate)
    return list(best.values())


def decline_weight_gradients(monkeypatch):
    """Leaves them to stock, with the reason "not this one"."""

    def solve(handle, family, problem, choice, ours=planner.solve):
        require(getattr(problem, "direction", None) != WEIGHT_GRAD, "not this one")
        return ours(handle, family, problem, choice)

    monkeypatch.setattr(planner, "solve", solve)


def give_every_plan_a_workspace(monkeypatch):
    def build(*arguments, build=family.build):
        recipe = build(*arguments)
        recipe.scratch[20] = 512
        return recipe

    monkeypatch.setattr(family, "build", build)
