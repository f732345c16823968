"""A first run: stock serves a call until its kernels are ready, unless the call has to wait."""

import contextlib
import copy
import gc
import pickle
import time

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_right, exact, handle, randn
from slow_compiler import SlowCompiler
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import stridewise
from stridewise import functional
from stridewise.core.family import Family
from stridewise.core.notices import StridewiseWarning
from stridewise.device.arch import TARGETS
from stridewise.ops.attention.family import family as attention
from stridewise.ops.conv.family import family as conv
from stridewise.ops.families import benchmark_cases, family_named
from stridewise.runtime import callers
from stridewise.runtime.dispatch import deferral, reuse
from stridewise.runtime.verify import spot_check

pytestmark = pytest.mark.usefixtures("new_process")

_reference_for = deferral._reference_for


@pytest.fixture
def compiler(monkeypatch):
    monkeypatch.setattr(conv, "require_gain", lambda *_: None)
    return SlowCompiler(monkeypatch)


def convolve(length=9):
    """Who took a convolution, whose result must be right."""
    x, w = randn(1, 4, length), randn(4, 4, 3)
    with stridewise.trace() as trace:
        y = F.conv1d(x, w)
    assert_right(y, F.conv1d(exact(x), exact(w)))
    return trace.calls[0].reason or "ours"


def test_stock_serves_until_the_kernels_arrive_with_one_notice_at_each_end(compiler, capsys):
    stridewise.enable()
    assert [convolve(), convolve(), convolve(11)] == [deferral.REASON] * 3
    assert capsys.readouterr().err.count("in the background") == 1
    compiler.finish()
    assert [convolve(), convolve(11), convolve(13)] == ["ours"] * 3
    assert capsys.readouterr().err.count("are ready") == 1
    assert (compiler.awaited, compiler.guessed, handle().checks_run) == (set(), set(), 1)


def test_a_worker_computes_the_reference(compiler, monkeypatch):
    monkeypatch.setattr(deferral, "_reference_for", _reference_for)
    stridewise.enable()
    assert convolve() == deferral.REASON
    monkeypatch.setattr(spot_check, "make_trials", None)
    compiler.finish()
    deadline = time.monotonic() + 100
    while convolve() != "ours":
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert handle().checks_run == 1


def test_every_familys_reference_can_be_sent_to_a_worker():
    families = [each for each in gc.get_objects() if type(each) is Family]
    assert len(families) > 12
    for family in families:
        assert pickle.loads(pickle.dumps(family.make_trial)) is family.make_trial


def test_a_kernel_that_fails_its_check_in_the_background_is_never_used(compiler, monkeypatch):
    monkeypatch.setattr(spot_check, "trial_error", lambda *_: 9.0)
    stridewise.enable()
    with pytest.warns(StridewiseWarning, match="failed its check"):  # noqa: PT031
        while (reason := convolve()) == deferral.REASON:
            compiler.finish()
    assert "failed its check" in reason


def test_checks_take_a_bounded_share_of_the_programs_time(compiler, monkeypatch):
    stridewise.enable()
    convolve()
    compiler.finish()
    monkeypatch.setattr(deferral, "_budget", budget := deferral._Budget())
    budget._left = -100
    assert (convolve(), handle().checks_run) == (deferral.REASON, 0)
    budget._since -= 300
    assert convolve() == "ours"


def test_a_call_made_once_in_each_run_is_ours_once_it_is_compiled(compiler, new_process):
    stridewise.enable()
    assert convolve() == deferral.REASON
    compiler.finish()
    new_process()
    assert convolve() == "ours"


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "why", ["wait", "variable", "triton", "deterministic", "faulty", "library off", "search"]
)
def test_a_call_waits(compiler, monkeypatch, why):
    if why == "variable":
        monkeypatch.setenv("STRIDEWISE_WAIT", "1")
    monkeypatch.setattr(conv, "vendor_is_faulty", lambda *_: why == "faulty")
    monkeypatch.setattr(conv, "vendor_is_on", lambda: why != "library off")
    monkeypatch.setattr(conv, "stock_can_stand_in", lambda *_: why != "search")
    stridewise.enable(wait=why == "wait", backend="triton" if why == "triton" else None)
    with deterministic() if why == "deterministic" else contextlib.nullcontext():
        assert convolve() == "ours"
    assert compiler.awaited


def test_neither_miopen_nor_a_large_math_attention_stands_in():
    amd, nvidia = TARGETS["gfx1100"], TARGETS["sm_90"]
    for family in map(family_named, ("conv", "norm", "rnn", "ctc")):
        assert [family.stock_can_stand_in(None, arch) for arch in (amd, nvidia)] == [False, True]
    problems = [c.tasks("", "fwd", "bf16", nvidia)[0].problem for c in benchmark_cases("attention")]
    problem = max(problems, key=lambda problem: problem.rows * problem.keys)
    libraries = [problem._replace(library=name) for name in ("MATH", "FLASH")]
    assert [attention.stock_can_stand_in(each, nvidia) for each in libraries] == [False, True]


def test_cudnn_does_not_search_for_a_call_that_will_be_ours(compiler, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    seen = []
    with deferral.standing_in():
        seen.append(torch.backends.cudnn.benchmark)
    assert [*seen, torch.backends.cudnn.benchmark] == [False, True]


class Recurrent(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, 2, **options)

    def forward(self, x):
        return self.lstm(x.flatten(2).permute(2, 0, 1)[:3])[0]


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x)


def convolutional():
    layers = [nn.Conv2d(4, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Dropout(0.3), nn.Conv2d(8, 4, 1))


MODELS = {
    "plain": convolutional,
    "kept": lambda: stridewise.channels_last(convolutional()),
    "fused": lambda: stridewise.fuse(convolutional()),
    "attention": Attention,
    "lstm": lambda: Recurrent(dropout=0.3),
    "projected": lambda: Recurrent(proj_size=2),
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_kernels_may_arrive_before_a_checkpoints_recomputation(compiler, name, reentrant):
    model, x = MODELS[name]().to(DEVICE), randn(2, 4, 4, 4).requires_grad_()
    stridewise.enable(keep_channels_last=name == "kept")
    outputs = []

    def noted(x):
        outputs.append(y := model(x * 1))
        return y.square()

    for _ in range(3):  # a recomputation must repeat its forward pass, masks and all
        with torch.utils.checkpoint.set_checkpoint_early_stop(False), stridewise.trace() as trace:
            y = checkpoint(noted, x, use_reentrant=reentrant)
        compiler.finish()
        model(x.detach().requires_grad_())  # a call outside the checkpoint may switch sides
        y.sum().backward()
        torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
        outputs.clear()
        del y
    assert deferral.REASON not in {call.reason for call in trace.calls}
    assert handle().checks_run or DEVICE == "cuda"  # there, `auto` leaves such small ones to stock


def test_gradients_are_right_whenever_the_kernels_arrive(compiler):
    model, x = convolutional().to(DEVICE).eval(), randn(2, 4, 4, 4)
    reference = copy.deepcopy(model).double()
    expected = torch.autograd.grad(reference(x.double()).square().sum(), reference.parameters())
    stridewise.enable()
    stridewise.fuse(model)
    for _ in range(4):
        with stridewise.trace() as trace:
            loss = model(x).square().sum()
            compiler.finish()
            found = torch.autograd.grad(loss, model.parameters())
        torch.testing.assert_close([g.double() for g in found], expected, atol=1e-3, rtol=1e-3)
    assert deferral.REASON not in {call.reason for call in trace.calls}
    assert not compiler.awaited


@pytest.mark.parametrize("name", ["kept", "fused"])
def test_inference_mode_is_no_checkpoint_and_does_not_wait(compiler, name):
    model = MODELS[name]().to(DEVICE).eval()
    stridewise.enable(keep_channels_last=name == "kept")
    with torch.inference_mode(), stridewise.trace() as trace:
        model(randn(2, 4, 4, 4))
    assert deferral.REASON in {call.reason for call in trace.calls}
    assert not compiler.awaited


def test_kernels_may_arrive_before_a_checkpoint_repeats_its_inference(compiler):
    norm, outputs = nn.InstanceNorm2d(4, device=DEVICE), []

    def noted(x):
        with torch.inference_mode():
            h = norm(x)
        outputs.append(y := nn.functional.dropout(h.clone(), 0.5))
        return y * x

    x = randn(2, 4, 4, 4).to(memory_format=torch.channels_last).requires_grad_()
    stridewise.enable(keep_channels_last=True)
    y = checkpoint(noted, x, use_reentrant=True)
    compiler.finish()
    y.sum().backward()
    assert outputs[0].is_contiguous()
    torch.testing.assert_close(*outputs, check_stride=True)


@pytest.mark.parametrize(
    ("name", "keeps", "reentrant"),
    [("fused", True, None), ("fused", False, False), ("instance", False, True)],
)
def test_training_does_not_wait_where_both_sides_give_one_layout(compiler, name, keeps, reentrant):
    model = (MODELS[name]() if name in MODELS else nn.InstanceNorm2d(4, affine=True)).to(DEVICE)
    x = randn(2, 4, 4, 4).requires_grad_()
    stridewise.enable(keep_channels_last=keeps)
    with stridewise.trace() as trace:
        y = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
        y.sum().backward()
    assert deferral.REASON in {call.reason for call in trace.calls}
    assert not compiler.awaited


def test_under_hooks_that_we_cannot_follow_a_fused_block_waits(compiler):
    model = stridewise.fuse(convolutional().to(DEVICE))
    with saved_tensors_hooks(lambda t: t, lambda t: t), stridewise.trace() as trace:
        model(randn(2, 4, 4, 4))
    assert compiler.awaited
    assert deferral.REASON not in {call.reason for call in trace.calls if call.op == "group_norm"}


def test_a_recurrent_layers_backward_kernels_arrive_with_its_forward_ones(compiler, monkeypatch):
    monkeypatch.setattr("stridewise.ops.rnn.policy.require_worthwhile", lambda *_: None)
    layer, x = nn.GRU(4, 4, device=DEVICE), randn(3, 2, 4).requires_grad_()
    stridewise.enable()
    layer(x)
    compiler.finish()
    with stridewise.trace() as trace:
        layer(x)[0].sum().backward()
    ours = [(call.op, call.backend) for call in trace.calls if call.family == "rnn"]
    assert (ours, compiler.awaited) == ([("gru", "triton"), ("gru_backward", "triton")], set())


def test_a_wait_compiles_the_models_later_layers_and_their_gradients(compiler):
    layers = [nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 4, 1, 2), nn.GroupNorm(2, 4)]
    model = nn.Sequential(*layers).to(DEVICE)
    stridewise.enable(wait=True)
    first = []
    layers[0].register_forward_hook(lambda *_: first.extend(compiler.awaited))
    y = model(randn(2, 4, 6, 6))
    y.backward(torch.randn_like(y))
    later = compiler.awaited - set(first)
    assert len(later) > 5
    assert len(later & compiler.guessed) >= 0.7 * len(later)


def test_a_recomputation_defers_what_its_forward_pass_did_whatever_its_strides(compiler):
    x, w = randn(2, 4, 3, 3).mT.requires_grad_(), randn(4).requires_grad_()
    [expected] = torch.autograd.grad(F.silu(F.group_norm(x, 2, w)).square().sum(), x)
    stridewise.enable()

    def block(x):
        return functional.group_norm(x, 2, w, activation="silu").square(), x.exp()

    for _ in range(3):  # the unused output keeps each checkpoint alive into the next step
        with saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t), stridewise.trace() as trace:
            y, _unused = checkpoint(block, x, use_reentrant=False)
        compiler.finish()
        torch.testing.assert_close(
            torch.autograd.grad(y.sum(), x)[0], expected, atol=1e-4, rtol=1e-4
        )
    assert trace.calls[0].backend == "triton"


def test_a_call_waits_if_stock_is_faulty_on_a_task_whose_kernels_are_ready(compiler, monkeypatch):
    monkeypatch.setattr(conv, "vendor_is_faulty", lambda p, _: p.direction == "input_grad")
    x, w = randn(1, 4, 9).requires_grad_(), randn(4, 4, 3)
    stridewise.enable()
    F.conv1d(x, w).sum().backward()
    with stridewise.trace() as trace:
        F.conv1d(x, w.requires_grad_()).sum().backward()
    assert {call.backend for call in trace.calls if call.op == "convolution_backward"} == {"triton"}


@pytest.mark.parametrize("cached", [False, True])
def test_a_short_call_on_yet_another_size_gets_no_new_kernel(
    compiler, monkeypatch, new_process, cached
):
    monkeypatch.setattr(reuse, "_SHORT_US", float("inf"))
    stridewise.enable(wait=True)
    if cached:
        assert convolve() == "ours"
        new_process()
    monkeypatch.setattr(callers, "sizes", lambda: callers.Sizes.VARYING)
    monkeypatch.setattr(callers, "starts_to_vary", lambda: False)
    assert "would not repay" in convolve()
