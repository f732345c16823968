"""The work of a first call is unseen by the program, and its failures never reach the caller."""

import contextlib
import io
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from conv_helpers import give_every_plan_a_workspace
from helpers import (
    DEVICE,
    ON_GPU,
    allocating_with,
    assert_right,
    described,
    exact,
    handle,
    no_memory_for_workspace,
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
from stridewise.core import notices
from stridewise.core.errors import Unsupported, require
from stridewise.core.notices import StridewiseWarning, print_escalated
from stridewise.device.arch import TARGETS
from stridewise.ops.attention.operator import ATTENTION
from stridewise.ops.attention.signature import AttentionArgs
from stridewise.ops.conv import operator
from stridewise.ops.conv.cases import load_cases
from stridewise.ops.conv.family import family
from stridewise.ops.conv.geometry import Geometry
from stridewise.ops.conv.operator import CONVOLUTION, ConvArgs
from stridewise.ops.gemm.operator import GEMM, GemmArgs
from stridewise.ops.layout.operator import UPSAMPLE, UpsampleArgs
from stridewise.ops.norm.cases import NormCase
from stridewise.ops.reduce.operator import SOFTMAX, SoftmaxArgs
from stridewise.runtime import cache_files, identity, isolation
from stridewise.runtime import handle as handles
from stridewise.runtime.dispatch import dispatcher, planner, planning
from stridewise.runtime.jit.triton_api import KernelError
from stridewise.runtime.settings import Choice
from stridewise.runtime.tuning import tuner
from stridewise.runtime.tuning.records import Record, Store
from stridewise.runtime.verify import spot_check

pytestmark = pytest.mark.usefixtures("new_process")

OURS = Choice("triton")
PLAIN = Geometry((1,), (0,), (1,), False, (0,), 1)


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


def convolve(*lengths, **settings):
    """Convolutions of these lengths, which must be right. Gives the backend of each."""
    w, inputs = randn(4, 4, 3), [randn(1, 4, length) for length in lengths]
    with stridewise.enabled(backend="triton", **settings), stridewise.trace() as trace:
        results = [F.conv1d(x, w) for x in inputs]
    for x, y in zip(inputs, results, strict=True):
        assert_right(y, F.conv1d(exact(x), exact(w)))
    return [call.backend for call in trace.calls]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (handles, "require_supported"),
        (isolation, "relaxed_capture"),
        (operator, "_validated"),
        (family, "candidates"),
        (family, "build"),
        (family, "proxies"),
        (family, "make_trial"),
        (handles.Handle, "_open"),
        (cache_files, "read"),
        (planning, "_assembled"),
    ],
)
def test_a_failure_of_ours_costs_one_warning_and_stock_answers(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, raising(ZeroDivisionError("a bug")))
    with pytest.warns(StridewiseWarning, match="ZeroDivisionError: a bug") as given:
        assert convolve(5, 5, 6) == ["vendor"] * 3
    assert len(given) == 1


@pytest.mark.parametrize(("owner", "name"), [(tuner, "_race"), (Store, "get"), (Store, "__init__")])
def test_a_failure_in_tuning_leaves_the_default_plan(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, raising(ZeroDivisionError("a bug")))
    with pytest.warns(StridewiseWarning, match="tuning failed") as given:
        assert convolve(5, 6, tune=True) == ["triton"] * 2
    assert len(given) == 1


def test_a_plan_that_fails_at_its_first_launch_is_not_tried_again(monkeypatch):
    assert convolve(5) == ["triton"]
    launches, solve = [], planner.solve

    def unlaunchable(*arguments):
        plan = solve(*arguments)
        plan.launch = lambda *given: launches.append(given) or 1 / 0
        plan.launches = [bound._replace(native=None) for bound in plan.launches]
        return plan

    monkeypatch.setattr(planner, "solve", unlaunchable)
    handle().forget_plans()
    with pytest.warns(StridewiseWarning, match="launching failed"):
        assert convolve(5, 5) == ["vendor"] * 2
    assert len(launches) == 1


def test_an_interrupt_passes_and_leaves_nothing_behind(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(family, "make_trial", raising(KeyboardInterrupt()))
        with pytest.raises(KeyboardInterrupt):
            convolve(5)
    assert convolve(5) == ["triton"]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError])
@pytest.mark.parametrize("name", ["candidates", "make_trial"])
def test_no_memory_to_plan_in_is_quiet_and_is_not_remembered(monkeypatch, name, error):
    with monkeypatch.context() as patch:
        patch.setattr(family, name, raising(error()))
        assert convolve(5) == ["vendor"]
    assert convolve(5) == ["triton"]


def test_no_memory_for_the_result_is_raised():
    assert convolve(5) == ["triton"]
    handle().forget_plans()
    with allocating_with(raising(torch.OutOfMemoryError())), pytest.raises(torch.OutOfMemoryError):
        convolve(5)


def test_no_memory_for_any_plans_workspace_is_left_to_stock(monkeypatch):
    give_every_plan_a_workspace(monkeypatch)
    assert convolve(5) == ["triton"]
    with no_memory_for_workspace():
        assert convolve(5) == ["vendor"]
    assert convolve(5) == ["triton"]


@pytest.mark.parametrize("handler", [lambda number, frame: 1 / 0, lambda *arguments: 1 / 0])
def test_what_a_signal_handler_raises_is_the_programs(monkeypatch, handler):
    previous = signal.signal(signal.SIGINT, handler)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(family, "build", lambda *_: signal.raise_signal(signal.SIGINT))
            with pytest.raises(ZeroDivisionError):
                convolve(5)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert convolve(5) == ["triton"]


def test_a_warning_that_is_made_an_error_is_printed(monkeypatch, capsys):
    monkeypatch.setattr(notices, "print_escalated", print_escalated)  # the suite's own fails a test
    monkeypatch.setattr(family, "build", raising(ZeroDivisionError()))
    with warnings.catch_warnings():
        warnings.simplefilter("error", StridewiseWarning)
        assert convolve(5, 6) == ["vendor"] * 2
    assert capsys.readouterr().err.count("stridewise: planning failed") == 1


@pytest.mark.parametrize("closed", [False, True])
def test_a_broken_standard_error_is_harmless(monkeypatch, capsys, closed):
    stream = io.StringIO()
    stream.close()
    with monkeypatch.context() as patch, warnings.catch_warnings():
        patch.setattr(sys, "stderr", stream if closed else None)
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *rest: sys.stderr.write(str(message))
        notices.tell("a notice")
        patch.setattr(family, "build", raising(ZeroDivisionError()))
        assert convolve(5) == ["vendor"]
    assert capsys.readouterr() == ("", "")


def test_a_cache_under_a_home_that_does_not_exist_is_a_plain_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", "~no-such-user/cache")
    assert convolve(5) == ["triton"]


def record(card, problem, winner, ours, vendors):
    key, config = identity.record_key(family, problem, card.arch), identity.plain(winner.config)
    card.store.put(Record(key, "", winner.solver, config, ours, vendors))


def test_no_timing_hands_over_a_call_that_the_vendor_gets_wrong(monkeypatch):
    card = handles.Handle(torch.device("cpu"), TARGETS["sm_90"])
    problem = load_cases()[0].problem("last", "fwd")
    winner = family.candidates(problem, card.arch)[1]
    record(card, problem, winner, ours=2.0, vendors=1.0)
    with pytest.raises(Unsupported, match="faster when this was tuned"):
        planner.choose(card, family, problem, Choice("auto"))
    monkeypatch.setattr(family, "vendor_is_faulty", lambda problem, arch: True)
    assert planner.choose(card, family, problem, Choice("auto")) == winner


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("vendor_is_between", [False, True])
def test_auto_judges_the_next_kernel_against_the_vendor(monkeypatch, tuned, vendor_is_between):
    card = handles.Handle(torch.device("cpu"), TARGETS["sm_90"])
    problem = load_cases()[0].problem("last", "fwd")
    ranked = family.candidates(problem, card.arch)
    best = ranked[0]
    limit = best.microseconds if vendor_is_between else ranked[-1].microseconds

    def plan_of(card, family, problem, candidate, recipe):
        if candidate.microseconds <= best.microseconds:
            raise KernelError("the_best does not compile")
        return candidate

    monkeypatch.setattr(planner, "_checked", plan_of)
    monkeypatch.setattr(family, "require_gain", lambda p, a, time: require(time <= limit, "slower"))
    if tuned:
        record(card, problem, best, ours=1.0, vendors=2.0)
    refusal = pytest.raises(Unsupported, match="does not compile; then slower")
    with (
        pytest.warns(StridewiseWarning, match="set aside"),
        refusal if vendor_is_between else contextlib.nullcontext(),
    ):
        assert planner.solve(card, family, problem, Choice("auto")) in ranked[1:]
    assert planner.solve(card, family, problem, OURS) in ranked[1:]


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
    "hooks": lambda: torch.autograd.graph.saved_tensors_hooks(*[raising(ZeroDivisionError())] * 2),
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
