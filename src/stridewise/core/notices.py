"""Warnings and messages for the user, on standard error. Writing one never raises."""

from __future__ import annotations

import contextlib
import itertools
import sys
import traceback
import warnings
from collections.abc import Iterator

from stridewise.core.errors import Unsupported

_given: set[object] = set()


class StridewiseWarning(UserWarning):
    pass


def warn_once(message: str, key: object = None) -> None:
    """Warnings with the same `key` (by default, the same text) count as one."""
    key = message if key is None else key
    if key not in _given:
        _given.add(key)
        try:
            warnings.warn(f"stridewise: {message}", StridewiseWarning, stacklevel=2)
        except StridewiseWarning:
            print_escalated(message)
        except Exception:  # standard error is closed, or the program's own handler has failed
            pass


def print_escalated(message: str) -> None:
    """Prints a warning that `-W error` made an exception, so that it does not fail the call."""
    tell(message)


def raise_if_interruption(error: Exception) -> None:
    """What the program's signal handler raises in the middle of our work, such as a timeout, is
    no failure of that work. A handler is known by its argument, the frame that it interrupts."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for outer, inner in itertools.pairwise(frames):
        if str(inner.f_globals.get("__name__")).startswith("stridewise."):
            continue  # a recording's watch is given a frame too
        for value in inner.f_locals.values():
            if any(each is outer for each in (value if type(value) is tuple else [value])):
                raise error


def warn_of(error: Exception, work: str, outcome: str) -> Unsupported:
    """Warns once for each type of unexpected error in `work`, and returns it as a fallback."""
    raise_if_interruption(error)
    failure = f"{work} failed with {type(error).__name__}: {error}"
    warn_once(f"{failure}. {outcome}", (work, type(error)))
    return Unsupported(failure)


@contextlib.contextmanager
def dispensable(work: str) -> Iterator[None]:
    """Wraps optional work: an error ends the block, and costs one warning."""
    try:
        yield
    except Exception as error:
        warn_of(error, work, "Stridewise goes on without it.")


def tell(message: str) -> None:
    with contextlib.suppress(Exception):  # standard error may be closed, full or None
        sys.stderr.write(f"stridewise: {message}\n")
        sys.stderr.flush()


def tell_once(message: str) -> None:
    if message not in _given:
        _given.add(message)
        tell(message)
