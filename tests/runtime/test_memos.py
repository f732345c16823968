"""The core repeats a call without Python, and only for calls that Python would treat alike."""

import contextlib
import gc
import os
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from compile_helpers import Rewriting
from conv_helpers import decline_weight_gradients
from helpers import (
    DEVICE,
    ON_GPU,
    assert_right,
    exact,
    no_memory_for_workspace,
    poisoned,
    python,
    randn,
    sized,
    tf32_allowed,
)
from pairings import OPS, SIDES, Program, operands
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel

import stridewise
from stridewise import functional
from stridewise.core import torch_api
from stridewise.runtime import settings
from stridewise.runtime.native import core, memos

pytestmark = [pytest.mark.executor("native"), pytest.mark.usefixtures("unchecked_when_interpreted")]


@contextlib.contextmanager
def misses():
    """Counts the calls that reach a Python kernel."""
    with mock.patch.object(memos, "recording", wraps=memos.recording) as entered:
        yield entered


def repeated(call):
    """Gives a result that never entered Python, and has the bits and strides of one that did. The
    core's own node first runs in the second call, so its backward pass is filed only then."""
    core.forget_memos()
    with poisoned(pytorchs_too=False):
        with misses() as first:
            expected = call()
        torch.testing.assert_close(call(), expected, rtol=0, atol=0, check_stride=True)
        with misses() as third:
            results = call()
    assert (first.called, third.call_count) == (True, 0)
    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_stride=True)
    return results


def trained(function, tensors):
    def call():
        leaves = [t.detach().requires_grad_() for t in tensors]
        y = function(*leaves)
        grad = torch.arange(y.numel(), device=DEVICE).cos().view(y.shape).to(y.dtype)
        return y.detach(), *torch.autograd.grad(y, leaves, grad)

    return call


# These make views or copies between their steps, or ask who calls, which only Python does.
ALWAYS = {"masked attention", "math attention", "biased attention", "lstm", "gru", "ctc_loss"}
IN_PYTHON = {
    "on": ALWAYS,
    "kept": {
        *ALWAYS,
        "attention",
        "conv1d",
        "softmax",
        "log_softmax",
        "cross_entropy",
        "grid_sample",
        "avg_pool3d",
    },
}


@pytest.mark.parametrize(
    ("op", "side"), [(o, s) for s in IN_PYTHON for o in OPS if o not in IN_PYTHON[s]]
)
def test_a_repeated_call_never_enters_python(op, side):
    function, tensors = OPS[op][0], operands(Program(op, "last" if side == "kept" else "first"))
    answers = trained(function, list(map(exact, tensors)))() if "batch" not in op else None
    with SIDES[side]():
        results = repeated(trained(function, tensors))
        with torch.no_grad():
            repeated(lambda: function(*tensors))
        with stridewise.trace() as trace:
            trained(function, tensors)()
    assert "triton" in {call.backend for call in trace.calls}
    for result, answer in zip(results, answers or results, strict=True):
        assert_right(result, answer.double())


@pytest.mark.parametrize("op", [op for op in OPS if op.endswith("_norm") and op != "vector_norm"])
@pytest.mark.skipif(not ON_GPU, reason="on the CPU, stock's statistics have 16 bits")
def test_nor_does_a_norm_in_16_bits(op):
    with stridewise.enabled():
        repeated(trained(OPS[op][0], operands(Program(op, dtypes=(torch.bfloat16,) * 2))))


EXPLICIT = {
    "conv2d": lambda x, w: functional.conv2d(x, w, padding=[0, 0], residual=x),
    "group_norm": lambda x, w: functional.group_norm(x, 2, w.mean((1, 2, 3)), activation="silu"),
    "attention": lambda x, w: functional.scaled_dot_product_attention(x, x * w.mean(), x),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", EXPLICIT)
def test_an_explicit_call_is_served_too(name, autocast):
    stridewise.backends.prefer("attention", "triton")
    stridewise.backends.prefer("conv", "triton")
    x, w = randn(2, 4, 8, 16, dtype=torch.bfloat16), randn(4, 4, 1, 1).to(torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        repeated(trained(EXPLICIT[name], [x, w.float() if autocast else w]))


def test_explicit_calls_differ_by_every_other_argument():
    stridewise.backends.prefer("conv", "triton")
    x, w = randn(1, 4, 4, 4), randn(4, 4, 1, 1)
    y = F.conv2d(exact(x), exact(w))
    for _ in range(2):
        assert_right(functional.conv2d(x, w, None, (1, 1), activation="relu"), y.relu())
        assert_right(functional.conv2d(x, w, None, (1, 1), activation="sigmoid"), y.sigmoid())
        assert_right(functional.conv2d(x, w, None, (2, 1)), y[:, :, ::2])
        for alpha in (2, -0.5):
            assert_right(functional.conv2d(x, w, residual=x, alpha=alpha), y + alpha * x)
        with pytest.raises(TypeError):
            functional.conv2d(x, w, None, (2.0, 1.0))


def test_a_compiled_graphs_operators_are_served_too():
    def block(x, w, gain):
        return F.silu(F.group_norm(F.conv2d(x, w, padding=1), 2, gain))

    for family in ("conv", "norm"):
        stridewise.backends.prefer(family, "triton")
    torch.compiler.reset()
    tensors = [randn(2, 8, 4, 4, layout="last"), randn(8, 8, 3, 3, layout="last"), randn(8)]
    call = trained(torch.compile(block, backend=Rewriting(), fullgraph=True), tensors)
    for result, answer in zip(
        repeated(call), trained(block, list(map(exact, tensors)))(), strict=True
    ):
        assert_right(result, answer)


def test_a_call_that_is_passed_on_stays_out_of_python_and_so_does_a_disabled_one():
    x = randn(1, 2, 4, 8).double()
    with stridewise.enabled():
        repeated(lambda: [x.sum(1), x[0, 0] @ x[0, 0].T, F.scaled_dot_product_attention(x, x, x)])
    with misses() as entered:
        y = F.group_norm(randn(3, 4, 5), 2).sum(1)
    assert (entered.call_count, y.shape) == (0, (3, 5))


def test_stock_gives_the_gradient_that_is_declined(monkeypatch, new_process):
    decline_weight_gradients(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    tensors = [randn(2, 4, 9), randn(4, 4, 3), randn(4)]
    answers = trained(F.conv1d, list(map(exact, tensors)))()
    with SIDES["on"]():
        for result, answer in zip(repeated(trained(F.conv1d, tensors)), answers, strict=True):
            assert_right(result, answer)


@pytest.mark.parametrize("side", ["on", "kept"])
@pytest.mark.parametrize("training", [False, True])
def test_scalars_are_read_on_each_call(side, training):
    def results(value, cast):
        running = [cast(torch.full((4,), n, device=DEVICE)) for n in (0.5, 2.0)]
        y = F.batch_norm(cast(x), *running, cast(gain), cast(gain), training, value, 0.25)
        return y, *running, torch.addmm(*map(cast, [a, a, a]), beta=value, alpha=value + 1)

    x, a, gain = randn(2, 4, 3, 3, layout="last"), randn(8, 8), randn(4)
    for value in (0.5, 0.125, 0.875):
        answers = results(value, exact)
        with SIDES[side](), misses() as entered:
            ours = results(value, lambda t: t)
        assert value == 0.5 or not entered.called
        for result, answer in zip(ours, answers, strict=True):
            assert_right(result, answer)


def test_a_memo_for_one_tensor_given_twice_does_not_serve_two():
    q, k = randn(2, 1, 2, 8, 16)
    with SIDES["on"]():
        results = [F.scaled_dot_product_attention(q, key, q) for key in (q, k, q, k)]
    for result, key in zip(results, (q, k, q, k), strict=True):
        assert_right(result, F.scaled_dot_product_attention(exact(q), exact(key), exact(q)))


@contextlib.contextmanager
def _excluded():
    settings.exclude_here(1)
    yield
    settings.exclude_here(-1)


CHANGES = {
    "TF32 in products": lambda: tf32_allowed(torch.backends.cuda.matmul),
    "TF32 in convolutions": lambda: tf32_allowed(torch.backends.cudnn),
    "no cuDNN": lambda: torch.backends.cudnn.flags(enabled=False, allow_tf32=False),
    "attention backends": lambda: sdpa_kernel(SDPBackend.MATH),
    "no gradient": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast(DEVICE, torch.bfloat16),
    "an excluded module": _excluded,
    "other settings": SIDES["kept"],
    "a trace": stridewise.trace,
    "saved-tensor hooks": torch.autograd.graph.save_on_cpu,
}


@pytest.mark.parametrize("change", CHANGES)
def test_whatever_python_reads_is_guarded(change):
    def entered():
        with misses() as found:
            F.instance_norm(x)
        return found.called

    x = randn(2, 4, 6)
    with SIDES["on"]():
        core.forget_memos()
        assert [entered(), entered()] == [True, False]
        with CHANGES[change]():
            assert entered()
        assert not entered()


def test_stocks_backward_pass_is_adapted_while_we_are_disabled():
    x, gain = randn(4, 8, dtype=torch.bfloat16).requires_grad_(), randn(8).requires_grad_()
    with SIDES["on"]():
        loss = F.layer_norm(x, [8], gain).float().sin().sum()
    with misses() as entered:
        results = torch.autograd.grad(loss, (x, gain))
    assert entered.called
    answers = torch.autograd.grad(F.layer_norm(x.float(), [8], gain).sin().sum(), (x, gain))
    torch.testing.assert_close(results, answers, atol=0.05, rtol=0.05)


@pytest.mark.gpu
def test_cudnn_gets_no_empty_reserve_while_we_are_disabled():
    layer = torch.nn.BatchNorm2d(64, device=DEVICE)
    x = randn(8, 64, 16, 16, dtype=torch.float16, layout="last").requires_grad_()
    expected = torch.autograd.grad(layer(x).sin().sum(), x)
    for _ in range(2):
        with SIDES["on"]():
            loss = layer(x).sin().sum()
        torch.testing.assert_close(torch.autograd.grad(loss, x), expected, atol=1e-2, rtol=1e-2)


def test_an_explicit_call_can_be_traced_symbolically():
    x, w = randn(2, 4), randn(4, 4)
    traced = torch.fx.symbolic_trace(lambda x, w: functional.linear(x, w, activation="relu"))
    assert_right(traced(x, w), F.linear(exact(x), exact(w)).relu())


@pytest.mark.parametrize("function", [F.instance_norm, functional.instance_norm, torch.sum])
def test_neither_a_miss_nor_a_hit_leaves_a_tensor_to_the_collector(function):
    leaf = randn(2, 4, 6).requires_grad_()
    with SIDES["on"]():
        trained(function, [leaf])()
        core.forget_memos()
        gc.disable()
        try:
            for _ in range(3):
                y = function(x := leaf * 2)
                memories = [StorageWeakRef(t.untyped_storage()) for t in (x, y)]
                y.sum().backward()
                del x, y
                assert all(memory.expired() for memory in memories)
        finally:
            gc.enable()


def test_a_tangent_is_not_lost_to_a_memo():
    x, tangent = randn(2, 2, 4, 6)
    expected = torch.func.jvp(F.instance_norm, (exact(x),), (exact(tangent),))[1]
    with SIDES["on"]():
        repeated(lambda: F.instance_norm(x))
        with torch.autograd.forward_ad.dual_level():
            y = F.instance_norm(torch.autograd.forward_ad.make_dual(x, tangent))
            assert_right(torch.autograd.forward_ad.unpack_dual(y).tangent, expected)


def test_a_memo_that_finds_no_memory_leaves_the_call_to_python():
    a, b = randn(16, sized(4096, 65536)), randn(sized(4096, 65536), 16)
    with SIDES["on"]():
        repeated(lambda: a @ b)
        with no_memory_for_workspace(), misses() as entered:
            y = a @ b
        assert entered.called
        with misses() as entered:
            a @ b
    assert not entered.called
    assert_right(y, exact(a) @ exact(b))


def test_threads_share_memos_while_the_settings_change():
    def work(seed):
        for _ in range(sized(6, 300)):
            results.append((seed, F.instance_norm(inputs[seed])))

    inputs, results = [randn(2, 4, 6 + seed % 2) for seed in range(4)], []
    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    with SIDES["on"]():
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            with SIDES["kept"]():
                core.forget_memos()
            threads[0].join(0.002)
    assert len(results) == 4 * sized(6, 300)
    for seed, y in results[:: sized(1, 20)]:
        assert_right(y, F.instance_norm(exact(inputs[seed])))


@pytest.mark.skipif(ON_GPU, reason="a forked child has no GPU")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_files_memos_of_its_own():
    x = randn(4, 4)
    with SIDES["on"]():
        expected = repeated(lambda: x @ x)
        if (child := os.fork()) == 0:
            with contextlib.suppress(BaseException):
                os._exit(0 if torch.equal(repeated(lambda: x @ x), expected) else 1)
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


AT_EXIT = """
import atexit, threading, torch, stridewise
x = torch.ones(4, 4, device="cuda" if torch.cuda.is_available() else "cpu")
class Late:
    def __del__(self, mm=torch.mm, x=x, print=print):
        print(mm(x[:1], x).sum().item())
atexit.register(lambda: print(torch.mm(x[:2], x).sum().item()))
stridewise.enable(backend="triton")
print([(x @ x).sum().item() for _ in range(2)][1])
late = Late()
"""


def test_ops_still_run_while_the_program_exits():
    done = python("-c", AT_EXIT)
    errors = [line for line in done.stderr.splitlines() if "compiling kernels" not in line]
    assert (done.returncode, done.stdout.split(), errors) == (0, ["64.0", "32.0", "16.0"], [])


@pytest.mark.skipif(not hasattr(torch.Tensor, "has_names"), reason="this PyTorch has no names")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_named_tensors_go_to_stock():
    x = randn(2, 4).refine_names("N", "C")
    with SIDES["on"](), stridewise.trace():
        assert (x.sum("C").names, x.softmax("C").names) == (("N",), ("N", "C"))
        assert torch.mm(x, randn(4, 3)).names == ("N", None)
    assert x.sum("C").names == ("N",)


@pytest.mark.gpu
def test_a_memo_launches_on_the_current_stream_and_can_be_captured():
    x, w = randn(2, 64, 16, 16, dtype=torch.bfloat16), randn(64, 64, 3, 3, dtype=torch.bfloat16)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with SIDES["on"]():
        expected = repeated(lambda: F.conv2d(x, w))
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), misses() as entered:
            torch_api.gpu_sleep(20_000_000)
            doubled = F.conv2d(x * 2, w)
            with torch.cuda.graph(graph, stream=stream):
                captured = F.conv2d(x, w)
    assert not entered.called
    assert torch.equal(doubled, 2 * expected)
    x.neg_()
    graph.replay()
    assert torch.equal(captured, -expected)


@pytest.mark.gpu
def test_the_profiler_sees_a_memos_kernels_under_its_op():
    x = randn(256, 256, dtype=torch.bfloat16)
    with SIDES["on"]():
        repeated(lambda: x @ x)
        with torch.profiler.profile(acc_events=True) as profile:
            x @ x
            torch.cuda.synchronize()
    (op,) = [event for event in profile.events() if event.name == "aten::mm"]
    assert [kernel.name[:15] for kernel in op.kernels] == ["stridewise_gemm"]
