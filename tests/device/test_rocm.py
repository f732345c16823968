"""PyTorch's calls under `auto`, planned for an AMD card and run in the interpreter."""

import itertools
import os
import types

import pytest
import torch
import torch.nn.functional as F
from helpers import ON_GPU, assert_right, described, exact, randn, with_gradients

import stridewise
from stridewise.core import torch_switches
from stridewise.core.tensors import looks_channels_last
from stridewise.device.arch import TARGETS
from stridewise.ops.attention import policy as stock_attention
from stridewise.ops.conv.geometry import Geometry
from stridewise.ops.conv.operator import CONVOLUTION, ConvArgs
from stridewise.runtime import handle as handles
from stridewise.runtime.launch.interpreter import InterpretedKernel

pytestmark = [
    pytest.mark.skipif(ON_GPU, reason="the stand-in runs in the interpreter"),
]


class StandIn(handles.Handle):
    def _compile(self, variant):
        return None

    def _open(self, compiled, variant):
        return InterpretedKernel(variant)


@pytest.fixture
def card(request, monkeypatch, new_process, unchecked_when_interpreted):
    stand_in = StandIn(torch.device("cpu"), TARGETS[request.param]._replace(num_sms=8))
    monkeypatch.setitem(handles._handles, handles.CPU, stand_in)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(stock_attention, "_ON_NVIDIA", False)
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


@pytest.mark.parametrize("card", ["gfx942"], indirect=True)
def test_a_convolution_uses_tf32_only_if_the_program_asks(card):
    def uses_tf32():
        x, w = torch.empty(8, 64, 32, 32, device="meta"), torch.empty(64, 64, 3, 3, device="meta")
        geometry = Geometry((1, 1), (1, 1), (1, 1), False, (0, 0), 1)
        return described(CONVOLUTION, ConvArgs(x, w, None, geometry), card.arch).problem.tf32

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):  # PyTorch's default
        assert not uses_tf32()
    with torch.backends.cudnn.flags(enabled=False):
        assert not uses_tf32()
        torch.backends.cuda.matmul.allow_tf32 = True
        assert uses_tf32()


@pytest.mark.parametrize("card", ["gfx1100"], indirect=True)
def test_a_convolutions_layout_follows_the_mode_as_it_changes(card, monkeypatch):
    def miopens_rule(x, w, settings):
        suggested = os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") == "1"
        return torch.backends.cudnn.enabled and suggested and looks_channels_last(x)

    monkeypatch.setattr(torch_switches, "stock_conv_is_channels_last", miopens_rule)
    tensors, grad = [randn(1, 8, 3, 3, layout="last"), randn(8, 8, 1, 1)], randn(1, 8, 3, 3)
    for miopen, keep in itertools.product((True, False), (False, True, False)):
        with torch.backends.cudnn.flags(miopen), stridewise.enabled(keep_channels_last=keep):
            y, dx, _ = with_gradients(F.conv2d, tensors, grad)
        assert [looks_channels_last(y), looks_channels_last(dx)] == [keep, keep], miopen
        assert_right(y, F.conv2d(*map(exact, tensors)))


def test_a_rocm_device_is_known_by_its_gcn_name(monkeypatch):
    # ROCm also reports a compute capability, which would pass for Hopper's.
    properties = types.SimpleNamespace(
        name="AMD Instinct MI250X",
        gcnArchName="gfx90a:sramecc+:xnack-",
        multi_processor_count=110,
        major=9,
        minor=0,
    )
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    assert handles.arch_of(0) == TARGETS["gfx90a"]._replace(num_sms=110)
