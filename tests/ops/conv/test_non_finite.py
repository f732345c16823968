"""Infinities and NaN reach just the results that read them, by every solver and route."""

import pytest
import torch
from conv_helpers import best_of_each, case
from helpers import ON_GPU, assert_right, handle, sized

from stridewise.device.arch import TARGETS
from stridewise.ops.common.case import LAYOUTS
from stridewise.ops.conv.cases import load_cases
from stridewise.ops.conv.family import family
from stridewise.ops.conv.problem import W, X, Y
from stridewise.ops.conv.reference import make_trial, reference
from stridewise.runtime.jit.variant import lower
from stridewise.runtime.verify.tolerance import poison

INF, NAN = float("inf"), float("nan")
HOPPER = ON_GPU and handle().arch.generation == "hopper"
DENSE = {"pointer", "hopper", "halo"} if HOPPER else {"pointer"}

# Each with the solvers that it is for. No side of y is a multiple of a box, a strip or a piece.
CASES = {
    "dense": (case((3, 24, 9, 13), (8, 24, 3, 3)), DENSE),
    "dense, padded": (case((2, 24, 7, 11), (24, 24, 2, 3), 1, (0, 2), (1, 2)), DENSE),
    "dense, stride 2": (case((2, 24, 11, 14), (24, 24, 3, 3), 2, 1), DENSE),
    "dense 3-D": (case((2, 24, 4, 5, 7), (8, 24, 2, 3, 1)), DENSE),
    "depthwise": (case((2, 8, 13, 13), (8, 1, 3, 3), groups=8), {"depthwise"}),
    "multiplier": (case((2, 4, 15, 15), (8, 1, 3, 3), 1, 1, 2, 4), {"depthwise"}),
    "band": (case((2, 2, 5, 74), (2, 1, 2, 5), groups=2), {"band"}),
    "groups": (case((2, 16, 11, 11), (16, 4, 3, 3), 2, 0, groups=4), {"narrow"}),
    "stem": (case((2, 3, 13, 13), (16, 3, 3, 3)), {"narrow", "head"}),
    "head": (case((2, 16, 13, 13), (3, 16, 3, 3)), {"narrow", "head"}),
    "patch": (case((2, 3, 9, 14), (16, 3, 4, 4), 4), {"patch"}),
}


def fixups(problem, arch, candidate):
    launches = family.build(problem, arch, candidate).launches
    return [launch for launch in launches if launch.kernel.endswith("wgrad_nan_fixup")]


def plant(tensor):
    """At the first and last position, and within. Each of the three has a channel of its own."""
    spatial = tensor.shape[2:]
    tensor[(-1, -1, *[-1] * len(spatial))] = INF
    tensor[(0, 0, *[0] * len(spatial))] = NAN
    if tensor.shape[1] > 2:
        tensor[(0, 1, *[n // 2 for n in spatial])] = -INF


def results_of(problem, trial, solvers):
    """Each route of these solvers, with its result."""
    on = handle()
    found = best_of_each(problem, lambda c: (c.solver, c.config.route))
    found = [c for c in found if c.solver in solvers]
    assert found
    for candidate in found:
        result = poison(trial.results[0])
        on.bind(candidate, family.build(problem, on.arch, candidate)).run(trial.addresses)
        yield candidate, result.cpu()


def tap_by_tap(problem, trial):
    operands = [t if t is None else t.cpu() for t in trial.operands]
    return reference(problem, operands, torch.float64)


def assert_same(candidate, result, expected, where=True):
    special, finite = ~expected.isfinite() & where, expected.isfinite() & where
    assert torch.equal(result.isfinite() & where, finite), candidate
    torch.testing.assert_close(result[special].double(), expected[special], equal_nan=True)
    assert_right(result[finite], expected[finite])


def layouts_of(name):
    return ["first"] if name == "band" else LAYOUTS


@pytest.mark.parametrize("name", CASES)
def test_a_weight_gradient_with_non_finite_input(name):
    (example, solvers), started = CASES[name], set()
    for layout in layouts_of(name):
        problem = example.problem(layout, "wgrad", "fp16")
        trial = make_trial(problem, handle().device)
        plant(trial.operands[X])
        expected = tap_by_tap(problem, trial)
        for candidate, result in results_of(problem, trial, solvers):
            assert_same(candidate, result, expected)
            launches = fixups(problem, handle().arch, candidate)
            if "~" not in candidate.config.route and any(launch.grid for launch in launches):
                started.add(candidate.solver)
    if HOPPER and "hopper" in solvers:
        assert "hopper" in started, "no box overhangs"


@pytest.mark.parametrize(("which", "slot"), [("fwd", X), ("dgrad", Y), ("wgrad", Y)])
@pytest.mark.parametrize("name", sized(CASES, ["dense", "depthwise", "band", "groups", "head"]))
def test_any_other_non_finite_activation(name, which, slot):
    example, solvers = CASES[name]
    problem = example.problem(layouts_of(name)[-1], which, "fp16")
    trial = make_trial(problem, handle().device)
    plant(trial.operands[slot])
    expected, where = tap_by_tap(problem, trial), True
    if which == "wgrad" and any(problem.padding):  # a zero of the padding may count as a term
        where = expected.isfinite().flatten(1).all(1).view(-1, 1, 1, 1)
    if name == "patch" and which == "dgrad":
        solvers = {"pointer"}  # the windows leave a remainder
    for candidate, result in results_of(problem, trial, solvers):
        assert_same(candidate, result, expected, where)


@pytest.mark.parametrize("which", ["fwd", "dgrad"])
@pytest.mark.parametrize("name", ["dense", "depthwise", "band", "stem", "head"])
def test_a_non_finite_weight(name, which):
    """Where its tap falls outside the source, it may be multiplied by a zero or be left out."""
    example, solvers = CASES[name]
    problem = example.problem(layouts_of(name)[-1], which, "fp16")
    trial = make_trial(problem, handle().device)
    trial.operands[W][-1, -1, 0, -1] = INF
    expected = tap_by_tap(problem, trial)
    reached = ~expected.isfinite()
    where = reached | ~reached.flatten(2).any(2)[..., None, None]
    for candidate, result in results_of(problem, trial, solvers):
        assert_same(candidate, result, expected, where)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("spoilt", ["a sample", "a row", "the gradient"])
def test_the_fixup_of_many_columns(spoilt, dtype):
    """On a GPU, each of its loops goes round several times."""
    shape, weight = sized(((3, 4, 6, 5), (2, 4, 2, 2)), ((5, 72, 31, 29), (40, 72, 3, 3)))
    problem = case(shape, weight).problem("last", "wgrad", dtype)._replace(tf32=False)
    trial, on = make_trial(problem, handle().device), handle()
    x, _, y = trial.operands[:3]
    {"a sample": x[1], "a row": x[-1, :, -1], "the gradient": y[1, :1, 2]}[spoilt].fill_(NAN)
    (best,) = [c for c in best_of_each(problem, lambda c: c.config.route) if c.config.route == "~"]
    result = poison(trial.results[0])
    on.bind(best, family.build(problem, on.arch, best)).run(trial.addresses)
    assert_same(best, result.cpu(), tap_by_tap(problem, trial))


def test_a_forced_fixup_sums_one_column_again():
    problem = CASES["multiplier"][0].problem("last", "wgrad", "fp16")._replace(force_fixup=True)
    trial, on = make_trial(problem, handle().device), handle()
    best = next(c for c in family.candidates(problem, on.arch) if c.solver == "depthwise")
    recipe = family.build(problem, on.arch, best)
    recipe.launches = fixups(problem, on.arch, best)
    result = trial.results[0].zero_()
    on.bind(best, recipe).run(trial.addresses)
    assert result.count_nonzero() == 2
    assert_right(result[result != 0], trial.answers[0].exact[result != 0])


def test_the_fixup_is_one_kernel_which_starts_only_for_an_overhang():
    arch, variants = TARGETS["sm_90"], set()
    resnet = next(example for example in load_cases() if example.name == "resnet.3x3.14")
    examples = [(resnet, False), *[(c, True) for name, (c, _) in CASES.items() if "dense" in name]]
    for example, overhangs in examples:
        problem = example.problem("last", "wgrad")
        found = best_of_each(problem, lambda c: (c.solver, c.config.route), arch)
        (best,) = [c for c in found if (c.solver, c.config.route) == ("hopper", "")]
        (launch,) = fixups(problem, arch, best)
        assert (launch.grid > 0) == overhangs, example
        variants.add(lower(launch, arch.platform).variant)
    assert len(variants) == 1
