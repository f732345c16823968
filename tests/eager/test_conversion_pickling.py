"""A converted model that is saved whole needs Stridewise only for its excluded modules."""

import copy
import io
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from helpers import is_last, python
from torch import nn
from torch.nn.utils import parametrizations

import stridewise

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

# Saved by version 0.1.0: weight-normed, spectral-normed, transposed and excluded convolutions.
STORED = Path(__file__).parents[1] / "stored" / "converted-0.1.0.pt"


def network():
    model = nn.Sequential(
        nn.utils.weight_norm(nn.Conv2d(2, 3, 2)),
        nn.utils.spectral_norm(nn.Conv2d(3, 2, 2)),
        nn.ConvTranspose2d(2, 2, 2),
    )
    output(model.eval())  # a computed weight with a gradient function cannot be deep-copied
    return model


@torch.no_grad()
def output(model):
    return model(torch.linspace(-1, 1, 32).view(1, 2, 4, 4))


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def cloudpickled(value):
    return pytest.importorskip("cloudpickle").dumps(value)


def unpickled(value):
    return pickle.loads(pickle.dumps(value))


def assert_keeps_the_choice_until_undone(model):
    for convert, last in ((lambda model: model, True), (stridewise.channels_first, False)):
        state = {name: value.contiguous() for name, value in model.state_dict().items()}
        convert(model).load_state_dict(state, assign=True)
        output(model)
        assert [is_last(module.weight) for module in model[:3]] == [last] * 3


@pytest.mark.parametrize("dump", [saved, pickle.dumps, cloudpickled])
@pytest.mark.parametrize("twin", [lambda model: model, copy.copy, copy.deepcopy, unpickled])
def test_a_pickle_has_no_name_of_ours_and_a_copy_keeps_the_choice(twin, dump):
    model = twin(stridewise.channels_last(network()))
    assert b"stridewise" not in dump(model)
    assert_keeps_the_choice_until_undone(model)


def test_undoing_a_deep_copy_leaves_the_original_converted():
    model = stridewise.channels_last(network())
    assert_keeps_the_choice_until_undone(copy.deepcopy(model))
    assert_keeps_the_choice_until_undone(model)
    assert all(vars(a).keys() == vars(b).keys() for a, b in zip(model, network(), strict=True))


def test_a_deep_copy_of_a_parametrized_module_keeps_the_choice():
    conv = parametrizations.weight_norm(nn.Conv1d(2, 3, 2))
    state = copy.deepcopy(conv.state_dict())
    twin = copy.deepcopy(stridewise.channels_last(conv))
    twin.load_state_dict(state, assign=True)
    assert is_last(twin.weight)
    assert is_last(twin.parametrizations.weight.original1)
    torch.nn.utils.parametrize.remove_parametrizations(twin, "weight")
    assert b"stridewise" not in cloudpickled(twin)  # PyTorch leaves a local function in it


def doubled(module, inputs):
    return 2 * inputs[0]


def test_the_programs_own_hooks_and_handles_are_kept():
    model = network()
    plain = output(model)
    model.handle = model[0].register_forward_pre_hook(doubled)
    hooked = output(model)
    stridewise.channels_last(model)
    assert b"stridewise" not in saved(model)
    for twin in (unpickled(model), copy.deepcopy(model), model):
        torch.testing.assert_close(output(twin), hooked)
        twin.handle.remove()
        torch.testing.assert_close(output(twin), plain)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_an_unpickled_model_can_be_scripted():
    conv = stridewise.channels_last(nn.Conv2d(2, 3, 2))
    torch.testing.assert_close(output(torch.jit.script(unpickled(conv))), output(conv))


def test_a_converted_model_is_freed_without_the_garbage_collector():
    conv = stridewise.channels_last(nn.Conv2d(2, 3, 2))
    reference = weakref.ref(conv._load_state_dict_post_hooks)
    del conv
    assert reference() is None


def test_it_loads_and_runs_where_stridewise_cannot_be_imported(tmp_path):
    model = network()
    x = torch.randn(1, 2, 4, 4)
    y = model(x).detach()
    torch.save((stridewise.channels_last(model), x, y), tmp_path / "model.pt")
    script = (
        "import sys, torch\n"
        "sys.modules['stridewise'] = None\n"
        "model, x, y = torch.load('model.pt', weights_only=False)\n"
        "model.load_state_dict(model.state_dict())\n"
        "torch.testing.assert_close(model(x), y)\n"
    )
    done = python("-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_loading_a_model_with_an_excluded_module_is_enough_to_resume(tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.ReLU())
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(1, 2, 3, 3)).sum().backward()
    optimizer.step()
    stridewise.channels_last(model, exclude="1")
    torch.save((model, optimizer.state_dict()), tmp_path / "run.pt")
    script = (
        "import torch\n"
        "model, state = torch.load('run.pt', weights_only=False)\n"
        "optimizer = torch.optim.Adam(model.parameters())\n"
        "optimizer.load_state_dict(state)\n"
        "print(optimizer.state[model[0].weight]['exp_avg'].stride())\n"
    )
    done = python("-c", script, cwd=tmp_path)
    assert done.stdout == "(8, 1, 4, 2)\n", done.stderr


def test_a_stored_model_gives_its_output_and_is_as_good_as_a_new_one():
    stored = torch.load(STORED, weights_only=False)
    model = stored["model"]
    torch.testing.assert_close(model(stored["input"]), stored["output"])
    assert b"stridewise" not in saved(model[:3])
    assert_keeps_the_choice_until_undone(model)
    assert b"stridewise" not in saved(model)
