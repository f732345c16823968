"""One plan serves every call that its guards let through, and no other."""

import gc

import pytest
import torch
import torch.nn.functional as F
from conv_helpers import decline_weight_gradients
from helpers import DEVICE, assert_right, exact, handle, only_ours, randn, with_gradients
from torch.multiprocessing.reductions import StorageWeakRef

import stridewise
from stridewise import functional
from stridewise.core.errors import Unsupported, require
from stridewise.device.arch import TARGETS
from stridewise.ops.conv.problem import BIAS_GRAD, FORWARD
from stridewise.ops.families import family_named
from stridewise.runtime import identity
from stridewise.runtime.dispatch import planner, planning
from stridewise.runtime.launch.plan import guards_of
from stridewise.runtime.tuning.records import Record

pytestmark = pytest.mark.usefixtures("new_process", "unchecked_when_interpreted")


@pytest.fixture
def planned(monkeypatch):
    """The entry of each call that is planned."""
    entries, make_plan = [], planning.make_plan

    def noting(handle, entry, *rest):
        entries.append(entry)
        return make_plan(handle, entry, *rest)

    monkeypatch.setattr(planning, "make_plan", noting)
    return entries


def _batch_norm(module, value, x, w):
    running = [torch.full((8,), n, dtype=x.dtype, device=x.device) for n in (0.5, 2.0)]
    y = module.batch_norm(x, *running, w[0, :, 0], None, True, value, value)
    return y + sum(running)[:, None]


def _fused(name, *settings):
    def call(module, value, x, w):
        w = w if name == "conv1d" else w[..., 0] if name == "linear" else w[0, :, 0]
        if module is F:
            return (getattr(F, name)(x, *settings, w) + value * x).relu()
        return getattr(module, name)(x, *settings, w, residual=x, alpha=value, activation="relu")

    return call


def _matrices(x, w):
    return x[0], x[1], w[..., 0]


SCALARS = {
    "momentum and eps": (F, _batch_norm),
    "momentum and eps, explicitly": (functional, _batch_norm),
    "layer norm's eps": (F, lambda m, value, x, w: m.layer_norm(x, [8], w[0, :, 0], None, value)),
    "group norm's eps": (F, lambda m, value, x, w: m.group_norm(x, 2, w[0, :, 0], None, value)),
    "alpha and beta": (F, lambda _, v, x, w: torch.addmm(*_matrices(x, w), beta=v + 2, alpha=v)),
    "a convolution's alpha": (functional, _fused("conv1d")),
    "a linear layer's alpha": (functional, _fused("linear")),
    "a norm's alpha": (functional, _fused("group_norm", 2)),
}


@pytest.mark.parametrize("name", SCALARS)
def test_a_new_value_of_a_scalar_plans_nothing(name, planned):
    (module, call), tensors, grad = SCALARS[name], [randn(2, 8, 8), randn(8, 8, 1)], randn(2, 8, 8)
    grad = grad[0] if name == "alpha and beta" else grad
    counts = []
    for value in (0.5, 0.125, 0.875):
        with only_ours():
            results = with_gradients(lambda *t, v=value: call(module, v, *t), tensors, grad)
        answers = with_gradients(lambda *t, v=value: call(F, v, *t), map(exact, tensors), grad)
        for result, answer in zip(results, answers, strict=True):
            assert_right(result, answer)
        counts.append(len(planned))
    assert counts[0] == counts[-1] > 0


def test_the_factors_0_and_1_keep_their_meaning_after_others():
    a, added = randn(8, 8), torch.full((8,), torch.nan, device=DEVICE)
    with stridewise.enabled(backend="triton"):
        assert torch.addmm(added, a, a, beta=2, alpha=2).isnan().all()
        tiny = torch.addmm(added, a, a, beta=1e-50)
        assert_right(torch.addmm(added, a, a, beta=0, alpha=2), 2 * exact(a) @ exact(a))
        assert_right(
            torch.addmm(a[0], a, a, beta=1, alpha=2), 2 * exact(a) @ exact(a) + exact(a[0])
        )
        assert_right(torch.addmm(a[0], a, a, beta=2, alpha=0), 2 * exact(a[0]).expand(8, 8))
        with pytest.raises(RuntimeError, match="overflow"):
            torch.addmm(a[0], a, a, beta=2, alpha=1e39)
    torch.testing.assert_close(tiny, torch.addmm(added, a, a, beta=1e-50), equal_nan=True)


def test_a_guard_tells_every_trait_of_a_tensor_apart():
    x = torch.ones(3, 2, 1, 2)[0]
    others = [x.half(), x.to("meta"), x[:1], x[0], x.transpose(0, 2), x._neg_view(), None]
    others += [torch._efficientzerotensor(x.shape), x.as_subclass(torch.nn.Parameter)]
    others += [x.as_strided(x.shape, (2, 1, 1)), x.as_strided(x.shape, x.stride(), 1)]
    assert guards_of([x]) == guards_of([x + 1])
    assert guards_of([x])[0] not in guards_of([*others, x.clone().requires_grad_()])


def test_a_padding_value_keeps_its_sign_and_nan_is_planned_once(planned):
    x = randn(2, 4)
    with only_ours():
        padded = [F.pad(x, (1, 0), value=float(text)) for text in ("0", "-0", "nan", "nan")]
    assert [str(y[0, 0].item()) for y in padded] == ["0.0", "-0.0", "nan", "nan"]
    assert len(planned) == 3


def test_a_plan_in_use_outlives_any_number_of_others(monkeypatch, planned):
    monkeypatch.setattr("stridewise.core.cache.MAX_ENTRIES", 4)
    x = randn(4, 4)
    with only_ours():
        for size in range(1, 10):
            torch.mm(x, x), torch.mm(randn(size + 4, 4), x)
    assert len(planned) == 10


def test_stock_computes_only_the_gradient_that_is_declined(monkeypatch):
    decline_weight_gradients(monkeypatch)
    tensors, grad = [randn(2, 4, 9), randn(4, 4, 3), randn(4)], randn(2, 4, 7)
    answers = with_gradients(F.conv1d, map(exact, tensors), grad)
    for function in (F.conv1d, functional.conv1d):
        with stridewise.enabled(backend="triton"), stridewise.trace() as trace:
            results = with_gradients(function, tensors, grad)
        assert [call.reason for call in trace.calls][:3] == [None, None, "not this one"]
        for result, answer in zip(results, answers, strict=True):
            assert_right(result, answer)


@pytest.mark.parametrize("bias", [False, True])
def test_planning_a_declined_gradient_leaves_no_tensor_to_the_collector(monkeypatch, bias):
    def require_gain(problem, arch, microseconds):
        require(problem.direction in (FORWARD, BIAS_GRAD), "slower")

    monkeypatch.setattr(family_named("conv"), "require_gain", require_gain)
    leaves = [t.requires_grad_() for t in (randn(2, 4, 9), randn(4, 4, 3), randn(4))][: 2 + bias]
    gc.collect()
    gc.disable()
    try:
        with stridewise.enabled(), stridewise.trace() as trace:
            memory = StorageWeakRef((x := leaves[0] * 2).untyped_storage())
            F.conv1d(x, *leaves[1:]).backward(randn(2, 4, 7))
        del x
        assert (trace.calls[-1].reason, memory.expired()) == ("slower", True)
    finally:
        gc.enable()


@pytest.mark.parametrize(("tuned", "solved"), [("conv", False), ("gemm", True)])
def test_only_a_familys_own_records_overrule_its_early_refusal(monkeypatch, tuned, solved):
    def solve(*arguments):
        raise Unsupported("solved")

    card, x = handle(), randn(64, 64)
    monkeypatch.setattr(card, "arch", TARGETS["sm_90"])
    monkeypatch.setattr(planner, "solve", solve)
    key = identity.record_key(family_named(tuned), (), card.arch)._replace(problem={})
    card.store.put(Record(key, "", "", {}, 1, 2))
    with stridewise.enabled(), stridewise.trace() as trace:
        y = x @ x
    assert (trace.calls[0].reason == "solved") == solved
    assert_right(y, exact(x) @ exact(x))
