"""`torch.compile(backend="stridewise")` with Inductor behind it."""

import copy
import importlib.metadata
import json
import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from compile_helpers import assert_close, results_of
from helpers import DEVICE, ON_GPU, ROOT, exact, python, randn
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import lowering
from torch._inductor.utils import run_and_get_code

import stridewise
from stridewise.compiler import backend, inductor, late_fusions
from stridewise.compiler.backend import compile_graph
from stridewise.compiler.custom_ops import CUSTOM_OPS

pytestmark = pytest.mark.usefixtures("unchecked_when_interpreted")


@pytest.fixture(autouse=True)
def _fresh_graphs():
    torch.compiler.reset()


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in "12")
        self.batch, self.group = nn.BatchNorm2d(width), nn.GroupNorm(2, width)

    def forward(self, x):
        x = self.group(x)
        x = F.silu(self.batch(self.first(x)) + x)
        return F.silu(self.group(self.second(F.interpolate(x, scale_factor=2.0))))


def step(model, run, x):
    model.zero_grad()
    y = run(x)
    y.cos().sum().backward()
    return [t.clone() for t in (y, *[p.grad for p in model.parameters()], *model.buffers())]


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"dynamic": True}, marks=pytest.mark.gpu),
        pytest.param({"mode": "reduce-overhead"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_model_trains_as_stock(options, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_BACKEND", "triton")
    monkeypatch.setattr("stridewise.fusion.gains.reading_time", lambda problem, arch: 1e6)
    fired, fuse = Counter(), late_fusions.fuse
    monkeypatch.setattr(late_fusions, "fuse", lambda module: fired.update(fuse(module)))
    model = Net(8).to(DEVICE)
    stock = copy.deepcopy(model).double()
    compiled = torch.compile(model, backend=compile_graph, fullgraph=True, **options)
    counters.clear()
    with stridewise.trace() as trace:
        for i in range(4 if ON_GPU else 2):
            x = randn(1, 8, 4, 5 + i * ("dynamic" in options))
            results = step(model, compiled, x)
            assert_close(results, step(stock, stock, x.double()), 1e-4)
            assert results[0].is_contiguous()
    assert {(call.backend, call.copies) for call in trace.calls} == {("triton", 0)}
    assert {call.op for call in trace.calls} == {
        op + end for op in ("convolution", "batch_norm", "group_norm") for end in ("", "_backward")
    }
    assert set(fired) == {"statistics", "accumulation", "cancelled_bias"}
    assert not counters["inductor"]["cudagraph_skips"]


def test_the_backend_is_found_by_name():
    if not importlib.metadata.entry_points(group="console_scripts", name="stridewise"):
        pytest.skip("the package is not installed")
    assert torch._dynamo.lookup_backend("stridewise") is compile_graph


def test_inductors_options_are_passed_on():
    function, x = lambda x: F.group_norm(x, 2), randn(2, 8, 5, layout="last")
    for asserts in (True, False):
        compiled = torch.compile(function, backend=compile_graph, options={"size_asserts": asserts})
        y, (code,) = run_and_get_code(compiled, x)
        assert ("stridewise.group_norm" in code, "assert_size_stride(arg" in code) == (
            True,
            asserts,
        )
        assert_close([y], [function(x.double())])
    with pytest.raises(RuntimeError, match="Unexpected optimization option speed"):
        torch.compile(function, backend=compile_graph, options={"speed": 11})(x)


@pytest.mark.parametrize("shape", [(4096, 96), (64, 70000), (3, 1 << 20)], ids=str)
@pytest.mark.gpu
def test_inductors_reductions_take_our_configs_and_leave_plain_compile_alone(shape):
    def function(x):
        return x.amax(1), x.sum(0), x.softmax(1), x.var(1)

    x = randn(*shape)
    x[1, 5] = torch.nan
    for chosen in (compile_graph, "inductor"):
        results, (code,) = run_and_get_code(torch.compile(function, backend=chosen), x)
        assert ("fixed_config" in code) == (chosen is compile_graph)
        for result, answer in zip(results, function(x.double()), strict=True):
            torch.testing.assert_close(result, answer.float(), atol=1e-4, rtol=1e-4, equal_nan=True)


def test_our_choices_and_cache_keys_end_with_the_compilation():
    def state():
        return type(inductor.V.choices).__name__, torch.compiler.config.cache_key_tag[:10]

    with backend.our_reductions():
        assert state() == ("Choices", "stridewise")
    assert state() == ("InductorChoices", "")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_inductor_runs_our_pooling_and_cubic_interpolation(mode, monkeypatch):
    def pyramid(x):
        pooled = F.max_pool2d(x.sin(), 5, 1, 2) + F.avg_pool2d(x, 5, 1, 2)
        return F.interpolate(F.adaptive_avg_pool2d(pooled, 2), x.shape[2:], mode="bicubic") * x

    monkeypatch.setenv("STRIDEWISE_BACKEND", "triton")
    monkeypatch.setattr("stridewise.ops.common.costs._MIN_ELEMENTS", 1)
    torch.compiler.reset()
    compiled = torch.compile(pyramid, backend=compile_graph, dynamic=True, fullgraph=True)
    for shape in ((2, 8, 9, 11), (3, 8, 7, 13)):
        x, training = randn(*shape, layout="last"), mode is torch.enable_grad
        with mode(), stridewise.trace() as trace:
            results = results_of(compiled, [x], training)
        assert_close(results, results_of(pyramid, [exact(x).contiguous()], training))
        assert [call.backend for call in trace.calls] == ["triton"] * 4 * (1 + training)


def test_inductor_knows_each_of_our_ops_before_it_meets_one(monkeypatch):
    """Or else it may take hours over a deep network whose backward pass ends in pooling."""
    monkeypatch.setenv("STRIDEWISE_BACKEND", "triton")
    for target in CUSTOM_OPS:
        monkeypatch.delitem(lowering.lowerings, target, raising=False)
    torch.compiler.reset()
    options = {"implicit_fallbacks": False, "fx_graph_cache": False}
    x, w = randn(1, 8, 4, 4, layout="last"), randn(8, 8, 3, 3, layout="last")
    y = torch.compile(lambda x, w: F.conv2d(x, w), backend=compile_graph, options=options)(x, w)
    assert_close([y], [F.conv2d(exact(x), exact(w))])
    exact_strides = lowering.tag_to_layout_constraint(torch.Tag.needs_exact_strides)
    assert {lowering.maybe_layout_constraints(target) for target in CUSTOM_OPS} == {exact_strides}


def _pooled(x, first, second):
    return F.conv2d(F.avg_pool2d(F.conv2d(x, first, padding=1), 7, 1, 3), second, padding=1)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("first", {}),
        ("last", {}),
        pytest.param("first", {"cpp_wrapper": True}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_padded_average_pooling_between_convolutions_has_the_right_gradient(
    layout, options, monkeypatch
):
    """PyTorch's channels-last kernel is wrong on a GPU alone, so the code is checked as well."""
    monkeypatch.setenv("STRIDEWISE_BACKEND", "triton")
    monkeypatch.setenv("STRIDEWISE_POOL_BACKEND", "vendor")
    tensors = [randn(2, 8, 9, 10, layout=layout), randn(8, 8, 3, 3) / 8, randn(8, 8, 3, 3) / 8]
    compiled = torch.compile(_pooled, backend=compile_graph)
    with torch._inductor.config.patch(options):  # as `options`, it misses the backward pass
        results, (_, code) = run_and_get_code(results_of, compiled, tensors, True)
    assert_close(results, results_of(_pooled, map(exact, tensors), True))
    assert "convolution_backward" in code
    if not options:
        (x,) = re.findall(r"= torch.ops.aten.avg_pool2d_backward.default\(\w+, (\w+),", code)
        assert re.search(rf"{x} = .*\(2, 8, 9, 10\), \(720, 90, 10, 1\)", code)


def test_a_residual_that_the_caller_overwrites_is_not_saved(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_BACKEND", "triton")

    def function(x, w, b):
        y = F.batch_norm(F.conv2d(x := x[:2], w, padding=1), None, None, b, b, True)
        return F.relu(y + x).mean((2, 3))

    x, w, b = randn(3, 8, 4, 3, layout="last"), randn(8, 8, 3, 3) / 8, randn(8).requires_grad_()
    expected = torch.autograd.grad(function(exact(x), exact(w), b.double()).sum(), b)
    y = torch.compile(function, backend=compile_graph)(x, w, b)
    x.normal_()
    assert_close(torch.autograd.grad(y.sum(), b), expected)


@pytest.mark.skipif(ON_GPU, reason="the stand-in is for machines with no card")
def test_generated_reductions_suit_gfx950():
    done = python(
        ROOT / "tests" / "support" / "inductor_stand_in.py", "gfx950", TRITON_INTERPRET=None
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert "fixed_config" not in found.pop("plain")[0]
    assert [len(kernels) for kernels in found.values()] == [1, 1, 2, 2, 1]  # two are split
    assert found["a row to a block"][0]["blocks"] == {"XBLOCK": 1}
    (short,), (long,) = found["short rows"], found["long rows"]
    assert (short["warps"], short["waves_per_eu"], "R0_BLOCK" in short["blocks"]) == (2, 1, False)
    for looped in (long, found["few rows"][0], found["columns"][0]):
        assert (looped["warps"], looped["waves_per_eu"]) == (4, 2)
        # The oldest Inductor pipelines no loops.
        assert "tt.num_stages = 2" in looped["ttir"] or torch.__version__ < "2.11"
    for maximum in (short, long):  # `maxnumf` would drop a NaN
        assert re.search("arith.maximumf|arith.cmpf une", maximum["ttir"])
        assert "maxnumf" not in maximum["ttir"]
