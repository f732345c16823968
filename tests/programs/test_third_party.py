"""Other libraries' models agree with stock, unchanged and channels-last."""

import copy

import pytest
import torch
from helpers import DEVICE, sized

import stridewise
from stridewise.cli.bench.step import to_channels_last
from stridewise.cli.bench.third_party import workloads

pytestmark = [
    pytest.mark.usefixtures("unchecked_when_interpreted"),
    pytest.mark.xdist_group("third party"),  # importing the libraries takes longest
]
SMALL = workloads(small=True)


def results(model, x, trains):
    model.zero_grad()
    torch.manual_seed(0)
    with torch.set_grad_enabled(trains):
        y = model(x)
    if not trains:
        return [y]
    y.sin().sum().backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return [y.detach(), torch.cat(gradients)]


@pytest.mark.parametrize(
    ("name", "last"),
    [(name, last) for i, name in enumerate(SMALL) for last in sized([i % 2 == 1], [False, True])],
)
def test_a_model_agrees_with_stock(name, last):
    build, inputs, trains, package, *_ = SMALL[name]
    try:
        pytest.importorskip(package)
    except AttributeError as error:  # it uses a name that this PyTorch has removed
        pytest.skip(f"{package} does not support this PyTorch: {error}")
    model, x = build().to(DEVICE).train(trains), inputs()[0].to(DEVICE)
    answers = results(copy.deepcopy(model).double(), x.double(), trains)
    x = to_channels_last(model, x) if last else x
    stock = results(model, x, trains)
    with stridewise.enabled(backend="triton", keep_channels_last=last), stridewise.trace() as trace:
        ours = results(model, x, trains)
    assert trace.calls
    assert {call.backend for call in trace.calls} == {"triton"}, str(trace)
    for result, theirs, answer in zip(ours, stock, answers, strict=True):
        error, stock_error = (float((t - answer).norm() / answer.norm()) for t in (result, theirs))
        assert error <= max(2 * stock_error, 2e-5)
