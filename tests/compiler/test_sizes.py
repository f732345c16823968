"""One dynamic graph must be right at every size, whatever was chosen for the first."""

import copy

import pytest
import sympy
import torch
import torch.nn.functional as F
from compile_helpers import Rewriting, assert_close, results_of
from helpers import DEVICE, ON_GPU, exact, randn, sized
from inductor_interpreted import as_on_a_card
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.choices import InductorChoices

import stridewise
from stridewise.compiler import choices
from stridewise.compiler.backend import compile_graph

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")


@pytest.fixture(autouse=True)
def launches():
    torch.compiler.reset()
    counters.clear()
    with as_on_a_card() as made:
        yield made


def test_a_linear_layer_trains_at_a_second_batch_size(launches):
    tensors = [randn(256, 256) / 16, randn(256)]
    compiled = torch.compile(F.linear, backend=compile_graph)
    for batch in (128, 100, 3, 777, 1, 0):
        given = [randn(batch, 256), *tensors]
        answers = results_of(F.linear, map(exact, given), True)
        for result, answer in zip(results_of(compiled, given, True), answers, strict=True):
            torch.testing.assert_close(result, answer.float(), atol=1e-4, rtol=1e-4)
    assert ON_GPU or {100, 3, 777} <= {summed for _, _, summed in launches}


def rows(x):
    return x.sum(1), x.amax(1), x.var(1)


def columns(x):
    return x.sum(0), x.var(0)


def softmax_and_argmax(x):
    return x.softmax(1), x.argmax(1)


LONG = sized(1 << 17, 1 << 22)
# The first shape, the later ones, which dimensions are dynamic, and whether the first is split.
REDUCTIONS = {
    "rows that grow": (rows, (8, 4), [(3, 1001), (70, 2)], (0, 1), False),
    "split rows that shrink": (rows, (2, LONG), [(3, 5), (2, 4099)], (0, 1), True),
    "split columns that shrink": (columns, (LONG // 16, 24), [(3, 24), (1031, 24)], (0,), True),
    "persistent rows": (softmax_and_argmax, (64, 96), [(2, 96), (131, 96)], (0,), False),
    "softmax that grows": (softmax_and_argmax, (4, 16), [(4, 3), (4, 700)], (1,), False),
    "a whole tensor": (lambda x: (x.amin(),), (4, LONG), [(3, 2), (5, 999)], (0, 1), True),
}


@pytest.mark.parametrize("case", REDUCTIONS)
def test_the_first_sizes_config_and_split_are_right_at_the_others(case, launches, monkeypatch):
    function, first, later, dynamic, is_split = REDUCTIONS[case]
    split_k_options, split = [], choices._split
    monkeypatch.setattr(
        choices,
        "_split",
        lambda *a, **k: split_k_options.append(split(*a, **k)) or split_k_options[-1],
    )
    compiled = torch.compile(function, backend=compile_graph)
    with torch._inductor.config.patch(fx_graph_cache=False):
        for shape in (first, *later):
            x = randn(*shape) + 3  # a position that should be masked then changes the result
            torch._dynamo.maybe_mark_dynamic(x, dynamic)
            assert_close(compiled(x), function(exact(x)))
    assert any(num_splits > 1 for num_splits in split_k_options) == is_split
    assert counters["stats"]["unique_graphs"] == 1
    if not ON_GPU:  # a kernel with a config of ours has served every shape
        kernels = [kernel for kernel, _, _ in launches]
        assert max(map(kernels.count, kernels)) == 1 + len(later)


def test_sizes_that_depend_on_data_are_left_to_inductor():
    def function(x):
        chosen = x[x[:, 0] > 0]
        return chosen.sum(0), chosen.square().sum(1).sum(), x.sum(1)

    compiled = torch.compile(function, backend=compile_graph, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for x in (randn(50, 40), -randn(9, 33).abs(), randn(300, 7)):
            assert_close(compiled(x), function(exact(x)))


@pytest.mark.parametrize("inner", [False, True])
def test_a_split_takes_any_number_that_inductor_may_give(inner):
    def split(choosing, *sizes):
        return choosing.reduction_split_factor(torch.device(DEVICE), *sizes, inner_reduction=inner)

    ours = choices.Choices()
    for sizes in ((1 << 22, 2), (100, 256), (2, 1), (1 << 40, 1)):
        num_splits = split(ours, *map(sympy.Integer, sizes))
        assert (type(num_splits), num_splits) == (int, split(ours, *sizes))
        assert 1 <= num_splits < sizes[0]
    for sizes in ((0, 5), (1, 5), (5, 0), (1, 1)):
        assert split(ours, *map(sympy.Integer, sizes)) == split(InductorChoices(), *sizes)


def symbolic_settings(x, w):
    """Each setting is computed from a size."""
    batch, channels, length = x.shape
    y = F.conv1d(F.pad(x, (batch, 0)), w, padding=batch, groups=channels // w.shape[1])
    y = F.leaky_relu(F.conv1d(y, w), 1 / length)
    y = torch.add(F.conv1d(y, w), y[..., 2:], alpha=batch)
    y = F.group_norm(F.conv1d(F.interpolate(y, size=2 * length), w) + length, channels // 4)
    q = F.instance_norm(y, eps=1 / length).mT[:, None]
    return F.scaled_dot_product_attention(q, q, q, scale=1 / length)


def test_the_rules_take_settings_that_are_symbols(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_BACKEND", "triton")
    compiled = torch.compile(symbolic_settings, backend=Rewriting(), dynamic=True)
    tensors = [randn(2, 8, 9), nn.Parameter(randn(8, 8, 3) / 4)]  # a parameter's sizes are constant
    with stridewise.trace() as trace, torch.no_grad():
        result = compiled(*tensors)
    assert_close([result], [symbolic_settings(*map(exact, tensors))], 1e-4)
    assert "triton" in {call.backend for call in trace.calls}


def test_a_kernel_of_an_unknown_kind_keeps_inductors_config(monkeypatch):
    """Newer versions mark their nested reductions, which need blocks of a least size, this way."""

    def marking(self, kernel_cls, features, groups, kernel_kwargs):
        marked = kernel_kwargs | {"override_cooperative_reduction": False}
        kernels = (kernel_kwargs, marked)
        fixed.extend("fixed_config" in hook(self, kernel_cls, features, groups, k) for k in kernels)
        return kernel_kwargs

    fixed, hook, x = [], choices.Choices.triton_kernel_kwargs, randn(64, 96)
    monkeypatch.setattr(choices.Choices, "triton_kernel_kwargs", marking)
    with torch.compiler.config.patch(force_disable_caches=True):
        assert_close([torch.compile(lambda x: x.sum(1), backend=compile_graph)(x)], [x.sum(1)])
    assert fixed == [True, False]


def mlp(width):
    layers = nn.Linear(width, 4 * width), nn.GELU(), nn.LayerNorm(4 * width)
    return nn.Sequential(*layers, nn.Linear(4 * width, 10))


def convnet(width):
    def block(inputs, stride):
        return nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.SiLU()

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
    return nn.Sequential(*block(3, 1), *block(width, 2), nn.AvgPool2d(3, 1, 1), *head)


class Attention(nn.Module):
    def __init__(self, width, causal=False):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.causal = causal

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.out(y.transpose(1, 2).flatten(2))


class UNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.down = nn.Conv2d(3, width, 3, 1, 1), nn.Conv2d(width, width, 3, 2, 1)
        self.up, self.last = nn.Conv2d(width, width, 3, 1, 1), nn.Conv2d(2 * width, 3, 1)
        self.norm, self.attention = nn.GroupNorm(4, width), Attention(width)

    def forward(self, x):
        skip = F.silu(self.norm(self.first(x)))
        x = self.down(skip)
        x = x + self.attention(self.norm(x).flatten(2).mT).mT.reshape(x.shape)
        return self.last(torch.cat([self.up(F.interpolate(x, scale_factor=2.0)), skip], 1))


class Transformer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width, causal=True)
        self.mlp = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


WIDTH = sized(16, 64)
IMAGES = sized(
    [(2, 3, 8, 8), (4, 3, 6, 10), (5, 3, 12, 6)],
    [(8, 3, 32, 32), (6, 3, 48, 40), (2, 3, 10, 14), (13, 3, 64, 36)],
)
TOKENS = sized([(2, 8), (3, 21), (5, 4)], [(8, 128), (6, 200), (2, 7), (13, 515)])
# With the shapes of their inputs, and the families of ours that they call.
MODELS = {
    mlp: ([(batch, WIDTH) for batch in (128, 100, 3, sized(300, 20000))], set()),
    convnet: (IMAGES, {"conv", "norm"}),
    UNet: (IMAGES, {"conv", "norm", "attention"}),
    Transformer: ([(*sizes, WIDTH) for sizes in TOKENS], {"attention"}),
}


def _step(model, run, x, autocast):
    """The output, and in training the gradients and buffers as well."""
    model.zero_grad()
    with torch.set_grad_enabled(model.training), torch.autocast(DEVICE, torch.bfloat16, autocast):
        y = run(x)
    if not model.training:
        return [y]
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
    (y * weights.to(DEVICE)).sum().backward()
    return [y.detach(), *[p.grad for p in model.parameters()], *model.buffers()]


def _check_step(model, compiled, x, autocast):
    """Beside eager stock from the same state, with float64 as the judge."""
    stock, wide = copy.deepcopy(model), copy.deepcopy(model).double()
    results = _step(model, compiled, x, autocast)
    others = _step(stock, stock, x, autocast), _step(wide, wide, x.double(), False)
    assert results[0].stride() == others[0][0].stride()
    for index, (result, eager, answer) in enumerate(zip(results, *others, strict=True)):
        assert (result.dtype, result.shape) == (eager.dtype, eager.shape)
        error, stocks = ((t.double() - answer).norm() for t in (result, eager))
        floor = (2e-2 if autocast else 1e-4) * answer.double().norm()
        assert error <= 2 * stocks + floor, f"result {index} at {tuple(x.shape)}"


@pytest.mark.parametrize(
    ("make", "autocast"),
    [
        (mlp, False),
        *[pytest.param(m, False, marks=pytest.mark.gpu) for m in (convnet, UNet, Transformer)],
        *[pytest.param(m, True, marks=pytest.mark.gpu) for m in (UNet, Transformer)],
    ],
)
def test_a_model_trains_and_runs_at_changing_sizes(make, autocast, monkeypatch):
    """In fp32 all that can be ours is. Under autocast the planner chooses, as by default."""
    shapes, families = MODELS[make]
    if not autocast:
        monkeypatch.setenv("STRIDEWISE_BACKEND", "triton")
    model = make(WIDTH).to(DEVICE)
    unpadded = {"shape_padding": False}  # Inductor's own padding of a product shows in its strides
    compiled = torch.compile(model, backend=compile_graph, fullgraph=True, options=unpadded)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    with stridewise.trace() as trace:
        for shape in shapes:
            _check_step(model, compiled, randn(*shape), autocast)
            optimizer.step()
        model.eval()
        for shape in shapes[1:]:
            _check_step(model, compiled, randn(*shape), autocast)
    assert autocast or families <= {c.family for c in trace.calls if c.backend == "triton"}


def test_an_interpolation_trains_at_changing_sizes(monkeypatch):
    monkeypatch.setattr("stridewise.ops.common.costs._MIN_ELEMENTS", 1)

    def function(x, like):
        return F.interpolate(x, like.shape[2:], mode="bilinear") + like

    compiled = torch.compile(function, backend=compile_graph, dynamic=True)
    for batch, small, large in ((2, 3, 7), (4, 5, 11)):
        tensors = [randn(batch, 6, n, n + 5) for n in (small, large)]
        with stridewise.trace() as trace:
            results = results_of(compiled, tensors, True)
        assert_close(results, results_of(function, map(exact, tensors), True))
        assert [(call.op, call.solver) for call in trace.calls] == [
            ("interpolate_backward", "gather")
        ]
    assert counters["stats"]["unique_graphs"] == 1
