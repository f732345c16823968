"""The process-wide switches. They are not per thread: a backward pass runs on another thread."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Container, Iterator
from typing import NamedTuple

from stridewise.runtime.native import core
from stridewise.runtime.native.core import Context

BACKENDS = ("auto", "triton", "vendor")


class Settings(NamedTuple):
    """The arguments of `enable`."""

    backend: str | None = None
    keep_channels_last: bool = False
    tune: bool = False
    solver: str | None = None  # lets the benchmark force one solver
    wait: bool = True


class Choice(NamedTuple):
    """All that the settings and preferences mean for the plans of one family."""

    backend: str
    tune: bool = False
    solver: str | None = None
    wait: bool = True  # whether a call waits for its kernels, or else is deferred to stock
    frugal: bool = False  # whether stock may take a short call that would need a new kernel
    no_workspace: bool = False  # set after a call has found no memory for its workspace


class Snapshot(NamedTuple):
    """The settings that applied to a call, kept for a checkpoint's recomputation."""

    choices: dict[str, Choice]
    keeping: bool  # whether channels-last was kept


active: Settings | None = None  # None while Stridewise is disabled
choices: dict[str, Choice] = {}  # by family, while it is enabled
passing_threads: set[int] = set()  # threads whose calls all go straight to stock
_excluded: dict[int, int] = {}  # by thread: how many excluded modules it is inside
_replayed: dict[int, Snapshot] = {}  # by thread: earlier settings that override the above
_CONTEXTS: dict[Context, Container[int]] = {  # the first that has a thread applies
    Context.PASSING: passing_threads,
    Context.REPLAYING: _replayed,
    Context.EXCLUDED: _excluded,
}


def choice_here(family: str) -> Choice | None:
    """None if this thread's calls go straight to stock."""
    if passing_threads and threading.get_ident() in passing_threads:
        return None
    if _replayed and (then := _replayed.get(threading.get_ident())):
        return then.choices.get(family)
    return choices.get(family)


def is_users() -> bool:
    """Whether this thread's calls are the program's, and not those of a spot check or a timing."""
    return threading.get_ident() not in passing_threads


def keeping_here() -> bool:
    """Whether this thread's calls keep channels-last."""
    if _replayed and (then := _replayed.get(threading.get_ident())):
        return then.keeping
    return active is not None and active.keep_channels_last and not is_excluded()


def is_excluded() -> bool:
    """Whether this thread is inside an excluded module, or a checkpoint's inference."""
    return bool(_excluded) and threading.get_ident() in _excluded


def any_thread_has_context() -> bool:
    return bool(passing_threads or _replayed or _excluded)


def _mirror_context() -> None:
    """Tells the core what this thread's calls follow."""
    if core.library is not None:
        thread = threading.get_ident()
        found = (context for context, threads in _CONTEXTS.items() if thread in threads)
        core.library.sw_set_context(next(found, Context.USUAL))


def snapshot() -> Snapshot:
    return _replayed.get(threading.get_ident()) or Snapshot(dict(choices), keeping_here())


def is_replaying() -> bool:
    return bool(_replayed) and threading.get_ident() in _replayed


@contextlib.contextmanager
def replaying(then: Snapshot) -> Iterator[None]:
    """In this block, this thread's calls follow those earlier settings."""
    thread = threading.get_ident()
    outer, _replayed[thread] = _replayed.get(thread), then
    try:
        _mirror_context()
        yield
    finally:
        if outer is None:
            del _replayed[thread]
        else:
            _replayed[thread] = outer
        _mirror_context()


def forget_exclusions() -> None:
    """Resets this thread's depth, which an interrupted excluded module leaves too high."""
    _excluded.pop(threading.get_ident(), None)
    _mirror_context()


def exclude_here(change: int) -> None:
    depth = _excluded.pop(threading.get_ident(), 0) + change
    if depth > 0:
        _excluded[threading.get_ident()] = depth
    _mirror_context()


@contextlib.contextmanager
def passing_on() -> Iterator[None]:
    """In this block, this thread's calls all go to stock."""
    added = {threading.get_ident()} - passing_threads
    passing_threads.update(added)
    try:
        _mirror_context()
        yield
    finally:
        passing_threads.difference_update(added)
        _mirror_context()
