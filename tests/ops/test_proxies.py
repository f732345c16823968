"""A spot check is small whatever the problem, or else the candidate is passed over."""

import itertools
import random
from math import prod

import pytest
import torch
import torch.nn.functional as F
from any_problem import MAKERS, any_problems
from helpers import assert_right, described, exact, handle, only_ours, randn

import stridewise
from stridewise.device.arch import TARGETS
from stridewise.ops.attention import proxy as attention_proxy
from stridewise.ops.attention.operator import ATTENTION
from stridewise.ops.attention.signature import AttentionArgs, Options
from stridewise.ops.conv.cases import ConvCase
from stridewise.ops.conv.family import family as conv
from stridewise.ops.families import benchmark_cases
from stridewise.ops.layout.operator import UPSAMPLE, UpsampleArgs
from stridewise.runtime.jit.variant import lower
from stridewise.runtime.verify import spot_check
from stridewise.runtime.verify.spot_check import NoProxy, find_proxy, views_in
from stridewise.runtime.verify.tolerance import poison, trial_error


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def proxy_of(arch, family, problem, best=None):
    best = best or family.candidates(problem, arch, only_best=True)[0]
    launches = family.build(problem, arch, best).launches
    variants = [lower(launch, arch.platform).variant for launch in launches]
    small, recipe, launches = find_proxy(arch, family, problem, best, variants)
    assert [launch.variant for launch in launches] == variants
    return small, recipe


def elements(problem):
    return sum(prod(view.shape) for view in views_in(problem))


def assert_solved(family, problem, candidate):
    card = handle()
    trial = family.make_trial(problem, card.device)
    results = [poison(result) for result in trial.results]
    card.bind(candidate, family.build(problem, card.arch, candidate)).run(trial.addresses)
    assert trial_error(trial, results) <= 1, problem


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("kind", MAKERS)
def test_any_problem_is_checked_on_a_small_one_or_not_at_all(kind, target):
    arch, passed_over = TARGETS[target], []
    for family, problem, best in itertools.islice(any_problems(kind, random.Random(1), arch), 150):
        try:
            small, recipe = proxy_of(arch, family, problem, best)
        except NoProxy:
            passed_over.append(family.describe(problem))
            continue
        assert 0 < elements(small) <= 24e6, problem
        assert sum(view.span for view in views_in(small)) <= 64e6, problem
        assert getattr(small, "flops", 0) <= 2e10, problem
        assert sum(recipe.scratch.values()) <= 128 << 20, problem
    # Filters of thousands of taps, and wide dilations, cannot shrink.
    assert len(passed_over) <= {"conv": 7, "norm": 1}.get(kind, 0), passed_over


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_problems_of_real_programs_that_shrink_awkwardly(target):
    wide = meta(2, 4096, 3 * 128, 128).transpose(1, 2)[:, :128]  # of a fused projection
    causal, long = Options(causal=True), meta(8, 32, 8192, 128)
    vast = ConvCase("", "", (512, 96, 224, 224), (96, 1, 7, 7), *[(1, 1)] * 3, False, (0, 0), 96)
    for family, problem, *_ in (
        described(UPSAMPLE, UpsampleArgs(meta(32, 184, 256, 256), (8, 8), [None] * 2, False)),
        described(
            UPSAMPLE,
            UpsampleArgs(meta(8, 64, 1024, 1024), (1024, 1024), [None] * 2, False, (8, 64, 2, 2)),
        ),
        described(ATTENTION, AttentionArgs(long, long, long, None, causal)),
        described(ATTENTION, AttentionArgs(wide, wide, wide, None, causal)),
        (conv, vast.problem("last", "fwd")),
    ):
        assert elements(proxy_of(TARGETS[target], family, problem)[0]) < 8e6, problem


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_every_benchmarked_product_and_attention_has_a_proxy(target):
    for case in benchmark_cases("gemm", "attention"):
        for layout, which in itertools.product(case.layouts, case.passes):
            for family, problem, *_ in case.tasks(layout, which):
                assert elements(proxy_of(TARGETS[target], family, problem)[0]) < 12e6, case


@pytest.mark.parametrize("kind", ["layout", "pool", "resample", "grid", "nll", "pointwise", "sync"])
def test_a_proxy_with_new_scales_and_paddings_is_a_sound_problem(kind):
    arch, solved = handle().arch, 0
    for family, problem, best in any_problems(kind, random.Random(2), arch):
        *_, (small, adapted) = (problem, best), *family.proxies(problem, arch, best)
        if elements(small) < 40_000:
            assert_solved(family, small, adapted)
            if (solved := solved + 1) == 12:
                break


def test_two_batches_may_share_the_gaps_between_rows():
    q = meta(2, 50, 24, 16).transpose(1, 2)
    family, problem, *_ = described(ATTENTION, AttentionArgs(q, q, q))
    best = family.candidates(problem, handle().arch, only_best=True)[0]
    small, adapted = attention_proxy._proxy(problem, best, 2, 1)
    assert small.q.strides[0] < 2 * small.q.strides[2]
    assert_solved(family, small, adapted)


def test_a_candidate_with_no_proxy_is_passed_over_uncompiled(monkeypatch, new_process):
    x, w, refused, build = randn(1, 4, 5, 5), randn(4, 4, 3, 3), [], conv.build

    def with_a_vast_workspace_at_first(problem, arch, candidate):
        recipe = build(problem, arch, candidate)
        refused.append(candidate.config[:2])
        if candidate.config[:2] == refused[0]:
            recipe.scratch[20] = 1 << 40
        return recipe

    monkeypatch.setattr(conv, "build", with_a_vast_workspace_at_first)
    with only_ours():
        y = F.conv2d(x, w)
    assert len(set(refused)) > 1
    assert set(handle().kernels) == handle().checked
    assert_right(y, F.conv2d(exact(x), exact(w)))


def test_with_no_proxy_at_all_stock_answers_quietly(monkeypatch, new_process):
    monkeypatch.setattr(spot_check, "MAX_TAPS", 8)
    x, w = randn(1, 4, 5, 5), randn(4, 4, 3, 3)
    with stridewise.enabled(backend="triton"), stridewise.trace() as trace:
        y = F.conv2d(x, w)
    assert "modest size" in trace.calls[0].reason
    assert not handle().kernels
    assert_right(y, F.conv2d(exact(x), exact(w)))
