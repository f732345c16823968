"""PyTorch's calls under `auto`, planned for an AMD card and run in the interpreter."""

import types

import pytest
import torch
import torch.nn.functional as F
from helpers import ON_GPU, assert_right, exact, randn, with_gradients

import stridewise
from stridewise.ops.attention import stock as stock_attention
from stridewise.runtime import handle as handles
from stridewise.runtime import planner
from stridewise.runtime.arch import TARGETS
from stridewise.runtime.interpreter import InterpretedKernel
from stridewise.runtime.triton_api import KernelError, TritonKernel
from stridewise.runtime.variant import Lowered, Variant

pytestmark = [
    pytest.mark.skipif(ON_GPU, reason="the stand-in runs in the interpreter"),
    pytest.mark.families("norm", "gemm", "attention"),
]


class StandIn(handles.Handle):
    def _compile(self, variant):
        return None

    def _open(self, compiled, variant):
        return InterpretedKernel(variant)


@pytest.fixture
def card(request, monkeypatch, new_process, unchecked_when_interpreted):
    stand_in = StandIn(torch.device("cpu"), TARGETS[request.param]._replace(units=8))
    monkeypatch.setitem(handles._handles, handles.CPU, stand_in)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(stock_attention, "_ON_NVIDIA", False)
    monkeypatch.setattr(planner, "_compile_ahead", lambda *_: None)
    return stand_in


def backends(function, tensors):
    """Who took each call of a training step, whose results must be right."""
    grad = torch.randn_like(function(*tensors))
    answers = with_gradients(function, map(exact, tensors), exact(grad))
    with stridewise.enabled(), stridewise.trace() as trace:
        results = with_gradients(function, tensors, grad)
    for result, answer in zip(results, answers, strict=True):
        assert_right(result, answer)
    return [call.backend for call in trace.calls]


@pytest.mark.parametrize("card", ["gfx942", "gfx1201"], indirect=True)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: F.conv2d(x, w, stride=2), [(1, 8, 6, 6), (8, 8, 2, 2)]),
        (F.conv_transpose1d, [(1, 8, 6), (8, 8, 2)]),
        (lambda x, w: F.batch_norm(x, None, None, w, training=True), [(2, 8, 5, 5), (8,)]),
        (lambda x, w: F.group_norm(x, 2, w), [(2, 8, 5, 5), (8,)]),
    ],
    ids=["conv", "transposed", "batch norm", "group norm"],
)
def test_miopen_gets_no_call_however_small(card, function, shapes):
    assert backends(function, [randn(*shape) for shape in shapes]) == ["triton"] * 2
    assert any("num_warps" in dict(variant.options) for variant in card.kernels)


@pytest.mark.parametrize("card", ["gfx950"], indirect=True)
def test_a_plain_product_is_the_vendors(card):
    assert backends(torch.mm, [randn(24, 16), randn(16, 8)]) == ["vendor"] * 3
    assert not card.kernels


@pytest.mark.parametrize(
    ("card", "width", "ours"),
    [("gfx1151", 264, True), ("gfx1151", 64, False), ("gfx942", 264, False)],
    indirect=["card"],
)
def test_small_attention_is_ours_only_where_the_vendor_has_been_wrong(card, width, ours):
    taken = backends(F.scaled_dot_product_attention, [randn(1, 1, 20, width) for _ in "qkv"])
    assert taken == (["triton"] * 2 if ours else ["vendor"])
    assert bool(card.kernels) == ours


def test_a_rocm_device_is_known_by_its_gcn_name(monkeypatch):
    # ROCm also reports a compute capability, which would pass for Hopper's.
    properties = types.SimpleNamespace(
        gcnArchName="gfx90a:sramecc+:xnack-", multi_processor_count=110, major=9, minor=0
    )
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    assert handles.arch_of(0) == TARGETS["gfx90a"]._replace(units=110)


def test_a_grid_of_more_threads_than_hip_holds_is_refused():
    target = types.SimpleNamespace(backend="hip", warp_size=64)
    metadata = types.SimpleNamespace(target=target, num_warps=4)
    kernel = TritonKernel(types.SimpleNamespace(run=None, hash="", metadata=metadata))
    with pytest.raises(KernelError, match="more threads"):
        kernel.bind(Lowered(Variant("a:kernel", (), (), ()), 1 << 24, []))
