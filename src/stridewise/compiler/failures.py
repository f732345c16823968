"""Keeps a failure of our own rules and choices from the caller: Inductor then does without them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from torch.fx import GraphModule

from stridewise.compiler import inductor
from stridewise.core import notices
from stridewise.core.notices import warn_once

_T = TypeVar("_T")


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _warn(part: str, cause: str) -> None:
    warn_once(f"Inductor compiles without our {part}, which failed ({cause})", (__name__, part))


def or_none(part: str, work: Callable[[], _T]) -> _T | None:
    """For work that changes nothing until it has succeeded."""
    try:
        return work()
    except inductor.SIGNALS:
        raise
    except Exception as error:
        notices.raise_if_interruption(error)
        _warn(part, _describe(error))
        return None


def or_plain(part: str, module: GraphModule, ours: Callable[[], _T], plain: Callable[[], _T]) -> _T:
    """`plain` gets the module with the graph that it had before `ours` began. If that fails as
    well, the fault is not ours, and its error is the one that the caller sees."""
    original = inductor.copy_of(module.graph)
    try:
        return ours()
    except inductor.SIGNALS:
        raise
    except Exception as error:
        notices.raise_if_interruption(error)
        cause = _describe(error)
    module.graph = original
    result = plain()
    _warn(part, cause)
    return result
