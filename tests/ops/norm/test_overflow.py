"""Finite input whose variance overflows. Welford's method, which PyTorch's CUDA kernels use, then
gives a finite mean and an infinite variance, so that a norm gives its bias."""

import pytest
import torch
import torch.nn.functional as F
from conv_helpers import best_of_each, case
from helpers import DEVICE, assert_right, exact, handle, only_ours, randn, sized, with_gradients

from stridewise.ops.conv.family import family
from stridewise.ops.conv.problem import Moments
from stridewise.ops.reduce.engine import tiling

pytestmark = [
    pytest.mark.usefixtures("unchecked_when_interpreted"),
]

INF, LARGEST = float("inf"), torch.finfo(torch.bfloat16).max
NORMS = {
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "group": lambda x, w, b: F.group_norm(x, 2, w, b),
    "instance": lambda x, w, b: F.instance_norm(x, None, None, w, b),
    "layer": lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b),
    "rms": lambda x, w, b: F.rms_norm(x, x.shape[-1:], w) + b,
}


def huge_rows(length):
    rows = torch.rand(9, length, device=DEVICE)
    rows[0] *= LARGEST
    rows[1] = (rows[1] - 0.5) * LARGEST
    rows[2] = (rows[2] / 100 - 1) * LARGEST
    rows[3] *= 1e36
    rows[4] *= 1e20
    rows[5, 0] = LARGEST
    rows[6, ::2], rows[6, 1::2] = LARGEST, -LARGEST
    rows[7, : length // 2], rows[7, length // 2 :] = -LARGEST, LARGEST
    rows[8, 0], rows[8, 1:] = -LARGEST, LARGEST
    return rows


def length_for(form):
    return 100 if form == "persistent" else sized(1100, 40_000)


def assert_infinite_variance(x, dim):
    with only_ours():
        variance, mean = torch.var_mean(x, dim)
    assert variance.tolist() == [INF] * len(variance)
    assert ((mean - exact(x).mean(dim)).abs() <= 1e-6 * exact(x).abs().mean(dim)).all()


@pytest.mark.parametrize("dim", [0, 1])
def test_the_variance_is_infinite_and_the_mean_is_right(dim, form):
    rows = huge_rows(length_for(form))
    # The interpreter's card is so small that it splits no more than four rows.
    for x in rows.chunk(3) if dim else [rows.T.contiguous()]:
        assert_infinite_variance(x, dim)


@pytest.mark.parametrize("form", ["looped"], indirect=True)
def test_the_longest_step_that_the_tuner_tries(form, monkeypatch):
    knobs = tiling._default_knobs
    monkeypatch.setattr(tiling, "_default_knobs", lambda *a: knobs(*a)._replace(vectors=16))
    assert_infinite_variance(huge_rows(sized(4500, 40_000))[:6], 1)


def test_a_variance_that_just_fits(form):
    x = randn(2, length_for(form))
    x[0, 0], x[1] = 1.5e19, x[1] * 1.2e19 / length_for(form) ** 0.5
    with only_ours():
        deviation = torch.std(x, 1)
    torch.testing.assert_close(deviation.double(), exact(x).std(1), rtol=1e-5, atol=0)


def test_a_term_that_is_not_finite_gives_nan(form):
    x = huge_rows(length_for(form))[:6]
    x[0, 0], x[1, -1], x[2, 37] = INF, -INF, torch.nan
    x[3, 41], x[4, 1:3], x[5, 0] = INF, INF, torch.nan
    for rows in x.chunk(2):  # few enough for the interpreter's card to split
        with only_ours():
            variance, mean = torch.var_mean(rows, 1)
        assert variance.isnan().all()
        assert not mean.isfinite().any()


def check_bias(name, x):
    size = x.shape[-1 if name in ("layer", "rms") else 1]
    w, b, grad = (randn(*shape, dtype=x.dtype) for shape in ([size], [size], x.shape))
    with only_ours() as trace:
        y, dx, dw, db = with_gradients(NORMS[name], [x, w, b], grad)
    bias = exact(b).requires_grad_()
    expanded = (bias if name in ("layer", "rms") else bias[:, None, None]).expand(x.shape)
    assert torch.equal(exact(y), expanded)
    assert not dx.any()
    assert not dw.any()
    assert_right(db, torch.autograd.grad(expanded, bias, exact(grad))[0])
    return trace


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_gives_its_bias(name, form):
    shape = (2, 8, 3, 8) if form == "persistent" else sized((2, 8, 5, 24), (3, 72, 61, 40))
    x = randn(*shape, dtype=torch.bfloat16, layout="last").uniform_(0, 1) * LARGEST
    assert check_bias(name, x).calls[0].solver == form


@pytest.mark.parametrize("form", ["columns"], indirect=True)
def test_a_batch_norm_by_columns_gives_its_bias(form):
    x = randn(sized(40, 600), 8, 3, 3).uniform_(0, 1) * LARGEST
    assert check_bias("batch", x).calls[0].solver == form


def test_a_convolution_measures_a_huge_result():
    problem = case((2, 8, 19, 17), (8, 8, 1, 1)).problem("last", "fwd", "bf16")
    problem, on = problem._replace(moments=Moments(1, 8)), handle()
    trial = family.make_trial(problem, on.device)
    x, w = trial.operands[:2]
    x.uniform_(0, 1).mul_(LARGEST)
    w.copy_(torch.eye(8)[..., None, None])
    for candidate in best_of_each(problem, lambda c: c.solver):
        on.bind(candidate, family.build(problem, on.arch, candidate)).run(trial.addresses)
        _, mean, variance = trial.results
        assert variance.tolist() == [[INF] * 8], candidate
        assert_right(mean[0], exact(x).mean((0, 2, 3)))
