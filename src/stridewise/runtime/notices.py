"""What we tell the user, on standard error."""

from __future__ import annotations

import sys
import warnings

_given: set[object] = set()


class StridewiseWarning(UserWarning):
    pass


def warn_once(message: str, key: object = None) -> None:
    """Warnings with the same `key` (by default, the same text) count as one."""
    key = message if key is None else key
    if key not in _given:
        _given.add(key)
        warnings.warn(f"stridewise: {message}", StridewiseWarning, stacklevel=2)


def tell(message: str) -> None:
    print(f"stridewise: {message}", file=sys.stderr, flush=True)


def tell_once(message: str) -> None:
    if message not in _given:
        _given.add(message)
        tell(message)
