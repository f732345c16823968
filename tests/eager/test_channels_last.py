"""`channels_last(model)`, its inverse, and finding the copies that remain."""

import copy
import io
import linecache
import os

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_right, cli, is_last, randn
from torch import nn
from torch.nn.utils import parametrizations

import stridewise

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")


def mixed():
    model = nn.ModuleDict(
        {
            "one": nn.Conv1d(4, 6, 3),
            "mono": nn.Conv1d(1, 6, 3),
            "two": nn.Conv2d(4, 6, 3, groups=2),
            "three": nn.Conv3d(4, 6, 3),
            "up": nn.ConvTranspose2d(4, 6, 2, 2),
            "patches": nn.Conv3d(3, 8, (2, 4, 4), (2, 4, 4)),
        }
    )
    model.gain = nn.Parameter(torch.randn(4, 2, 3, 3))
    return model.to(DEVICE)


def step(model, optimizer):
    optimizer.zero_grad(set_to_none=False)
    sum(p.sin().sum() for p in model.parameters()).backward()
    optimizer.step()


def test_every_rank_is_converted_in_place_and_back():
    model = mixed()
    before, parameters = copy.deepcopy(model), list(model.parameters())
    assert stridewise.channels_last(model) is model
    assert [is_last(module.weight) for module in model.values()] == [True] * 5 + [False]
    assert model.gain.is_contiguous()
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert all(map(torch.equal, model.parameters(), before.parameters()))
    stridewise.channels_first(model)
    assert [p.stride() for p in model.parameters()] == [p.stride() for p in before.parameters()]
    assert not any(module._load_state_dict_post_hooks for module in model.modules())


def test_a_fused_optimizer_goes_on_as_if_nothing_had_changed():
    model = mixed()
    twin = copy.deepcopy(model)
    pairs = [(m, torch.optim.Adam(m.parameters(), 0.1, fused=True)) for m in (model, twin)]
    for convert in (None, stridewise.channels_last, stridewise.channels_first):
        if convert:
            convert(*pairs[0])
            weight = model["three"].weight
            assert weight.grad.stride() == pairs[0][1].state[weight]["exp_avg"].stride()
            assert weight.grad.stride() == weight.stride()
        for pair in pairs:
            step(*pair)
        torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"exclude": ["nowhere"]}, ValueError, "'nowhere': the model has no such submodule"),
        ({"exclude": [nn.ReLU()]}, ValueError, "this ReLU"),
        ({"exclude": [3]}, TypeError, "cannot exclude 3"),
        ({"optimizer": "adam"}, TypeError, "must be an optimizer"),
        ({}, ValueError, "lazy convolution"),
    ],
)
def test_a_failure_changes_nothing(arguments, error, words):
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.LazyConv2d(4, 3))
    with pytest.raises(error, match=words):
        stridewise.channels_last(model, **arguments)
    assert model[0].weight.is_contiguous()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normed", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_a_computed_weight_makes_mono_input_channels_last(normed):
    conv, x = normed(nn.Conv1d(1, 8, 3)).to(DEVICE), randn(2, 1, 9)
    expected, keys = conv(x), list(conv.state_dict())
    stridewise.channels_last(stridewise.channels_last(conv))
    with stridewise.enabled(backend="triton", keep_channels_last=True):
        y = conv(x)
        y.sum().backward()
    assert is_last(y)
    assert_right(y, expected)
    assert list(conv.state_dict()) == keys
    assert all(p.grad is not None for p in conv.parameters())
    assert stridewise.channels_first(conv)(x).is_contiguous()
    assert conv.weight.stride() == (3, 3, 1)


def test_the_choice_survives_loading_copying_and_saving():
    model, file = stridewise.channels_last(mixed()), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False), model):
        twin.load_state_dict(mixed().state_dict(), assign=True)
        assert is_last(twin["two"].weight)
        stridewise.channels_first(twin).load_state_dict(mixed().state_dict(), assign=True)
        assert twin["two"].weight.is_contiguous()


def test_weights_that_share_memory_go_on_sharing_it():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3))
    model[1].weight.data = model[0].weight.data
    stridewise.channels_last(model)
    assert model[0].weight.data_ptr() == model[1].weight.data_ptr()


def test_what_a_weight_is_computed_from_is_converted_with_its_state():
    conv = parametrizations.spectral_norm(nn.Conv2d(4, 4, 3))
    optimizer, original = torch.optim.Adam(conv.parameters()), conv.parametrizations.weight.original
    step(conv, optimizer)
    stridewise.channels_last(conv, optimizer)
    assert (is_last(original), is_last(optimizer.state[original]["exp_avg"])) == (True, True)
    stridewise.channels_first(conv, optimizer)
    assert all(p.is_contiguous() for p in conv.parameters())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_choice_survives_removing_weight_norm():
    conv = stridewise.channels_last(nn.utils.weight_norm(nn.Conv1d(4, 4, 3)))
    with torch.inference_mode():
        conv.load_state_dict(conv.state_dict(), assign=True)
    nn.utils.remove_weight_norm(conv)(torch.ones(1, 4, 5)).sum().backward()
    assert is_last(conv.weight)


def test_an_excluded_container_covers_its_modules_which_may_fill_the_callers_list():
    class Caching(nn.Module):
        def forward(self, x, cache):
            cache.append(x)

    model, cache = nn.ModuleDict({"blocks": nn.ModuleList([Caching()])}), []
    stridewise.channels_last(model, exclude="blocks")
    model["blocks"][0](randn(2, 4, 3, layout="last"), cache)
    assert [x.is_contiguous() for x in cache] == [True]


class Flattening(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3), nn.InstanceNorm2d(8)

    def forward(self, x):
        own = self.conv(x).to(memory_format=torch.channels_last)
        return self.norm(own).view(len(x), -1)


@pytest.mark.parametrize("how", ["name", "type", "module"])
def test_an_excluded_module_may_call_view(how):
    model, x = nn.Sequential(nn.Conv2d(4, 8, 3), Flattening()).to(DEVICE), randn(2, 4, 7, 7)
    expected = model[1].norm(model[1].conv(model[0](x))).flatten(1)
    with stridewise.enabled(backend="triton", keep_channels_last=True):
        with pytest.raises(RuntimeError, match="view size"):
            stridewise.channels_last(model)(x)
        stridewise.channels_last(
            model, exclude=[{"name": "1", "type": Flattening, "module": model[1]}[how]]
        )
        assert (is_last(model[0].weight), is_last(model[1].conv.weight)) == (True, False)
        assert_right(model(x), expected)
        with pytest.raises(RuntimeError):
            model[1](x)
        assert is_last(F.instance_norm(randn(2, 4, 3, 3, layout="last")))


@pytest.mark.parametrize("earlier", [None, "0"])
def test_on_rocm_the_mode_sets_and_restores_pytorchs_variable(monkeypatch, earlier):
    name = "PYTORCH_MIOPEN_SUGGEST_NHWC"
    monkeypatch.delenv(name, raising=False) if earlier is None else monkeypatch.setenv(
        name, earlier
    )
    with stridewise.enabled(keep_channels_last=True):
        assert os.environ.get(name) == earlier
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with stridewise.enabled(keep_channels_last=True):
        with stridewise.enabled():
            assert os.environ.get(name) == earlier
        assert os.environ[name] == "1"
    assert os.environ.get(name) == earlier


def test_a_trace_lists_copies_largest_first_with_their_lines():
    small, large = randn(2, 4, 3, 3, layout="last").requires_grad_(), randn(2, 4, 9, 9)
    with stridewise.enabled(keep_channels_last=True), stridewise.trace(copies=True) as trace:
        for _ in range(2):
            large[:, :2].contiguous()
        (
            large.clone() / 3 + large.double() * 0.1,
            large.half(),
            large[:1].expand(3, -1, -1, -1).contiguous(),
        )
        y = F.group_norm(small, 2)
        y.reshape(2, -1)
        y.backward(y.detach())
    small.contiguous()
    assert [(c.bytes, c.count, c.shape) for c in trace.copies] == [
        (2 * 4 * 324, 2, (2, 2, 9, 9)),
        (4 * 72, 1, (2, 4, 3, 3)),
    ]
    lines = [linecache.getline(__file__, int(c.source.rpartition(":")[2])) for c in trace.copies]
    assert [line.strip() for line in lines] == ["large[:, :2].contiguous()", "y.reshape(2, -1)"]
    assert [call.backend for call in trace.calls] == ["triton"] * 2
    assert "2,592" in str(trace)


def test_a_trace_sees_a_copy_in_the_backward_pass_and_only_if_asked():
    x, grad = randn(2, 4, 3, 3, layout="last").requires_grad_(), randn(2, 4, 3, 3)
    for copies in (True, False):
        x.grad = None
        with stridewise.trace(copies=copies) as trace:
            (2 * x).backward(grad)
        assert [c.bytes for c in trace.copies] == [288] * copies


def test_run_turns_the_mode_on_and_reports_copies(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch\n"
        f"x = torch.ones(2, 5, 4, device='{DEVICE}').mT\n"
        "print(torch.nn.functional.pad(x, (1, 0)).stride())\n"
        "x.contiguous()\n"
    )
    done = cli("run", "--channels-last", "--report", script)
    assert done.stdout == "(24, 1, 4)\n", done.stderr
    rows = [line.split() for line in done.stderr.splitlines()]
    assert ["160", "1", "2x4x5", f"{script}:4"] in rows, done.stderr


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_small_depthwise_convolution_copies_nothing(dtype):
    conv = nn.Conv2d(8, 8, 3, groups=8).to(DEVICE, dtype, memory_format=torch.channels_last)
    x = randn(2, 8, 4, 4, dtype=dtype, layout="last").requires_grad_()
    grad = randn(2, 8, 2, 2, dtype=dtype, layout="last")
    with stridewise.enabled():
        conv(x).backward(grad)
        with torch.profiler.profile() as profile, stridewise.trace(copies=True) as trace:
            conv(x).backward(grad)
    assert "aten::contiguous" not in {event.name for event in profile.events()}
    assert [(call.backend, call.copies) for call in trace.calls] == [("triton", 0)] * 2
    assert not trace.copies
    assert is_last(x.grad)
