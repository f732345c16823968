import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import MAIN_TARGETS, ON_GPU, REAL_MODELS, assert_right, exact, handle, only_ours, randn

import stridewise
from stridewise.core import notices
from stridewise.core.notices import StridewiseWarning
from stridewise.device import arch as archs
from stridewise.ops.common.case import LAYOUTS
from stridewise.ops.conv import proxy
from stridewise.ops.conv.cases import PASSES, load_cases
from stridewise.ops.conv.family import family
from stridewise.ops.conv.problem import WEIGHT_GRAD
from stridewise.ops.conv.ranking import SPECIALISTS
from stridewise.ops.conv.reference import reference
from stridewise.runtime import cache_files, identity
from stridewise.runtime.handle import Handle
from stridewise.runtime.jit.variant import lower
from stridewise.runtime.verify import spot_check
from stridewise.runtime.verify.tolerance import trial_error

pytestmark = pytest.mark.usefixtures("new_process")


def weight_gradient(x, grad):
    rest = (None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [False, True, False])
    return torch.ops.aten.convolution_backward(grad, x, x.new_zeros(4, 4, 3, 3), *rest)[1]


def break_kernels(monkeypatch, name, everywhere=False):
    """Puts a broken kernel in the best candidate, or in every one."""
    build = family.build

    def broken(problem, arch, candidate):
        recipe = build(problem, arch, candidate)
        offered.append(candidate.config)
        if everywhere or candidate.config == offered[0]:
            recipe.launches = [
                launch._replace(kernel=f"broken_kernels:{name}")
                if launch.kernel.endswith("implicit_gemm_wgrad")
                else launch
                for launch in recipe.launches
            ]
        return recipe

    offered = []
    monkeypatch.setattr(family, "build", broken)


@pytest.fixture
def checks(monkeypatch):
    """The faults found, one entry for each check that is run."""
    found, run = [], spot_check.run_check

    def noting(*arguments):
        found.append("")
        try:
            run(*arguments)
        except spot_check.WrongResult as fault:
            found[-1] = str(fault)
            raise

    monkeypatch.setattr(spot_check, "run_check", noting)
    return found


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("drops_the_tail", "its error is"),
        ("writes_before_its_result", "wrote outside its result"),
        ("does_not_compile", "does not (compile|launch)"),
    ],
)
def test_a_broken_kernel_is_set_aside_with_one_warning(monkeypatch, name, message):
    break_kernels(monkeypatch, name)
    x, grad = randn(1, 4, 5, 5), randn(1, 4, 3, 3)
    with only_ours(), pytest.warns(StridewiseWarning, match=message) as warnings:
        results = [
            weight_gradient(x * 0, grad),
            weight_gradient(x[..., :4], grad[..., :2]),
            weight_gradient(x, grad),
        ]
    assert len(warnings) == 1
    assert_right(results[-1], weight_gradient(exact(x), exact(grad)))


def test_with_every_kernel_broken_stock_answers(monkeypatch):
    break_kernels(monkeypatch, "drops_the_tail", everywhere=True)
    x, grad = randn(1, 4, 5, 5), randn(1, 4, 3, 3)
    with (
        stridewise.enabled(backend="triton"),
        stridewise.trace() as trace,
        pytest.warns(StridewiseWarning),
    ):
        result = weight_gradient(x, grad)
    assert "failed its check" in trace.calls[0].reason
    assert_right(result, weight_gradient(exact(x), exact(grad)))


def test_verdicts_are_stored_by_kernel_compiler_and_driver(monkeypatch, new_process, checks):
    break_kernels(monkeypatch, "drops_the_tail")

    def run_anew():
        new_process()
        notices._given.clear()
        checks.clear()
        with only_ours(), pytest.warns(StridewiseWarning, match="failed its check"):
            weight_gradient(randn(1, 4, 5, 5, layout="last"), randn(1, 4, 3, 3, layout="last"))
        return [bool(fault) for fault in checks]

    assert run_anew() == [True, False]
    assert run_anew() == []
    monkeypatch.setattr(identity, "compiler", lambda: "triton 99")
    assert run_anew() == [True, False]
    monkeypatch.setattr(Handle, "driver", "a newer driver")
    assert run_anew() == [True, False]


def test_a_damaged_verdict_means_a_new_check(new_process, checks):
    x, w = randn(1, 4, 5, 5), randn(4, 4, 3, 3)
    with only_ours():
        F.conv2d(x, w)
        for path in cache_files.json_files(cache_files.verdict_folder()):
            path.write_text('{"format": 1, "fau')
        new_process()
        with pytest.warns(StridewiseWarning, match="checked again"):
            F.conv2d(x, w)
    assert checks == ["", ""]


def test_checking_leaves_the_random_state_alone():
    x, w = randn(1, 4, 5, 5), randn(4, 4, 3, 3)
    state = torch.cuda.get_rng_state if ON_GPU else torch.get_rng_state
    before = state()
    with only_ours():
        F.conv2d(x, w)
    assert torch.equal(state(), before)


def test_an_unchecked_kernel_is_not_used_during_capture(monkeypatch):
    x, w = randn(1, 4, 5, 5), randn(4, 4, 3, 3)
    with stridewise.enabled(backend="triton"), stridewise.trace() as trace:
        for capturing in (True, False, True):
            monkeypatch.setattr(handle(), "capturing", lambda now=capturing: now)
            F.conv2d(x, w)
    assert [call.backend for call in trace.calls] == ["vendor", "triton", "triton"]
    assert "graph capture" in trace.calls[0].reason


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_proxys_are_small_and_reach_many_tiles(target):
    arch = archs.TARGETS[target]
    for case, layout, which in itertools.product(
        load_cases() + load_cases(REAL_MODELS)[::9], LAYOUTS, PASSES
    ):
        problem = case.problem(layout, which)
        best = family.candidates(problem, arch, only_best=True)[0]
        variants = [
            lower(launch, arch.platform).variant
            for launch in family.build(problem, arch, best).launches
        ]
        small, _, launches = spot_check.find_proxy(arch, family, problem, best, variants)
        assert [launch.variant for launch in launches] == variants
        assert small.flops < 2e10, case
        assert small.nbytes < 6e7, case
        pixels, tile = small.y.nbytes // small.y.shape[1] // 2, best.config.tile
        assert best.solver in SPECIALISTS or pixels > (
            tile.num_stages * tile.block_k if small.direction == WEIGHT_GRAD else tile.block_m
        ), case


def test_a_proxy_is_one_that_its_solver_accepts():
    """Growing this batch of one would give TMA a stride that is not whole vectors."""
    arch, case = archs.TARGETS["sm_90"], load_cases()[17]
    problem = case._replace(input=(1, 64, 22050), weight=(1, 64, 7)).problem("last", "wgrad")
    hopper = next(c for c in family.candidates(problem, arch) if c.solver == "hopper")
    for small, adapted in family.proxies(problem, arch, hopper):
        arguments = family.build(small, arch, adapted).launches[0].arguments
        assert all(stride % 8 == 0 for stride in arguments["t_y"].strides[1:])


def test_sums_that_cancel_by_chance_do_not_fail_a_right_kernel():
    case = load_cases()[17]._replace(
        input=(2, 1, 7), weight=(64, 1, 3), padding=(1,), dilation=(1,)
    )
    problem = case.problem("first", "wgrad", "fp32")
    problem = problem._replace(y=problem.y._replace(strides=(0, 1, 0)))
    trial = family.make_trial(problem, torch.device("cpu"), on_host=True)
    rounded = [t if t is None else t.half() for t in trial.operands]  # as TF32 rounds them
    result = reference(problem, rounded, torch.float32)
    assert trial_error(trial, [result]) <= 1


@pytest.mark.parametrize("rows", [1, 5])
def test_a_norm_of_lone_values_passes_its_check(rows, checks):
    x, weight = randn(rows, 1).requires_grad_(), randn(1).requires_grad_()
    with only_ours():
        F.layer_norm(x, [1], weight).backward(randn(rows, 1))
    assert checks == ["", ""]
    assert x.grad.count_nonzero() == 0


def test_the_checks_own_sums_do_not_overflow_fp16(monkeypatch):
    """The gradient of a sum is one value, expanded, and a proxy adds up many thousands."""
    monkeypatch.setattr(proxy, "_SUM_PIXELS", 40_000)
    x, w = randn(1, 1, 9, dtype=torch.float16), randn(64, 1, 1, dtype=torch.float16)
    grad = x.new_ones(1, 64, 1).expand(3, 64, 9)
    with only_ours():
        rest = ([64], [1], [0], [1], False, [0], 1, [False, False, True])
        sums = torch.ops.aten.convolution_backward(grad, x.expand(3, 1, 9), w, *rest)[2]
    assert sums.tolist() == [27] * 64


def test_a_first_check_may_fall_in_a_batched_backward_pass(new_process):
    x, w = randn(2, 8), randn(8, 8)
    with only_ours():
        result = torch.autograd.functional.jacobian(lambda x: (x @ w).tanh(), x, vectorize=True)
    assert_right(
        result, torch.autograd.functional.jacobian(lambda x: (x @ exact(w)).tanh(), exact(x))
    )
