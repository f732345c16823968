"""A failure of ours never reaches the caller: stock answers."""

import contextlib
import io
import signal
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from conv_helpers import give_every_plan_a_workspace
from helpers import (
    allocating_with,
    assert_right,
    exact,
    handle,
    no_memory_for_workspace,
    randn,
)

import stridewise
from stridewise.core import notices
from stridewise.core.errors import Unsupported, require
from stridewise.core.notices import StridewiseWarning, print_escalated
from stridewise.device.arch import TARGETS
from stridewise.ops.conv import operator
from stridewise.ops.conv.cases import load_cases
from stridewise.ops.conv.family import family
from stridewise.runtime import cache_files, identity, isolation
from stridewise.runtime import handle as handles
from stridewise.runtime.dispatch import planner, planning
from stridewise.runtime.jit.triton_api import KernelError
from stridewise.runtime.settings import Choice
from stridewise.runtime.tuning import tuner
from stridewise.runtime.tuning.records import Record, Store

pytestmark = pytest.mark.usefixtures("new_process")

OURS = Choice("triton")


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
