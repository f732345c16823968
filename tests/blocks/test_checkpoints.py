"""A reentrant checkpoint draws the same masks in both passes, whichever of them can be fused."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from inspect import unwrap

import pytest
import torch
import torch.nn.functional as F
from fuse_helpers import Calling
from helpers import DEVICE, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

import stridewise
from stridewise.eager import checkpointed_inference


def convolved(self, x, is_fusable=True):
    if not is_fusable:
        random.random()  # which cannot be recorded
    return self.conv(x).relu()


def fusable_without_gradients(self, x):
    return convolved(self, x, not torch.is_grad_enabled())


def fusable_with_gradients(self, x):
    return convolved(self, x, torch.is_grad_enabled())


def attending(self, x):
    h = fusable_without_gradients(self, x).mT.contiguous()[:, None]
    return F.scaled_dot_product_attention(h, h, h, dropout_p=0.5)


def dropped(model, *arguments):
    return F.dropout(model(*arguments), 0.5)


def inferred(model, x):
    with torch.inference_mode():
        h = model(x)
    return F.dropout(h.clone(), 0.5) + x.sum()


def nested(reentrant):
    return lambda model, x: checkpoint(dropped, model, x, use_reentrant=reentrant)


def fusable_for_some_arguments(model, x):
    return torch.cat([dropped(model, x, is_fusable) for is_fusable in (True, False, True)])


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize(
    ("forward", "call"),
    [
        *[
            (forward, call)
            for forward in (fusable_without_gradients, fusable_with_gradients)
            for call in (dropped, nested(False), nested(True), inferred)
        ],
        (attending, dropped),
        (attending, inferred),
        (convolved, inferred),
        (convolved, fusable_for_some_arguments),
    ],
)
def test_a_recomputation_repeats_its_forward_pass(forward, call, keeps):
    model = stridewise.fuse(Calling(forward, conv=nn.Conv1d(16, 16, 3)))
    other, outputs = nn.Conv1d(16, 16, 3, device=DEVICE), []

    def noted(x):
        outputs.append(y := call(model, x))
        return y

    stridewise.enable(keep_channels_last=keeps)
    for _ in range(3):
        x = randn(2, 12, 16).mT.requires_grad_()
        checkpoint(other, x, use_reentrant=True)  # it notes a layout for a like input
        checkpoint(noted, x, use_reentrant=True).sum().backward()
        torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
        outputs.clear()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("fuses", [False, True])
def test_layouts_may_first_be_kept_between_the_passes(fuses, reentrant):
    model, other = (Calling(convolved, conv=nn.Conv1d(16, 16, 3)) for _ in range(2))
    x, outputs = randn(2, 12, 16).mT.requires_grad_(), []

    def noted(x):
        outputs.append(y := dropped(model, x))
        return y

    stridewise.enable()
    if fuses:
        stridewise.fuse(model)
    y = checkpoint(noted, x, use_reentrant=True)
    with stridewise.enabled(keep_channels_last=True):
        z = checkpoint(other, x, use_reentrant=reentrant)
    (y + z).sum().backward()
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)


def test_a_checkpoint_that_seeds_itself_keeps_its_layout():
    conv, outputs = nn.Conv1d(16, 16, 3, device=DEVICE), []

    def noted(x):
        h = conv(x)
        torch.manual_seed(1)
        outputs.append(y := F.dropout(h, 0.5))
        return y

    x = randn(2, 12, 16).mT.requires_grad_()
    with stridewise.enabled(keep_channels_last=True):
        y = checkpoint(noted, x, use_reentrant=True, preserve_rng_state=False)
    y.sum().backward()
    assert outputs[0].stride(1) == 1
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4, check_stride=True)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("where", ["plain", "nested", "in a thread", "with its own mode"])
@pytest.mark.parametrize(("first", "second"), [(True, None), (True, False), (False, True)])
def test_inference_in_a_checkpoint_outlasts_a_switch(first, second, where):
    conv, outputs = nn.Conv1d(16, 16, 3, device=DEVICE), []

    def mode(keeps):
        return nullcontext() if keeps is None else stridewise.enabled(keep_channels_last=keeps)

    def noted(x):
        with mode(not first if where == "with its own mode" else None):
            outputs.append(y := inferred(conv, x))
        return y

    call = partial(checkpoint, noted, use_reentrant=True)
    if where == "nested":
        call = partial(checkpoint, call, use_reentrant=True)
    x = randn(2, 12, 16).mT.requires_grad_()
    with mode(first), ThreadPoolExecutor(1) as pool:
        y = pool.submit(call, x).result() if where == "in a thread" else call(x)
    with mode(second):
        y.sum().backward()
    torch.testing.assert_close(outputs[0], outputs[-1], atol=1e-4, rtol=1e-4, check_stride=True)
    with mode(True), torch.inference_mode():
        assert conv(x).stride(1) == 1


def test_the_mode_may_first_be_switched_on_within_a_checkpoints_inference(monkeypatch):
    for name in ("__enter__", "__exit__"):
        monkeypatch.setattr(torch.inference_mode, name, unwrap(getattr(torch.inference_mode, name)))
    monkeypatch.setattr(
        checkpointed_inference, "install", cache(unwrap(checkpointed_inference.install))
    )
    conv, outputs = nn.Conv1d(16, 16, 3, device=DEVICE), []
    kept = stridewise.enabled(keep_channels_last=True)(conv.forward)

    def noted(x):
        outputs.append(y := inferred(kept, x))
        return y

    checkpoint(
        noted, x := randn(2, 12, 16).mT.requires_grad_(), use_reentrant=True
    ).sum().backward()
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4, check_stride=True)
    with torch.inference_mode():
        assert kept(x).stride(1) == 1


def test_a_compiled_function_may_break_its_graph_in_inference_mode():
    def forward(x):
        with torch.inference_mode():
            y = x + 1
            torch._dynamo.graph_break()
            return y * 2

    stridewise.enable(keep_channels_last=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        y = torch.compile(forward, backend="eager")(x := randn(3))
    assert y.is_inference()
    assert torch.equal(y, (x + 1) * 2)
