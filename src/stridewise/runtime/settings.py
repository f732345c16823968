"""The process-wide switches. They are not per thread: a backward pass runs on another thread."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

BACKENDS = ("auto", "triton", "vendor")


class Settings(NamedTuple):
    """The arguments of `enable`."""

    backend: str | None = None
    keep_channels_last: bool = False
    tune: bool = False
    solver: str | None = None  # the benchmark's way to time one solver alone


class Choice(NamedTuple):
    """All that the settings and preferences mean for the plans of one family."""

    backend: str
    tune: bool = False
    solver: str | None = None


class Snapshot(NamedTuple):
    """What applied to a call, for its recomputation."""

    choices: dict[str, Choice]
    keeping: bool


active: Settings | None = None  # None while Stridewise is disabled
choices: dict[str, Choice] = {}  # by family, while it is enabled
passing_threads: set[int] = set()
_excluded: dict[int, int] = {}  # by thread: how many excluded modules it is inside
_replayed: dict[int, Snapshot] = {}  # by thread: what applies in place of all these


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
    keeps = active is not None and active.keep_channels_last
    return keeps and not (_excluded and threading.get_ident() in _excluded)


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
        yield
    finally:
        if outer is None:
            del _replayed[thread]
        else:
            _replayed[thread] = outer


def forget_exclusions() -> None:
    """An interrupted module never says that it has ended."""
    _excluded.pop(threading.get_ident(), None)


def exclude_here(change: int) -> None:
    depth = _excluded.pop(threading.get_ident(), 0) + change
    if depth > 0:
        _excluded[threading.get_ident()] = depth


@contextlib.contextmanager
def passing_on() -> Iterator[None]:
    """In this block, this thread's calls all go to stock."""
    added = {threading.get_ident()} - passing_threads
    passing_threads.update(added)
    try:
        yield
    finally:
        passing_threads.difference_update(added)
