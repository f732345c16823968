"""Without the core, a repeated call skips planning's lookups, and still gives the same bits."""

import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from conv_helpers import decline_weight_gradients, give_every_plan_a_workspace
from helpers import (
    DEVICE,
    assert_right,
    exact,
    no_memory_for_workspace,
    poisoned,
    randn,
    tf32_allowed,
)
from pairings import OPS, SIDES, Program, operands
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel

import stridewise
from stridewise.runtime.native import core, memos

pytestmark = [pytest.mark.executor("python"), pytest.mark.usefixtures("unchecked_when_interpreted")]


def served_in_full(call):
    """How many hooks did so, and the call's results."""
    with mock.patch.object(memos, "with_steps", wraps=memos.with_steps) as entered, poisoned(False):
        results = call()
    return entered.call_count, results


def trained(function, tensors):
    leaves = [t.detach().requires_grad_() for t in tensors]
    y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, y.detach().cos())


@pytest.mark.parametrize("op", ["conv2d", "batch_norm", "group_norm", "attention", "bilinear"])
def test_a_memo_serves_other_tensors_of_the_same_kind(op):
    function, first = OPS[op][0], operands(Program(op))
    second = [t.flip(0) for t in first]
    with SIDES["on"](), torch.no_grad():
        core.forget_memos()
        assert served_in_full(lambda: function(*first))[0]
        count, result = served_in_full(lambda: function(*second))
        with stridewise.trace() as trace:
            expected = function(*second)
    assert (count, {call.backend for call in trace.calls}) == (0, {"triton"})
    torch.testing.assert_close(result, expected, rtol=0, atol=0, check_stride=True)


def test_stock_gives_the_gradient_that_is_declined(monkeypatch, new_process):
    decline_weight_gradients(monkeypatch)
    for repeats in range(2):
        tensors = [randn(2, 4, 9), randn(4, 4, 3), randn(4)]
        with SIDES["on"]():
            count, results = served_in_full(lambda: trained(F.conv1d, tensors))  # noqa: B023
        assert bool(count) != bool(repeats)
        for result, answer in zip(results, trained(F.conv1d, map(exact, tensors)), strict=True):
            assert_right(result, answer)


def test_one_tensor_given_twice_does_not_stand_for_two():
    q, k, v = (randn(1, 2, 4, 8) for _ in range(3))
    with SIDES["on"]():
        F.scaled_dot_product_attention(q, q, q)
        result = F.scaled_dot_product_attention(q, k, v)
    assert_right(result, F.scaled_dot_product_attention(exact(q), exact(k), exact(v)))


def test_a_scalar_or_a_keyword_is_not_taken_from_an_earlier_call():
    q, k, v = (randn(1, 2, 4, 8) for _ in range(3))
    with SIDES["on"]():
        for value in (0.5, 0.25, 0.5):
            assert_right(F.group_norm(q, 2, eps=value), F.group_norm(exact(q), 2, eps=value))
            answer = F.scaled_dot_product_attention(exact(q), exact(k), exact(v), scale=value)
            assert_right(F.scaled_dot_product_attention(q, k, v, scale=value), answer)


def test_nor_is_a_zeros_sign_or_an_operands_alignment():
    memory = randn(1 + 4 * 8 * 8)
    with SIDES["on"]():
        for start, value in ((0, 0.0), (0, -0.0), (1, -0.0), (0, 0.0)):
            x = memory[start:][: 4 * 8 * 8].view(1, 4, 8, 8)
            y = F.pad(x, (8, 0), value=value)
            assert torch.equal(y[..., 8:], x)
            assert (y[..., :8].signbit() == torch.tensor(value).signbit().item()).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda: tf32_allowed(torch.backends.cuda.matmul),
        lambda: tf32_allowed(torch.backends.cudnn),
        lambda: torch.backends.cudnn.flags(enabled=False, allow_tf32=False),
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: torch.autocast(DEVICE, torch.bfloat16),
        torch.no_grad,
        torch.inference_mode,
        torch.autograd.graph.save_on_cpu,
        SIDES["kept"],
        stridewise.trace,
    ],
)
def test_whatever_python_reads_is_guarded(change):
    def entered():
        return bool(served_in_full(lambda: F.instance_norm(x))[0])

    x = randn(2, 4, 6)
    with SIDES["on"]():
        core.forget_memos()
        assert [entered(), entered()] == [True, False]
        with change():
            assert entered()
        assert not entered()


def test_a_memo_that_finds_no_memory_has_the_call_served_in_full(monkeypatch, new_process):
    give_every_plan_a_workspace(monkeypatch)
    x, w = randn(2, 4, 9), randn(4, 4, 3)
    with SIDES["on"]():
        F.conv1d(x, w)
        with no_memory_for_workspace():
            y = F.conv1d(x, w)
    assert_right(y, F.conv1d(exact(x), exact(w)))


def test_a_memo_keeps_no_tensor():
    x = randn(2, 4, 6)
    with SIDES["on"]():
        core.forget_memos()
        gc.disable()
        storages = [StorageWeakRef(t.untyped_storage()) for t in (x, F.instance_norm(x))]
        del x
        expired = [storage.expired() for storage in storages]
        gc.enable()
    assert expired == [True, True]
