"""Optimizer state follows its parameters' layout. The reference is a run that is not converted."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from helpers import DEVICE
from torch import nn, optim

import stridewise
from stridewise.eager import optimizer_state


class InMemoryOrder(optim.Optimizer):
    """Like a third party's fused optimizer, with its own way of loading."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if not self.state[p]:
                self.state[p]["moments"] = [torch.zeros_like(p)]
                self.state[p]["last"] = torch.zeros_like(p)
            tensors = (p, p.grad, self.state[p]["moments"][0], self.state[p]["last"])
            weight, grad, moment, last = (t.as_strided([t.numel()], [1]) for t in tensors)
            weight.sub_(moment.add_(grad) + last, alpha=0.1)
            last.copy_(grad)

    def load_state_dict(self, saved):
        for index, p in enumerate(self.param_groups[0]["params"]):
            self.state[p].update(saved["state"][index])


FUSED_ADAM = partial(optim.Adam, lr=0.1, fused=True)
OPTIMIZERS = {
    "adam": FUSED_ADAM,
    "amsgrad": partial(optim.AdamW, lr=0.1, amsgrad=True, fused=True),
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
    "adagrad": partial(optim.Adagrad, lr=0.1, fused=DEVICE == "cpu"),
    "foreach": partial(optim.RMSprop, momentum=0.9, foreach=True),
    "third party": InMemoryOrder,
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def network():
    torch.manual_seed(0)
    layers = [nn.Conv1d(3, 4, 2), nn.Conv2d(3, 4, 2), nn.Conv2d(3, 4, 1), nn.Conv3d(3, 4, 2)]
    return nn.Sequential(nn.Linear(2, 2), *layers).to(DEVICE)


def backward(model):
    model.zero_grad(set_to_none=False)
    sum((5 * p).sin().sum() for p in model.parameters()).backward()


def train(model, step, steps=1):
    for _ in range(steps):
        backward(model)
        step()


def run(make, steps, convert=lambda model: model):
    model = convert(network())
    optimizer = make(model.parameters())
    train(model, optimizer.step, steps)
    return model, optimizer


def resume(model, optimizer, saved):
    model.load_state_dict(saved[0].state_dict())
    optimizer.load_state_dict(copy.deepcopy(saved[1].state_dict()))


def assert_as_after(steps, make, model):
    torch.testing.assert_close(model.state_dict(), run(make, steps)[0].state_dict())


@every_optimizer
@pytest.mark.parametrize("earlier_steps", [0, 1, 3])
def test_state_may_be_loaded_at_any_time_after_the_conversion(make, earlier_steps):
    model, optimizer = run(make, earlier_steps, stridewise.channels_last)
    for _ in range(2):
        resume(model, optimizer, run(make, 1))
        train(model, optimizer.step)
        assert_as_after(2, make, model)


@every_optimizer
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_an_optimizer_need_not_be_passed(make, earlier_steps):
    model, optimizer = run(make, earlier_steps)
    for convert in (stridewise.channels_last, stridewise.channels_first):
        train(convert(model), optimizer.step)
    assert_as_after(earlier_steps + 2, make, model)


@every_optimizer
def test_channels_last_state_may_be_loaded_after_channels_first(make):
    model, optimizer = run(make, 1, stridewise.channels_last)
    resume(stridewise.channels_first(model), optimizer, run(make, 1, stridewise.channels_last))
    train(model, optimizer.step)
    assert_as_after(2, make, model)


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_a_converted_model_resumes(twin):
    model, optimizer = twin(run(FUSED_ADAM, 1, stridewise.channels_last))
    resume(model, optimizer, run(FUSED_ADAM, 2))
    train(model, optimizer.step)
    assert_as_after(3, FUSED_ADAM, model)


def test_accelerates_wrapper_resumes():
    accelerate = pytest.importorskip("accelerate")
    model, optimizer = run(FUSED_ADAM, 1, stridewise.channels_last)
    optimizer = accelerate.Accelerator().prepare(optimizer)
    resume(model, optimizer, run(FUSED_ADAM, 2))
    train(model, optimizer.step)
    assert_as_after(3, FUSED_ADAM, model)


def test_the_checkpoint_keeps_its_layout():
    model, optimizer = run(FUSED_ADAM, 0, stridewise.channels_last)
    saved = run(FUSED_ADAM, 1)[1].state_dict()
    optimizer.load_state_dict(saved)
    assert optimizer.state[model[2].weight]["exp_avg"].stride() == model[2].weight.stride()
    assert all(entry["exp_avg"].is_contiguous() for entry in saved["state"].values())


@pytest.mark.parametrize("passed", [False, True])
def test_state_of_other_kinds_is_left_alone(passed):
    class Sharded(torch.Tensor):
        pass

    model, optimizer = run(optim.SGD, 1)
    weight = model[2].weight
    state = {
        "flat": torch.zeros(weight.numel()),
        "piece": torch.zeros(2, *weight.shape)[1],
        "int8": torch.zeros(weight.shape, dtype=torch.uint8),
        "fp8": torch.zeros(weight.shape, dtype=torch.float8_e4m3fn),
        "sharded": torch.zeros(weight.shape).as_subclass(Sharded),
    }
    optimizer.state[weight].update(state)
    optimizer.state["calls"] = 1
    train(stridewise.channels_last(model, optimizer if passed else None), optimizer.step)
    for name, tensor in state.items():
        assert optimizer.state[weight][name] is tensor
        assert tensor.is_contiguous()


@every_optimizer
def test_a_steady_step_looks_at_nothing_and_nothing_is_kept_alive(make, monkeypatch):
    model, optimizer = run(make, 1, stridewise.channels_last)
    looks = []
    monkeypatch.setattr(optimizer_state, "_match", looks.append)
    train(model, optimizer.step, 3)
    assert not looks
    state = [t for entry in optimizer.state.values() for t in entry.values() if torch.is_tensor(t)]
    references = list(map(weakref.ref, [optimizer, *model.parameters(), *state]))
    del model, optimizer, state
    gc.collect()
    assert all(reference() is None for reference in references)


@pytest.mark.parametrize("name", ["adam", "foreach"])
def test_a_compiled_step_follows_a_conversion_and_a_load(name):
    torch.compiler.reset()
    make = OPTIMIZERS[name]
    model, optimizer = run(make, 1)
    step = torch.compile(optimizer.step, backend="eager")
    train(stridewise.channels_last(model), step)
    assert_as_after(2, make, model)
    resume(model, optimizer, run(make, 1))
    train(model, step, 2)
    assert_as_after(3, make, model)


def test_a_step_that_compiles_whole_still_does():
    class Plain(optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.sub_(p.grad, alpha=0.1)

    torch.compiler.reset()
    make = partial(Plain, defaults={})
    model, optimizer = run(make, 0, stridewise.channels_last)
    train(model, torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True))
    assert_as_after(1, make, model)


@pytest.mark.gpu
@pytest.mark.parametrize("loaded", [False, True])
def test_the_first_step_after_a_conversion_may_be_captured(loaded):
    make = partial(FUSED_ADAM, capturable=True)
    model, optimizer = run(make, 1)
    stridewise.channels_last(model)
    if loaded:
        resume(model, optimizer, run(make, 1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    train(model, graph.replay, 2)
    assert_as_after(3, make, model)
