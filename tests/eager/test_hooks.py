"""Switching on and off, the trace, the vendors' entry points, and PyTorch's other machinery."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_right, exact, only_ours, python, randn, sized
from torch.utils.checkpoint import checkpoint

import stridewise

C, S = sized((8, 6), (64, 20))


def backends_of_a_call():
    with stridewise.trace() as trace:
        F.conv2d(randn(1, 4, 5, 5), randn(4, 4, 3, 3))
    return [call.backend for call in trace.calls]


def test_enable_and_disable():
    assert backends_of_a_call() == []
    stridewise.enable(backend="triton")
    assert backends_of_a_call() == ["triton"]
    stridewise.disable()
    assert backends_of_a_call() == []


def test_enabled_restores_the_earlier_state():
    stridewise.enable(backend="triton")
    with stridewise.enabled(backend="vendor"):
        assert "triton" not in backends_of_a_call()
    with pytest.raises(KeyError), stridewise.enabled(backend="vendor"):
        raise KeyError
    assert backends_of_a_call() == ["triton"]


def test_unknown_backend_changes_nothing():
    stridewise.enable(backend="triton")
    with pytest.raises(ValueError, match=r"'fast'.*auto, triton, vendor"):
        stridewise.enable(backend="fast")
    assert backends_of_a_call() == ["triton"]


def test_trace_names_the_callers_lines():
    conv = torch.nn.Conv2d(4, 4, 3).to(DEVICE)
    with only_ours() as trace:
        line = inspect.currentframe().f_lineno
        y = conv(randn(1, 4, 5, 5))
        y.sum().backward()
    assert [(call.op, call.family, call.reason, call.source) for call in trace.calls] == [
        ("convolution", "conv", None, f"{__file__}:{line + 1}"),
        ("sum", "reduce", None, f"{__file__}:{line + 2}"),
        ("convolution_backward", "conv", None, f"{__file__}:{line + 2}"),
    ]
    header, first, *_ = str(trace).splitlines()
    assert header.split()[:4] == ["calls", "copies", "op", "backend"]
    assert first.split()[2:] == ["convolution", "triton", trace.calls[0].solver]


def test_import_and_enable_touch_no_gpu_and_leave_cpu_tensors_alone():
    program = """
import sys, stridewise
assert "torch" not in sys.modules
import torch
stridewise.enable(keep_channels_last=True)
with stridewise.trace() as trace:
    torch.conv1d(torch.ones(1, 5, 2).mT, torch.ones(2, 2, 3))
    x = torch.ones(1, 1, 2)
    print(stridewise.functional.conv1d(x, -x, alpha=3, residual=torch.ones(1)).item())
assert not trace.calls and not torch.cuda.is_initialized() and "triton" not in sys.modules
"""
    done = python("-W", "error", "-c", program, TRITON_INTERPRET=None)
    assert (done.stdout, done.stderr) == ("1.0\n", "")


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("vendor", ["cudnn", "miopen"])
def test_fused_entry_points(vendor, layout):
    x, z = (randn(2, C, S, S, dtype=torch.float16, layout=layout) for _ in range(2))
    w, bias = (
        randn(C, C, 3, 3, dtype=torch.float16, layout=layout),
        randn(1, C, dtype=torch.float16)[0],
    )
    geometry = ([1, 1], [2, 2], [2, 2], 1)
    with only_ours() as trace:
        plain = getattr(torch, f"{vendor}_convolution_relu")(x, w, bias, *geometry)
        added = getattr(torch, f"{vendor}_convolution_add_relu")(x, w, z, 2.5, bias, *geometry)
        bare = getattr(torch, f"{vendor}_convolution_add_relu")(x, w, z, None, None, *geometry)
    assert trace.calls[0].op == f"{vendor}_convolution_relu"
    y, shift = F.conv2d(exact(x), exact(w), None, *geometry), exact(bias)[:, None, None]
    assert_right(plain, (y + shift).relu())
    assert_right(added, (y + shift + 2.5 * exact(z)).relu())
    assert_right(bare, (y + z).relu())
    assert plain.stride() == added.stride() == x.stride()


def test_miopens_plain_entry_points():
    x, w, thin, bias = randn(2, C, S, S), randn(C, C, 3, 3), randn(C, 1, 3, 3), randn(1, C)[0]
    padding, stride, dilation, hints = [1, 0], [2, 3], [1, 2], (False, False)
    with only_ours():
        plain = torch.miopen_convolution(x, w, bias, padding, stride, dilation, 1, *hints)
        depthwise = torch.miopen_depthwise_convolution(
            x, thin, bias, padding, stride, dilation, C, *hints
        )
        up = torch.miopen_convolution_transpose(
            x, w, bias, padding, [1, 2], stride, dilation, 1, *hints
        )
    x, w, thin, bias = map(exact, (x, w, thin, bias))
    assert_right(plain, F.conv2d(x, w, bias, stride, padding, dilation))
    assert_right(depthwise, F.conv2d(x, thin, bias, stride, padding, dilation, C))
    assert_right(up, F.conv_transpose2d(x, w, bias, stride, padding, [1, 2], 1, dilation))


def loss(x, w):
    return F.conv2d(x, w, padding=1).tanh().square().sum()


def second_derivative(x, w):
    (dx,) = torch.autograd.grad(loss(x.requires_grad_(), w.requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), w)[0]


def in_inference_mode(x, w):
    with torch.inference_mode():
        return F.conv2d(x, w)


MACHINERY = {
    "double backward": second_derivative,
    "inference mode": in_inference_mode,
    "per-sample gradients": lambda x, w: torch.vmap(torch.func.grad(loss, 1), (0, None))(
        x[:, None], w
    ),
    "forward mode": lambda x, w: torch.func.jvp(F.conv2d, (x, w), (x.cos(), w.cos()))[1],
    "checkpoint": lambda x, w: torch.autograd.grad(
        checkpoint(loss, x, w.requires_grad_(), use_reentrant=False), w
    )[0],
    "compile": lambda x, w: torch.compile(F.conv2d, backend="aot_eager", fullgraph=True)(x, w),
    "negated view": lambda x, w: F.conv2d(torch._neg_view(x), w),
}
if hasattr(torch.jit, "trace"):
    MACHINERY["trace"] = lambda x, w: torch.jit.trace(lambda *a: F.conv2d(*a), (x, w))(x.cos(), w)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", MACHINERY)
def test_pytorchs_machinery(name):
    x, w = randn(2, 4, 5, 5), randn(4, 4, 3, 3) / 6
    with only_ours():
        result = MACHINERY[name](x, w)
    assert_right(result, MACHINERY[name](exact(x), exact(w)))


@pytest.mark.gpu
def test_inductor_calls_our_kernels():
    x, w = randn(2, 64, 16, 16, layout="last"), randn(64, 64, 3, 3)
    with only_ours():
        y = torch.compile(lambda x, w: F.conv2d(x, w).relu())(x, w)
    assert_right(y, F.conv2d(exact(x), exact(w)).relu())


def test_export_sees_stock():
    model, x = torch.nn.Conv1d(4, 4, 3).to(DEVICE), randn(2, 4, 9, layout="last")
    expected = torch.export.export(model, (x,)).run_decompositions().graph_module.code
    with stridewise.enabled(backend="triton", keep_channels_last=True):
        assert torch.export.export(model, (x,)).run_decompositions().graph_module.code == expected


def test_dynamo_does_not_compile_the_hook():
    graphs = []

    def uncompiled(x, w):
        return F.conv2d(x, w)

    def program(x, w):
        return torch.compiler.disable(uncompiled, recursive=False)(x, w)

    def remember(graph, inputs):
        graphs.append(graph)
        return graph

    with only_ours():
        torch.compile(program, backend=remember)(randn(1, 4, 5, 5), randn(4, 4, 3, 3))
    assert graphs == []
