import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
from hypothesis import strategies as st

import stridewise
from stridewise.core.view import dense_strides, make_view
from stridewise.device.arch import INTERPRETER, nvidia
from stridewise.runtime.handle import CPU, handle_for, interpreting
from stridewise.runtime.launch import solution
from stridewise.runtime.native import core
from stridewise.runtime.verify.tolerance import poison

ROOT = Path(__file__).parents[2]
REAL_MODELS = ROOT / "benchmarks" / "model_cases.json"  # convolutions
ON_GPU = not interpreting()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
H200 = nvidia(90, 132, 227 << 10, "NVIDIA H200")
GUARD = 512  # elements


def handle():
    return handle_for(0 if ON_GPU else CPU)


def sized(interpreter, gpu):
    return gpu if ON_GPU else interpreter


def randn(*shape, dtype=torch.float32, layout="first"):
    """Normal values. The layouts with gaps have NaN in them, so that a stray read shows."""
    values = torch.randn(shape, device=DEVICE).to(dtype)
    if layout == "expanded":
        return values[:1, :, ..., :1].expand(shape)
    last = "last" in layout
    if layout.startswith("sliced"):
        wider = (shape[0] + 1, shape[1] + 8, *[2 * n + 1 for n in shape[2:]])
        where = (slice(1, None), slice(8, None), *[slice(1, None, 2)] * (len(shape) - 2))
        target = torch.empty_strided(wider, dense_strides(wider, last), dtype=dtype, device=DEVICE)
        return target.fill_(float("nan"))[where].copy_(values)
    offset = int(layout.startswith("unaligned"))
    memory = torch.full((values.numel() + offset,), float("nan"), dtype=dtype, device=DEVICE)
    return memory.as_strided(shape, dense_strides(shape, last), offset).copy_(values)


def any_view(data, shape, dtype):
    """Normal values in a drawn order of dimensions, with drawn gaps and offset. The rest is NaN."""
    strides, reach = [0] * len(shape), data.draw(st.sampled_from([1, 1, 2]))
    for dim in reversed(data.draw(st.permutations(range(len(shape))))):
        strides[dim] = reach
        reach *= shape[dim] + data.draw(st.sampled_from([0, 0, 1, 8]))
    offset = data.draw(st.sampled_from([0, 1, 8]))
    memory = torch.full((offset + reach,), float("nan"), dtype=dtype, device=DEVICE)
    return memory.as_strided(shape, strides, offset).copy_(torch.randn(shape, device=DEVICE))


def is_last(tensor):
    """Whether it is dense and channels-last, in its dimensions of size 1 too."""
    return tensor.stride() == dense_strides(tensor.shape, True)


def exact(tensor):
    """A float64 copy, whose convolutions are never ours."""
    return None if tensor is None else tensor.detach().double().contiguous()


def assert_right(result, expected, tf32=False):
    """Element by element: the result's own rounding, and an fp32 or TF32 sum's error, which scales
    with a typical element. The spot checks have a bound of their own, which cannot loosen this."""
    assert result.shape == expected.shape
    result, expected = result.detach(), expected.detach()
    if not result.is_floating_point():
        assert torch.equal(result, expected)
        return
    limits = torch.finfo(result.dtype)
    typical = expected.masked_fill(expected.isinf(), 0).square().mean().sqrt()
    allowed = (0.55 * limits.eps + 2e-4) * expected.abs() + (4e-3 if tf32 else 2e-4) * typical
    error = (result - expected).abs() / (allowed + limits.tiny * limits.eps)
    wrong = ~((error <= 1) | (result == expected.to(result.dtype)))
    assert not wrong.any(), f"{int(wrong.sum())} elements, by up to {error[wrong].max():.3g} times"


_library = torch.library.Library("stridewise_tests", "DEF")
_library.define("allocate(int[] shape, int[] strides, ScalarType dtype, Device device) -> Tensor")
_library.impl("allocate", lambda *given: solution.allocate(*given), "CompositeExplicitAutograd")


@contextlib.contextmanager
def allocating_with(allocate):
    """Both executors get every output and workspace from this function."""
    outermost = solution.allocate.__module__ == solution.__name__
    with mock.patch.object(solution, "allocate", allocate), contextlib.ExitStack() as stack:
        if core.library and outermost:
            core.library.sw_allocate_with(core.op_named("stridewise_tests::allocate"))
            stack.callback(core.library.sw_allocate_with, None)
        yield


@contextlib.contextmanager
def poisoned(pytorchs_too=True):
    """Every new tensor starts as NaN, so that an element that no kernel writes shows. Each result
    and workspace of ours lies between guard bands, which must stay as they were.

    PyTorch's own are poisoned by its deterministic mode, which also changes some of its ops.
    """
    bands = []

    def allocate(shape, strides, dtype, device):
        span = make_view(0, "u8", shape, strides).span
        memory = poison(torch.empty(span + 2 * GUARD, dtype=dtype, device=DEVICE))
        bands.extend((band, band.clone()) for band in (memory[:GUARD], memory[-GUARD:]))
        return memory.new_empty(0).set_(memory.untyped_storage(), GUARD, shape, strides)

    torch.use_deterministic_algorithms(pytorchs_too, warn_only=True)
    try:
        with allocating_with(allocate):
            yield
    finally:
        torch.use_deterministic_algorithms(False)
    for band, before in bands:
        assert torch.equal(band.view(torch.uint8), before.view(torch.uint8)), "a stray write"


def no_memory_for_workspace():
    def allocate(shape, strides, dtype, device, plenty=solution.allocate):
        if dtype == torch.uint8:
            raise torch.OutOfMemoryError
        return plenty(shape, strides, dtype, device)

    return allocating_with(allocate)


@contextlib.contextmanager
def tf32_allowed(library):
    library.allow_tf32 = True
    yield
    library.allow_tf32 = False


@contextlib.contextmanager
def only_ours(**settings):
    """Enables our kernels, and asserts that they took every call."""
    with stridewise.enabled(backend="triton", **settings), stridewise.trace() as trace:
        yield trace
    # The program's own large copies and sums come and go with its sizes.
    trace.calls[:] = [call for call in trace.calls if call.family != "pointwise"]
    assert {call.backend for call in trace.calls} == {"triton"}, str(trace)


def with_gradients(function, tensors, grad):
    """The output, and its gradient with respect to each tensor."""
    leaves = [t.detach().requires_grad_() for t in tensors]
    y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, grad.to(y.dtype))


def check_training(function, tensors, grad, reference=None, **settings):
    """Runs both passes on our kernels and compares them with PyTorch in float64."""
    answers = with_gradients(reference or function, map(exact, tensors), exact(grad))
    with only_ours(**settings) as trace, poisoned():
        results = with_gradients(function, tensors, grad)
    passes = [call.op for call in trace.calls if call.op != "sum"]  # autograd sums over a broadcast
    assert [op.endswith("backward") for op in passes] == [False, True]
    for result, answer, like in zip(results, answers, [tensors[0], *tensors], strict=True):
        assert result.dtype == like.dtype
        assert_right(result, answer)
    return results, trace


def check_convolution(x, w, bias, geometry, grad_layout="first"):
    """Runs all four directions on our kernels and compares them with PyTorch in float64."""
    backward = torch.ops.aten.convolution_backward
    expected = torch.convolution(exact(x), exact(w), exact(bias), *geometry)
    grad = randn(*expected.shape, dtype=x.dtype, layout=grad_layout)
    rest = (expected.shape[1:2], *geometry, [True, True, True])
    with only_ours() as trace, poisoned():
        results = (torch.convolution(x, w, bias, *geometry), *backward(grad, x, w, *rest))
    answers = (expected, *backward(exact(grad), exact(x), exact(w), *rest))
    for result, answer in zip(results, answers, strict=True):
        assert result.dtype == x.dtype
        assert_right(result, answer)
    return results, trace


def described(operator, args, arch=None):
    """The only task of a call."""
    (task,) = operator.describe(args, arch or INTERPRETER).tasks
    return task


def both_passes(operator, backward, args, wanted, grad=None):
    """The tasks of a forward pass and of its backward pass. The gradient is laid out as the output,
    unless one is given."""
    call = operator.describe(args, INTERPRETER)
    y, *others = [
        o and args[0].new_empty_strided(o.shape, o.strides, dtype=o.dtype) for o in call.outputs
    ]
    saved = operator.save(args, [y, *others])._replace(
        grad=y if grad is None else grad, wanted=wanted
    )
    return [*call.tasks, described(backward, saved)]


def python(*arguments, cwd=None, **variables):
    """Runs Python on this checkout. A variable set to None is removed. With a cache of its own, the
    program does not build the core again, unless it is told to."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "src"), "COLUMNS": "200", **variables}
    if not Path(environment["STRIDEWISE_CACHE_DIR"] or "", "core").exists():
        environment["STRIDEWISE_NATIVE"] = variables.get("STRIDEWISE_NATIVE", "0")
    environment = {name: value for name, value in environment.items() if value is not None}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)


def cli(*arguments, **options):
    return python("-m", "stridewise", *arguments, **options)


# Tests that take long on each target run on these.
MAIN_TARGETS = ("sm_90", "gfx942", "gfx1100")
