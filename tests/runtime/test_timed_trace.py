"""A timed trace gives each kernel's time to its call, and says what would help."""

import pytest
import torch
from helpers import DEVICE
from torch import nn

import stridewise
from stridewise.core.torch_profiler import Kernel, Op
from stridewise.runtime.dispatch.deferral import REASON
from stridewise.runtime.report import advice
from stridewise.runtime.report.spans import PREFIX, Span
from stridewise.runtime.report.timings import Kind, Timings, attributed

MS = 1_000_000


def test_the_three_groups_have_their_shapes_and_lines():
    x, w = torch.randn(1, 4, 8, 8, device=DEVICE), torch.randn(8, 4, 3, 3, device=DEVICE)
    wide = x.double(), w.double()

    def step():
        torch.conv2d(x, w)
        torch.conv2d(*wide)
        x.cumsum(1)

    with stridewise.enabled(backend="triton"):
        step()
        with stridewise.trace(timed=True) as trace:
            step()
    rows = {(each.group, each.op): each for each in trace.timings}
    line = step.__code__.co_firstlineno
    taken, passed = rows["taken", "convolution"], rows["passed on", "convolution"]
    assert taken.shapes == passed.shapes == (x.shape, w.shape)
    assert "float64" in passed.detail
    assert [taken.source, passed.source] == [f"{__file__}:{line + i}" for i in (1, 2)]
    uncovered = rows["not covered", "cumsum"]
    assert (uncovered.shapes, uncovered.source) == ((x.shape,), f"after {passed.source}")
    times = [each.ms for each in trace.timings]
    assert times == sorted(times, reverse=True)
    assert min(taken.ms, passed.ms, uncovered.ms) > 0
    assert "Not covered" in str(trace)
    assert (taken.count, passed.count) == (1, 1)


def test_it_advises_fusing_only_until_the_model_is_fused():
    layers = nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.GroupNorm(2, 8)
    model, x = nn.Sequential(*layers).to(DEVICE), torch.randn(1, 4, 8, 8, device=DEVICE)

    def advises_fusing():
        model(x)
        with stridewise.trace(timed=True) as trace:
            model(x)
        timings = trace._timings
        timings.elapsed = timings.busy  # so small a model waits for the host
        return "fuse" in " ".join(advice.next_steps(timings, trace._is_fused))

    with stridewise.enabled(backend="triton"):
        assert advises_fusing()
        stridewise.fuse(model)
        assert not advises_fusing()


def test_it_makes_way_for_the_programs_profiler_and_cannot_start_under_one():
    x = torch.ones(4, device=DEVICE)
    with stridewise.trace(timed=True) as trace:
        x.cumsum(0)
        with torch.profiler.profile() as theirs:
            x.flip(0)
            with pytest.raises(RuntimeError, match="profiler is running"):
                stridewise.trace(timed=True).__enter__()
    assert "aten::flip" in [event.name for event in theirs.events()]
    assert "flip" not in [each.op for each in trace.timings] != []


def profile(elapsed_ms):
    ops = [
        Op(1, 0, 4 * MS, "aten::convolution", 1, []),
        Op(1, MS, 3 * MS, f"{PREFIX}7", 2, []),
        Op(1, 2 * MS, 2 * MS + 10, "aten::fill_", 3, []),
        Op(2, 2 * MS, 2 * MS + 10, "aten::cumsum", 4, [[2, 3], []]),
    ]
    names = ("stridewise_repack", 2), ("fill", 3), ("cumsum", 4), ("stridewise_norm", 0)
    kernels = [Kernel(i * MS, (i + 2) * MS, *named) for i, named in enumerate(names)]
    spans = {7: Span("convolution", "conv", "halo", None, "a.py:1", ((1, 2),))}
    return attributed(ops, kernels, spans, elapsed_ms * MS, on_gpu=True)


def test_kernels_go_to_the_call_that_holds_their_op_on_its_own_thread():
    timings = profile(9)
    assert [(t.ms, t.count, t.group, t.op, t.source) for t in timings.ranked()] == [
        (4, 1, "taken", "convolution", "a.py:1"),
        (2, 1, "not covered", "cumsum", "after a.py:1"),
        (2, 1, "taken", "stridewise_norm", ""),
    ]
    assert (timings.repacks, timings.busy) == (2 * MS, 5 * MS)


def test_the_traces_own_time_is_not_taken_for_the_programs():
    assert [advice.waits_for_host(profile(ms)) for ms in (9, 14)] == [False, True]


@pytest.mark.parametrize(
    ("kind", "repacks", "elapsed", "words"),
    [
        (Kind("taken", "convolution", "conv"), 0, 100, []),
        (Kind("taken", "convolution", "conv"), 20, 100, ["fuse", "channels_last"]),
        (Kind("taken", "mm", "gemm"), 0, 200, ["`stridewise doctor`|larger batch"]),
        (Kind("passed on", "mm", "gemm", "auto: no timings for this"), 0, 100, ["tune"]),
        (Kind("passed on", "mm", "gemm", REASON), 0, 100, ["warm"]),
    ],
)
def test_advice(kind, repacks, elapsed, words):
    timings = Timings(repacks=repacks, busy=100, elapsed=elapsed)
    timings.times[kind] = 100
    steps = advice.next_steps(timings, is_fused=False)
    for step, wanted in zip(steps, words, strict=True):
        assert any(word in step for word in wanted.split("|"))
