"""The one way to say that a call, a device or a library is not ours to use."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec

_P = ParamSpec("_P")


class Unsupported(Exception):
    """The call falls back to stock. The message is the reason that a trace shows."""


class NotNow(Unsupported):
    """A fallback for this call only: it is not cached, so the next call is planned again."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def require_valid(condition: object, fault: str) -> None:
    """For arguments that stock will refuse, with its own error."""
    require(condition, f"invalid arguments: {fault}")


def refusal(check: Callable[_P, object], *args: _P.args, **kwargs: _P.kwargs) -> Unsupported | None:
    """What `check` raises, for a caller that only asks or reports."""
    try:
        check(*args, **kwargs)
    except Unsupported as reason:  # its traceback would keep the callers' tensors alive
        return Unsupported(str(reason))
    return None
