"""What `fuse` leaves to the hooks or to stock, because it would gain nothing."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from fuse_helpers import Calling, check, fusions, reasons
from helpers import randn
from torch import nn

import stridewise
from stridewise.blocks import lowering
from stridewise.fusion.nodes import value
from stridewise.ops.conv.operator import CONVOLUTION

LAST = torch.channels_last


@pytest.mark.parametrize(
    ("trains", "is_enabled", "fused"),
    [(True, True, []), (True, False, ["layouts alone"]), (False, True, ["1 activation"])],
)
def test_a_lone_convolution_with_nothing_fused_is_left_to_the_hooks(trains, is_enabled, fused):
    stridewise.ops.families.selection.prefer("norm", "auto")
    model = Calling(lambda self, x: F.gelu(self.conv(x)), conv=nn.Conv1d(8, 8, 3))
    with stridewise.enabled() if is_enabled else contextlib.nullcontext():
        trace = check(model, randn(2, 8, 12), training=trains)
    assert fusions(trace) == fused
    assert [call.op for call in trace.calls if call.family == "conv" and call.solver]


def test_decoding_after_a_fused_prompt_costs_no_guards(monkeypatch):
    monkeypatch.setattr(lowering, "_is_large", lambda node, times=1: value(node).numel() > 8)
    stridewise.ops.families.selection.prefer("norm", "auto")
    model = stridewise.fuse(Calling(lambda self, x: F.silu(x + 1) * (x + 2)))
    with torch.inference_mode():
        with stridewise.trace() as trace:
            model(randn(4, 8)), model(x := randn(1, 8)), model(x)
        assert fusions(trace) == ["1 gate"]
        monkeypatch.delattr("stridewise.blocks.block.Block._find")
        assert torch.equal(model(x), F.silu(x + 1) * (x + 2))


def test_a_small_norm_alone_is_left_and_then_costs_no_guards(monkeypatch):
    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)

    monkeypatch.setattr("stridewise.blocks.lowering._is_large", lambda node, times=1: False)
    stridewise.ops.families.selection.prefer("norm", "auto")
    model, x = stridewise.fuse(Calling(forward)), randn(2, 8)
    with stridewise.trace() as trace:
        model(x), model(x)
    assert set(reasons(trace)) == {"not fused: fusing it would save less time than its guards take"}
    monkeypatch.delattr("stridewise.blocks.block.Block._find")
    assert torch.equal(model(x), forward(None, x))


def test_a_convolution_whose_gradient_is_the_vendors_stays_pytorchs_op(monkeypatch):
    monkeypatch.setattr(
        "stridewise.fusion.gains.is_ours", lambda operator, *rest: operator is CONVOLUTION
    )
    model = Calling(lambda self, x: self.conv(x), conv=nn.Conv2d(8, 8, 3, padding=1))
    stridewise.fuse(model.to(memory_format=LAST))
    with stridewise.trace() as trace:
        y = model(randn(2, 8, 4, 4))
    assert (fusions(trace), len(trace.calls)) == (["layouts alone"], 1)
    assert y.requires_grad


def test_a_stem_that_is_left_to_stock_saves_no_copy_of_the_input(monkeypatch):
    is_ours = lowering._is_wholly_ours
    monkeypatch.setattr(
        "stridewise.blocks.lowering._is_wholly_ours",
        lambda conv, args: args.x.shape[1] > 3 and is_ours(conv, args),
    )
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1))
    x, saved = randn(2, 3, 8, 8), []
    assert fusions(check(model, x, training=True))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(x)
    assert [t.data_ptr() for t in saved if t.shape == x.shape] == [x.data_ptr()]
    assert all(t.is_contiguous(memory_format=LAST) for t in saved if t.shape == (2, 8, 6, 6))
