"""A table of bounded size, for plans and memos."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

MAX_ENTRIES = 8192
_V = TypeVar("_V")


class Cache(Generic[_V]):
    """Keeps what was used lately. Entries age by generations, so that a hit seldom writes."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._young: dict[Hashable, _V] = {}
        self._old: dict[Hashable, _V] = {}

    def __len__(self) -> int:
        return len(self._young.keys() | self._old.keys())

    def get(self, key: Hashable) -> _V | None:
        value = self._young.get(key)
        if value is None and (value := self._old.get(key)) is not None:
            self.put(key, value)
        return value

    def put(self, key: Hashable, value: _V) -> None:
        if 2 * len(self._young) >= MAX_ENTRIES:
            self._young, self._old = {}, self._young
        self._young[key] = value
