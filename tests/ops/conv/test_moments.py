"""Convolutions that measure their result for a norm, and norms that take those measurements."""

import pytest
import torch
from conv_helpers import best_of_each, case, with_epilogue
from helpers import assert_right, exact, handle, poisoned, randn, sized
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import stridewise
from stridewise.compiler import operators
from stridewise.core.errors import Unsupported
from stridewise.device.arch import TARGETS
from stridewise.ops.common.layouts import CHANNELS_LAST
from stridewise.ops.conv.cases import load_cases
from stridewise.ops.conv.family import family
from stridewise.ops.conv.geometry import Geometry
from stridewise.ops.conv.operator import ConvArgs
from stridewise.ops.conv.problem import Moments
from stridewise.ops.norm.signature import Norm, NormArgs
from stridewise.runtime.tuning import trials
from stridewise.runtime.verify.spot_check import find_proxy
from stridewise.runtime.verify.tolerance import poison, trial_error

# The case, its pass, and the groups of each sample; None measures the batch's channels.
CASES = {
    "ragged batch": (
        case(sized((2, 8, 9, 7), (21, 72, 45, 56)), sized((24, 8, 3, 3), (200, 72, 3, 3)), 1, 1),
        "fwd",
        None,
    ),
    "whole samples": (
        case(sized((2, 8, 16, 16), (3, 64, 256, 144)), sized((8, 8, 1, 1), (640, 64, 1, 1))),
        "fwd",
        2,
    ),
    "ragged phases": (
        case(sized((1, 8, 7, 9), (1, 96, 301, 211)), sized((8, 8, 4, 4), (64, 96, 4, 4)), 2, 1),
        "dgrad",
        4,
    ),
    "instances": (
        case(
            sized((2, 8, 4, 8, 8), (3, 32, 24, 40, 36)),
            (sized(8, 32), sized(8, 32), 3, 1, 3),
            1,
            (1, 0, 1),
        ),
        "fwd",
        sized(8, 32),
    ),
}


@pytest.mark.parametrize("dtype", sized(["fp16"], ["bf16", "fp32"]))
@pytest.mark.parametrize("name", CASES)
def test_every_tile_measures_its_result(name, dtype):
    (example, which, groups), on = CASES[name], handle()
    problem = example.problem("last", which, dtype)
    batch, channels = problem.result.shape[:2]
    problem = problem._replace(moments=Moments(batch, groups) if groups else Moments(1, channels))
    problem = with_epilogue(problem, "relu") if name == "ragged batch" else problem
    trial = family.make_trial(problem, on.device)
    found = best_of_each(problem, lambda c: (c.solver, c.solver == "hopper" and c.config.tile))
    assert ("hopper" in {c.solver for c in found}) == (on.arch.generation == "hopper")
    for candidate in found:
        results = [poison(result) for result in trial.results]
        on.bind(candidate, family.build(problem, on.arch, candidate)).run(trial.addresses)
        assert trial_error(trial, results) <= 1, candidate


@pytest.mark.parametrize("groups", [None, 2])
@pytest.mark.parametrize("side", [16, 5], ids=["measured", "perhaps measured apart"])
def test_a_mean_far_from_zero_costs_no_precision(groups, side, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_BACKEND", "triton")
    x, w = randn(2, 8, side, side, layout="last"), randn(8, 8, 1, 1)
    bias, running = randn(8) + 3000, [randn(8), randn(8).square()]
    args = ConvArgs(x, w, bias, Geometry([1, 1], [0, 0], [1, 1], False, [0, 0], 1), CHANNELS_LAST)
    answers = [t.double() for t in running]
    with stridewise.trace() as trace, poisoned():
        y, mean, variance = operators.convolution_with_moments(
            args._replace(moments=True, norm_groups=groups)
        )
        args = NormArgs(
            y, None, None, Norm(CHANNELS_LAST, groups), 1e-5, *[] if groups else running
        )
        args = args._replace(
            momentum=0.25, saves_stats=True, known_mean=mean, known_variance=variance
        )
        normed, *_ = (operators.group_norm if groups else operators.updating_batch_norm)(args)
    assert {call.backend for call in trace.calls} == {"triton"}, str(trace)
    assert side == 5 or len(trace.calls) == 2
    assert_right(y, torch.conv2d(exact(x), exact(w), exact(bias)))
    if groups:
        answer = torch.nn.functional.group_norm(exact(y), groups)
    else:
        answer = torch.nn.functional.batch_norm(exact(y), *answers, training=True, momentum=0.25)
    torch.testing.assert_close(normed.double(), answer, atol=1e-3, rtol=0)
    for result, wanted in zip(running, answers, strict=True):
        assert_right(result, wanted)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_spot_check_is_small(target):
    arch, checked = TARGETS[target], 0
    for example in [c for c in load_cases() if c.family == "dense" and not c.transposed]:
        problem = example.problem("last", "fwd")
        batch, channels = problem.result.shape[:2]
        for moments in (Moments(1, channels), Moments(batch, 8)):
            measured = problem._replace(moments=moments)
            try:
                (best,) = family.candidates(measured, arch, only_best=True)
            except Unsupported:
                continue
            variants = trials.variants_of(family, measured, arch, [best])
            assert find_proxy(arch, family, measured, best, variants)[0] != measured, example
            checked += 1
    assert checked > 20


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.tuples(*map(st.sampled_from, ([1, 2, 5], [8, 64, 136], [1, 8, 16, 63], [1, 16, 64]))),
    st.sampled_from([4, 8, 24, 96, 200, 17408]),
    st.sampled_from([1, 3]),
    st.sampled_from([None, 1, 4, "each"]),
)
def test_any_measuring_kernel_can_be_checked(shape, outs, taps, groups):
    problem = case(shape, (outs, shape[1], taps, taps), 1, taps // 2).problem("last", "fwd")
    moments = Moments(shape[0] if groups else 1, groups if groups in (1, 4) else outs)
    problem, arch = problem._replace(moments=moments), TARGETS["sm_90"]
    try:
        candidates = best_of_each(problem, lambda c: c.solver, arch)
    except Unsupported:
        reject()  # Hypothesis fails the test if that happens too often
    for candidate in candidates:
        variants = trials.variants_of(family, problem, arch, [candidate])
        assert find_proxy(arch, family, problem, candidate, variants)[0].flops < 3e9
