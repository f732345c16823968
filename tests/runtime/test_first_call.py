"""The work of a first call is unseen by the program."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    DEVICE,
    ON_GPU,
    assert_right,
    described,
    exact,
    handle,
    only_ours,
    python,
    randn,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import stridewise
from stridewise.ops.attention.operator import ATTENTION
from stridewise.ops.attention.signature import AttentionArgs
from stridewise.ops.conv.geometry import Geometry
from stridewise.ops.conv.operator import CONVOLUTION, ConvArgs
from stridewise.ops.gemm.operator import GEMM, GemmArgs
from stridewise.ops.layout.operator import UPSAMPLE, UpsampleArgs
from stridewise.ops.norm.cases import NormCase
from stridewise.ops.reduce.operator import SOFTMAX, SoftmaxArgs
from stridewise.runtime import cache_files, isolation
from stridewise.runtime.dispatch import dispatcher, planner
from stridewise.runtime.settings import Choice
from stridewise.runtime.tuning import tuner
from stridewise.runtime.verify import spot_check

pytestmark = pytest.mark.usefixtures("new_process")

OURS = Choice("triton")
PLAIN = Geometry((1,), (0,), (1,), False, (0,), 1)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        self.seen.append(op)
        return op(*arguments, **options or {})


class Functions(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.seen.append(function)
        return function(*arguments, **options or {})


@contextlib.contextmanager
def switched(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


MODES = {
    "flop counter": lambda: FlopCounterMode(display=False),
    "fake tensors": FakeTensorMode,
    "device": lambda: torch.device("meta"),
    "default device": lambda: switched(torch.set_default_device, "meta", None),
    "default bf16": lambda: switched(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "autocast": lambda: torch.autocast(DEVICE, torch.bfloat16),
    "inference": torch.inference_mode,
    "no grad": torch.no_grad,
    "hooks": lambda: torch.autograd.graph.saved_tensors_hooks(lambda _: 1 / 0, lambda _: 1 / 0),
    "anomaly": lambda: torch.autograd.set_detect_anomaly(True),
    "deterministic": lambda: switched(torch.use_deterministic_algorithms, True, False),
    "below autograd": torch._C._AutoDispatchBelowADInplaceOrView,
}


def state():
    """What the modes above set on this thread."""
    return (
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set(),
        torch._C._is_torch_function_all_disabled(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch._C._autograd._top_saved_tensors_default_hooks(False),
    )


@pytest.mark.parametrize("mode", MODES)
def test_isolation_lifts_a_mode_and_puts_it_back(mode):
    with MODES[mode]():
        before, recording = state(), torch.is_grad_enabled()
        with isolation.isolated():
            assert torch.is_grad_enabled() == recording
            with torch.enable_grad():
                x = torch.ones(2, 2, dtype=torch.float32, requires_grad=True)
                y = x @ x
                (grad,) = torch.autograd.grad(y.sum(), x)
        assert state() == before
    assert (type(y), y.dtype, y.is_inference()) == (torch.Tensor, torch.float32, False)
    assert grad.tolist() == [[4, 4], [4, 4]]


def one_of_each_family():
    x, q = randn(2, 4, 6), randn(1, 1, 3, 8)
    found = [
        described(CONVOLUTION, ConvArgs(x, randn(4, 4, 3), None, PLAIN)),
        described(GEMM, GemmArgs(x, x.mT)),
        described(ATTENTION, AttentionArgs(q, q, q, q[..., :3] > 0)),
        described(SOFTMAX, SoftmaxArgs(x, "softmax", 1, x.dtype)),
        described(UPSAMPLE, UpsampleArgs(x, [6], [None], False, (2, 4, 3))),
        *NormCase("", "layer_norm", (2, 8), 0).tasks("first", "bwd"),
    ]
    return [call[:2] for call in found]


def test_every_family_passes_its_check_under_all_modes_at_once():
    problems, card = one_of_each_family(), handle()
    generators = [torch.get_rng_state, *[torch.cuda.get_rng_state] * ON_GPU]
    before = [generator() for generator in generators]
    with contextlib.ExitStack() as stack:
        for name in [name for name in MODES if name != "default device"]:
            stack.enter_context(MODES[name]())
        if ON_GPU:
            stack.enter_context(switched(torch.cuda.set_sync_debug_mode, "error", "default"))
        ops = stack.enter_context(Ops())
        for kind, problem in problems:
            planner.solve(card, kind, problem, OURS)
    assert (card.checks_run, ops.seen) == (len(problems), [])
    assert all(map(torch.equal, before, [generator() for generator in generators]))


@pytest.mark.parametrize("watcher", [Ops, Functions])
def test_a_mode_sees_of_a_first_call_only_what_it_sees_of_the_next(watcher):
    x, w, seen = randn(1, 4, 5), randn(4, 4, 3), []
    for _ in range(2):
        with watcher() as mode:
            y, _, _ = dispatcher.attempt(CONVOLUTION, "conv", ConvArgs(x, w, None, PLAIN), OURS)
        seen.append(mode.seen)
        assert_right(y, F.conv1d(exact(x), exact(w)))
    assert set(seen[0]) == set(seen[1])
    assert handle().checks_run == 1


def test_a_first_calls_result_is_made_in_the_programs_mode():
    x, w = randn(1, 4, 5), randn(4, 4, 3)
    with only_ours(), torch.inference_mode():
        assert F.conv1d(x, w).is_inference()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_call_may_fall_in_a_checkpoint_or_its_recomputation(reentrant, new_process):
    def block(x, w):
        return F.conv1d(x.sin(), w).sin()

    x, w = randn(1, 4, 5).requires_grad_(), randn(4, 4, 3)
    with only_ours():
        y = checkpoint(block, x, w, use_reentrant=reentrant)
        new_process()
        cache_files.clear(cache_files.verdict_folder())
        y.sum().backward()
    answer = exact(x).requires_grad_()
    block(answer, exact(w)).sum().backward()
    assert_right(x.grad, answer.grad)


def test_the_capture_mode_is_relaxed_and_restored(monkeypatch):
    modes = [0]

    def exchange(reference):
        modes.append(reference._obj.value)
        reference._obj.value = modes[-2]
        return 0

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(isolation, "_capture_mode_exchange", lambda: exchange)
    with contextlib.suppress(ZeroDivisionError), isolation.isolated(), isolation.isolated():
        raise ZeroDivisionError
    assert modes == [0, 2, 2, 2, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("tune", [False, True])
def test_sync_debug_mode_sees_no_first_call(monkeypatch, tune):
    monkeypatch.setattr(tuner, "_MAX_TIMED", 1)
    x, w = randn(2, 16, 9, 9), randn(16, 16, 3, 3)
    with (
        switched(torch.cuda.set_sync_debug_mode, "error", "default"),
        stridewise.enabled(backend="triton", tune=tune),
    ):
        y = F.conv2d(x, w)
    assert handle().checks_run > 0
    assert len(handle().store.names) == tune
    assert_right(y, F.conv2d(exact(x), exact(w)))


@pytest.mark.gpu
def test_a_first_call_spoils_no_capture_on_another_thread(monkeypatch):
    x, w, graph = randn(2, 16, 9, 9), randn(16, 16, 3, 3), torch.cuda.CUDAGraph()
    threads, run_check = [], spot_check.run_check
    monkeypatch.setattr(
        spot_check, "run_check", lambda *a: threads.append(threading.get_ident()) or run_check(*a)
    )
    with only_ours(), ThreadPoolExecutor(1) as other:
        other.submit(lambda: x + 1).result()  # so that the result needs no new memory
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            doubled = x * 2
            y = other.submit(F.conv2d, x, w).result()
            graph.capture_end()
    graph.replay()
    assert threads
    assert threading.get_ident() not in threads
    assert torch.equal(doubled, x * 2)
    assert_right(y, F.conv2d(exact(x), exact(w)))


def test_an_isolated_backward_pass_runs_on_this_thread():
    threads = []
    with isolation.isolated(), torch.enable_grad():
        assert not torch.autograd.is_multithreading_enabled()
        y = (x := randn(3).requires_grad_()).sin()
        y.register_hook(lambda grad: threads.append(threading.current_thread()))
        torch.autograd.grad(y.sum(), x)
    assert threads == [threading.current_thread()]
    assert torch.autograd.is_multithreading_enabled()


FIRST_STEP = """
import sys, torch, stridewise
from stridewise.runtime.native import core
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(1, 4, 3, 3, device=device)
with stridewise.enabled(backend="triton"), stridewise.trace() as trace:
    core.library and core.library.sw_set_gate(1)
    torch.group_norm(torch.conv2d(x, x) + x.mT, 2).softmax(1)
print(len(trace.calls) >= 2, [name for name in ("sympy", "torch._dynamo") if name in sys.modules])
"""


def test_a_first_step_imports_nothing_slow():
    done = python("-c", FIRST_STEP)
    assert done.stdout == "True []\n", done.stderr
