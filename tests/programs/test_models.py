"""Whole models with every convolution ours."""

import copy

import pytest
import torch
import torchvision
from helpers import DEVICE, ROOT, cli, only_ours, python, sized

from stridewise.cli.bench.workloads import vae_decoder


def step(model, x, autocast):
    """The output, and all the gradients as one vector."""
    model = copy.deepcopy(model).to(x.dtype)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        y = model(x)
    y.to(x.dtype).square().mean().backward()
    return y.detach().double(), torch.cat([p.grad.flatten() for p in model.parameters()]).double()


def resnet50():
    model = torchvision.models.resnet50(width_per_group=sized(8, 64))
    for name, parameter in model.named_parameters():
        if "bn3.weight" in name:  # at 1, rounding noise swamps an untrained network's gradients
            torch.nn.init.constant_(parameter, 0.1)
    return model, sized((2, 3, 40, 40), (16, 3, 224, 224))


def decoder():
    return sized(lambda: vae_decoder((32, 32), 1), vae_decoder)(), sized(
        (1, 4, 6, 6), (1, 4, 32, 32)
    )


@pytest.mark.parametrize(
    ("autocast", "layout"),
    [
        (False, torch.contiguous_format),
        pytest.param(True, torch.contiguous_format, marks=pytest.mark.gpu),
        pytest.param(True, torch.channels_last, marks=pytest.mark.gpu),
    ],
    ids=["fp32", "bf16 first", "bf16 last"],
)
@pytest.mark.usefixtures("unchecked_when_interpreted")
@pytest.mark.parametrize("build", [resnet50, decoder])
def test_training_step_is_as_accurate_as_stock(build, autocast, layout):
    model, shape = build()
    model, x = (t.to(DEVICE, memory_format=layout) for t in (model, torch.randn(shape)))
    answers, stock = step(model, x.double(), False), step(model, x, autocast)
    with only_ours() as trace:
        ours = step(model, x, autocast)
    passes = [call for call in trace.calls if call.family == "conv"]
    assert len(passes) == 2 * sum(isinstance(m, torch.nn.Conv2d) for m in model.modules())
    for result, theirs, answer in zip(ours, stock, answers, strict=True):
        error, stock_error = (float((t - answer).norm() / answer.norm()) for t in (result, theirs))
        print(f"error against float64: ours {error:.2e}, stock {stock_error:.2e}")
        # In fp32 the error is that of the few ReLUs whose input changes sign, which is chance.
        assert error <= max(2 * stock_error, 1e-3)


@pytest.mark.network
def test_pretrained_resnet18_gives_stocks_top_five():
    example = ROOT / "examples" / "classify.py"
    assert "stridewise" not in example.read_text().lower()
    stock, ours = python(example), cli("run", "--backend", "triton", "--report", example)
    assert (stock.returncode, ours.returncode) == (0, 0), stock.stderr + ours.stderr
    print(ours.stdout, ours.stderr)
    tops = [[line.split("%") for line in done.stdout.splitlines()] for done in (stock, ours)]
    assert len(tops[0]) == 5
    assert "cat" in tops[0][0][1]
    for (stock_share, stock_label), (share, label) in zip(*tops, strict=True):
        assert label == stock_label
        assert float(share) == pytest.approx(float(stock_share), abs=0.3)
    report = [line.split() for line in ours.stderr.splitlines() if " convolution " in line]
    assert sum(int(row[0]) for row in report if row[3] == "triton") == 20
