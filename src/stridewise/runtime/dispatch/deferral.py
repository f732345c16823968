"""Lets stock serve a call while its kernels are compiled and checked in the background.

Workers compile the kernels and compute the spot checks' references. What is left needs the GPU:
loading, one launch and a comparison. The program's own calls do that, within a budget of time.
"""

from __future__ import annotations

import atexit
import contextlib
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple, cast

import torch

from stridewise.core import notices, torch_api, torch_switches
from stridewise.core.errors import NotNow, Unsupported
from stridewise.core.family import Candidate, Family, P, SomeFamily, Trial
from stridewise.device.arch import Arch
from stridewise.runtime import isolation, settings
from stridewise.runtime.handle import Handle
from stridewise.runtime.jit import workers
from stridewise.runtime.jit.pool import Job, JobError, Pool, PoolError, Priority, cores
from stridewise.runtime.jit.triton_api import KernelError
from stridewise.runtime.jit.variant import Variant
from stridewise.runtime.native import memos
from stridewise.runtime.verify import spot_check

REASON = "its kernels are being compiled and checked in the background"
_DONE = "the kernels are ready, and are cached for later runs."
_POLL_SECONDS = 0.02
_BURST_SECONDS, _SHARE = 0.3, 0.5  # of the program's time that checks may take: at once, and in all
_STOCK_ELEMENTS = 1 << 31  # from here on, several of stock's kernels raise or wrap around


class Need(NamedTuple):
    """A chosen candidate, some of whose kernels are not compiled or not checked."""

    family: SomeFamily
    problem: Hashable
    candidate: Candidate
    variants: Sequence[Variant]


class Pending(NotNow):
    def __init__(self, *needs: Need, stock_can_serve: bool = True) -> None:
        super().__init__(REASON)
        self.needs, self.stock_can_serve = needs, stock_can_serve


class _Check(NamedTuple):
    need: Need
    reference: Job | list[Trial] | None  # None if it is to be computed with the check


class Script:
    """Which calls of an op above autograd were deferred. Stock saves other tensors than we do, so a
    checkpoint's recomputation has to defer the same ones."""

    def __init__(self, recorded: Script | None = None) -> None:
        self.deferred: set[int] = set(recorded.deferred) if recorded else set()
        self._calls = 0

    @contextlib.contextmanager
    def next_call(self) -> Iterator[None]:
        self._calls = number = self._calls + 1
        if number in self.deferred:
            memos.abandon()
            raise Pending
        try:
            yield
        except Pending:
            self.deferred.add(number)
            raise


class _Thread(threading.local):
    waits = False  # whether each call has to wait for its kernels
    script: Script | None = None
    stands_in = False  # whether stock is serving a deferred call


class _Budget:
    def __init__(self) -> None:
        self._left, self._since = _BURST_SECONDS, time.monotonic()

    def has_room(self) -> bool:
        now = time.monotonic()
        self._left = min(_BURST_SECONDS, self._left + _SHARE * (now - self._since))
        self._since = now
        return self._left > 0

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._left -= time.monotonic() - start


# These workers import PyTorch, so there are few.
_references = Pool(lambda waiting: max(1, min(4, cores() // 5)), {"OMP_NUM_THREADS": "2"})
_checks: weakref.WeakKeyDictionary[Handle, dict[Variant, _Check]] = weakref.WeakKeyDictionary()
_here, _budget = _Thread(), _Budget()
_next_poll = 0.0  # on the monotonic clock
_has_deferred = False  # whether the program has been told that stock stands in


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """In this block, this thread's calls wait for their kernels."""
    outer, _here.waits = _here.waits, True
    try:
        yield
    finally:
        _here.waits = outer


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """The block in which stock serves a deferred call. Its own ops ask for no kernels, which would
    soon be of no use, and cuDNN's search would not be repaid either."""
    outer, _here.stands_in = _here.stands_in, True
    searched = torch_switches.set_cudnn_benchmark(False)
    try:
        yield
    finally:
        _here.stands_in = outer
        if searched:
            torch_switches.set_cudnn_benchmark(True)


def is_standing_in() -> bool:
    return _here.stands_in


@contextlib.contextmanager
def following(script: Script) -> Iterator[None]:
    outer, _here.script = _here.script, script
    try:
        yield
    finally:
        _here.script = outer


def script_here() -> Script | None:
    return _here.script


def must_wait(is_backend_op: bool) -> bool:
    """Whether this thread's call has to wait, even though the program has not asked to."""
    if _here.waits or torch_switches.is_repeatable():
        return True
    is_hooked, is_replayed = bool(torch_api.saved_tensor_hooks(False)), settings.is_replaying()
    if settings.keeping_here():  # the sides' layouts differ, and so would a dropout's masks
        records = torch.is_grad_enabled() or torch_api.is_in_function_forward()
        is_recomputed = is_replayed or (torch_api.is_in_backward() and records)
        return is_hooked or is_recomputed or torch_api.is_in_programs_function()
    return not is_backend_op and (is_replayed or (is_hooked and _here.script is None))


def stock_can_serve(family: Family[P], problem: P, arch: Arch) -> bool:
    if family.vendor_is_faulty(problem, arch) or not family.vendor_is_on():
        return False
    fits = all(max(v.span, prod(v.shape)) < _STOCK_ELEMENTS for v in spot_check.views_in(problem))
    return fits and family.stock_can_stand_in(problem, arch)


def request(handle: Handle, needs: Sequence[Need]) -> bool:
    """Starts the work. Gives False if the caller is to do it now, because no worker can, or because
    the kernels are cached and only their checks are left. If those were deferred too, a call made
    once in each run would never be ours."""
    global _has_deferred
    if _here.stands_in:
        return True
    is_compiled = not lacking(handle, needs) and not is_awaited(handle, needs)
    if (is_compiled and _budget.has_room()) or not prepare(handle, needs, Priority.DEFERRED):
        return False
    _has_deferred = True
    notices.tell_once("compiling kernels in the background. Meanwhile PyTorch's own are used.")
    return True


def lacking(handle: Handle, needs: Iterable[Need]) -> list[Variant]:
    return handle.unknown(variant for need in needs for variant in need.variants)


def prepare(handle: Handle, needs: Sequence[Need], priority: Priority) -> bool:
    """Has workers compile the kernels and compute their references. Gives False if none can."""
    with handle.lock:
        checks, unknown = _checks.setdefault(handle, {}), lacking(handle, needs)
        workers.submit(unknown, handle.arch, priority)
        if any(v not in checks and not workers.is_compiling(v, handle.arch) for v in unknown):
            return False
        _add_checks(handle, needs, _reference_for)
    _references.poll()
    return True


def _add_checks(
    handle: Handle, needs: Iterable[Need], refer: Callable[[Handle, Need], Job | list[Trial] | None]
) -> None:
    checks = _checks.setdefault(handle, {})
    for need in needs:
        if new := [v for v in need.variants if v not in handle.checked and v not in checks]:
            checks |= dict.fromkeys(new, _Check(need, refer(handle, need)))


def _reference_for(handle: Handle, need: Need) -> Job | None:
    proxies = spot_check.proxies_of(handle.arch, *need)
    with contextlib.suppress(PoolError, pickle.PicklingError, AttributeError):
        work = (spot_check.make_trials, need.family.make_trial, proxies)
        return _references.submit(Priority.LIKELY, *work)
    return None


def _trials_for(handle: Handle, need: Need) -> list[Trial]:
    return spot_check.make_trials(need.family.make_trial, spot_check.proxies_of(handle.arch, *need))


def is_awaited(handle: Handle, needs: Iterable[Need]) -> bool:
    checks = _checks.get(handle, {})
    return any(variant in checks for need in needs for variant in need.variants)


def charged() -> contextlib.AbstractContextManager[None]:
    """A block whose time counts against the checks' budget."""
    return _budget.spending()


def advance(handle: Handle) -> None:
    """Loads and checks the kernels that the workers have finished, while the budget lasts."""
    global _next_poll
    if not _checks.get(handle) or time.monotonic() < _next_poll or handle.capturing():
        return
    with handle.lock, notices.dispensable("checking a kernel"):
        workers.pool.poll()
        _references.poll()
        while _budget.has_room() and (check := _first_ready(handle)):
            with _budget.spending():
                _finish(handle, check)
        _next_poll = time.monotonic() + _POLL_SECONDS
    if _has_deferred and not _checks[handle]:
        notices.tell_once(_DONE)


@isolation.isolated()
def wait_for(handle: Handle, needs: Sequence[Need]) -> None:
    """Waits until their kernels are compiled, and spends that time on references and on the checks
    of other kernels."""
    variants = [variant for need in needs for variant in need.variants]
    if handle.capturing():
        return
    with handle.lock:
        if any(workers.is_compiling(variant, handle.arch) for variant in variants):
            _add_checks(handle, needs, _trials_for)
        while any(workers.is_compiling(variant, handle.arch) for variant in variants):
            if check := _first_ready(handle):
                _finish(handle, check)
            workers.pause()
            _references.poll()
        _references.poll()
        for variant in variants:
            if check := _checks.get(handle, {}).get(variant):
                _finish(handle, check)


def _first_ready(handle: Handle) -> _Check | None:
    for check in _checks.get(handle, {}).values():
        is_compiling = any(workers.is_compiling(v, handle.arch) for v in check.need.variants)
        if not is_compiling and (not isinstance(check.reference, Job) or check.reference.is_done):
            return check
    return None


@isolation.isolated()
def _finish(handle: Handle, check: _Check) -> None:
    """The handle keeps any failure, and the call's next planning reports it."""
    checks, trials = _checks[handle], check.reference
    for variant in [variant for variant, other in checks.items() if other is check]:
        del checks[variant]
    if isinstance(job := trials, Job):
        trials = None
        with contextlib.suppress(JobError, PoolError):
            trials = _references.result(job) if job.is_done else None
        _references.cancel(job)
    with contextlib.suppress(KernelError, Unsupported):
        handle.load(check.need.variants)
        if all(variant in handle.kernels for variant in check.need.variants):
            spot_check.require_checked(handle, *check.need, cast("list[Trial] | None", trials))


@atexit.register  # after the pools have registered, so that it runs before they close
def _tell_of_unfinished() -> None:
    if _has_deferred and any(_checks.values()):
        workers.pool.poll()
        if count := len(workers.pool.unfinished):
            notices.tell(
                f"the program ended with {count} of its kernels still to compile. "
                "`stridewise warm` runs a program until all are cached."
            )
        else:  # the last ones belong to calls that were not made again
            notices.tell_once(_DONE)
