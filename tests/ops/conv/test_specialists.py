"""The depthwise, band, narrow, head and patch solvers."""

import pytest
import torch
import torch.nn.functional as F
from conv_helpers import best_of_each, case, check, with_epilogue
from helpers import ON_GPU, assert_right, exact, handle, randn, sized

import stridewise
from stridewise.device import arch as archs
from stridewise.eager import switch
from stridewise.ops.common.case import LAYOUTS
from stridewise.ops.conv.cases import PASSES
from stridewise.ops.conv.family import family
from stridewise.runtime.settings import Settings

N = sized(2, 9)

CASES = {
    "depthwise": {
        "3x3": case((N, 24, 9, 10), (24, 1, 3, 3), 1, 1, groups=24),
        "5x5, stride 2": case((N, 16, 11, 10), (16, 1, 5, 5), 2, 2, groups=16),
        "dilated": case((N, 12, 13, 7), (12, 1, 3, 2), 1, (3, 1), (3, 2), 12),
        "strided and dilated": case((N, 5, 14, 9), (5, 1, 3, 3), (3, 2), 1, 2, 5),
        "a multiplier": case((N, 8, 7, 6), (24, 1, 3, 2), 1, 1, groups=8),
        "1-D, 31 taps": case((3, 8, 50), (8, 1, 31), 1, 15, groups=8),
        "3-D": case((N, 8, 5, 6, 7), (8, 1, 3, 3, 2), (2, 1, 2), 1, groups=8),
    },
    "band": {
        "7x7": case((N, 3, 9, 24), (3, 1, 7, 7), 1, 3, groups=3),
        "strided and dilated": case((N, 2, 9, 80), (2, 1, 3, 5), 2, (1, 4), (1, 2), 2),
        "1-D, 31 taps": case((3, 2, 150), (2, 1, 31), 1, 15, groups=2),
        "3-D": case((N, 2, 5, 4, 16), (2, 1, 3, 2, 3), (2, 1, 1), 1, groups=2),
    },
    "narrow": {
        "4 wide": case((N, 44, 7, 8), (44, 4, 3, 3), 1, 1, groups=11),
        "24 wide, stride 2": case((N, 48, 9, 8), (48, 24, 3, 3), 2, 1, groups=2),
        "48 to 40, dilated": case((N, 96, 7, 6), (80, 48, 2, 3), 1, 2, 2, 2),
        "long rows": case((1, 16, 3, 136), (16, 8, 2, 3), 1, (1, 2), (1, 2), 2),
        "one slim group": case((N, 24, 7, 40), (32, 24, 3, 3), 1, 1),
        "3 to 5 in 1-D": case((N, 21, 30), (35, 3, 5), 1, 2, groups=7),
        "3-D": case((N, 16, 4, 5, 6), (16, 8, 3, 2, 2), (2, 1, 2), 1, groups=2),
    },
    "patch": {
        "2-D": case((N, 3, 16, 24), (40, 3, 4, 8), (4, 8)),
        "3-D, odd": case((N, 3, 4, 7, 21), (24, 3, 2, 7, 7), (2, 7, 7)),
        "1-D": case((N, 1, 60), (16, 1, 10), 10),
    },
}
EVERY = [(solver, name) for solver, cases in CASES.items() for name in cases]

# For the narrow and the head solver, each in the directions that suit it.
THIN = {
    "stem": case((N, 3, 17, 20), (40, 3, 7, 7), 2, 3),
    "RGB head": case((N, 72, 9, 70), (3, 72, 3, 3), 1, 1),
    "3-D stem": case((N, 1, 4, 6, 7), (16, 1, 3, 3, 3), (2, 1, 1), 1),
    "mono output": case((3, 16, 300), (1, 16, 7), 1, 6, 2),
}


def of_solver(
    problem, solver, key=lambda c: (c.config.route, min(c.config.tile.strip_length, 1)), arch=None
):
    found = best_of_each(problem, lambda c: (c.solver, key(c)), arch)
    return [c for c in found if c.solver == solver]


def layouts_of(solver):
    return ["first"] if solver == "band" else LAYOUTS


@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize(("solver", "name"), EVERY)
def test_values_by_every_route(solver, name, which):
    for layout in layouts_of(solver):
        problem = CASES[solver][name].problem(layout, which)
        found = of_solver(problem, solver)
        check(problem, found if ON_GPU else [c for c in found if not c.config.route])


@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", THIN)
def test_few_channels(name, layout, which):
    problem = THIN[name].problem(layout, which, "fp16")
    few_results = which != "wgrad" and problem.filter.shape[0] < 8
    check(problem, of_solver(problem, "head" if few_results else "narrow")[: sized(1, None)])


@pytest.mark.parametrize("which", ["fwd", "dgrad"])
@pytest.mark.parametrize("solver", [*CASES, "head"])
def test_epilogue(solver, which):
    if solver == "head":
        example = THIN["stem" if which == "dgrad" else "RGB head"]
    else:
        example = list(CASES[solver].values())[1]
    problem = with_epilogue(example.problem(layouts_of(solver)[0], which), "silu")
    check(problem._replace(force_fixup=True), of_solver(problem, solver)[:1])


@pytest.mark.parametrize("solver", CASES)
def test_split_weight_gradient(solver):
    problem = next(iter(CASES[solver].values())).problem("first", "wgrad")
    found = of_solver(problem, solver)[:1]
    check(problem, [c._replace(config=c.config._replace(num_splits=3)) for c in found])


@pytest.mark.parametrize("dtype", ["fp16", pytest.param("fp32", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize("solver", [*CASES, "head"])
def test_every_tile_of_a_gpu(solver, which, dtype):
    """Without one, their logic."""
    if solver == "head":
        example, which = (THIN["stem"], which) if which == "dgrad" else (THIN["RGB head"], "fwd")
    else:
        example = next(iter(CASES[solver].values()))
    if not ON_GPU:
        example = example._replace(
            input=(1, example.input[1], example.weight[2], *example.input[3:])
        )
    for layout in layouts_of(solver)[: 2 if ON_GPU or solver == "depthwise" else 1]:
        problem = example.problem(layout, which, dtype)
        arch = handle().arch if ON_GPU else archs.TARGETS["sm_90"]
        found = of_solver(problem, solver, lambda c: (c.config.tile, c.config.route == ""), arch)
        check(problem, [c for c in found if c.config.route == ""][: sized(2, None)])


@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
@pytest.mark.parametrize(
    ("solver", "shape", "weight", "groups"),
    [
        ("narrow", (2, 16, 6, 8), (16, 4, 3, 3), 4),
        ("band", (2, 2, 9, 16), (2, 1, 3, 5), 2),
        ("depthwise", (2, 8, 9, 8), (8, 1, 3, 3), 8),
        ("head", (2, 16, 6, 9), (3, 16, 3, 3), 1),
    ],
)
def test_an_infinity_reaches_only_the_outputs_that_read_it(solver, shape, weight, groups, bad):
    x, w = randn(*shape, dtype=torch.float16), randn(*weight, dtype=torch.float16)
    x[1, 1, 4, 3] = bad
    with switch.restoring(), stridewise.trace() as trace:
        switch.switch_to(Settings("triton", solver=solver))
        y = F.conv2d(x, w, padding=1, groups=groups).cpu()
    assert trace.calls[0].solver == solver
    expected = F.conv2d(exact(x).cpu(), exact(w).cpu(), padding=1, groups=groups)
    finite = expected.isfinite()
    torch.testing.assert_close(y[~finite].double(), expected[~finite], equal_nan=True)
    assert_right(y[finite], expected[finite])


@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_filter_as_large_as_its_input_is_one_tap(layout, which):
    problem = case((sized(5, 300), 3, 2, 4, 7), (24, 3, 2, 4, 7), (2, 4, 7)).problem(layout, which)
    found = best_of_each(problem, lambda c: c.solver)
    assert {c.solver for c in found} <= {"pointer", "hopper", "halo"}
    assert not family.build(problem, handle().arch, found[0]).copies
    check(problem, found)


SCALED = [(solver, next(iter(cases.values()))) for solver, cases in CASES.items()]
SCALED += [("head", THIN["RGB head"]), ("pointer", case((N, 32, 6, 7), (40, 32, 3, 3), 1, 1))]


@pytest.mark.parametrize(("solver", "example"), SCALED, ids=[solver for solver, _ in SCALED])
def test_an_epilogue_with_a_scale(solver, example):
    problem = with_epilogue(example.problem(layouts_of(solver)[0], "fwd"), "relu", scaled=True)
    found = of_solver(problem, solver)
    if solver == "pointer":  # split-K applies it in another kernel, and Hopper has its own
        found += [found[0]._replace(config=found[0].config._replace(num_splits=2))]
        found += of_solver(problem, "hopper", lambda c: c.config.tile.swap_ab)
    check(problem._replace(force_fixup=True), found)
    if solver == "patch":
        problem = with_epilogue(example.problem("first", "dgrad"), None, scaled=True)
        check(problem, of_solver(problem, solver))
