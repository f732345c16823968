"""Python source that is written at run time, with the objects that it names."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any


class Source:
    def __init__(self) -> None:
        self._namespace: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._serials = itertools.count()

    def variable(self) -> str:
        return f"v{next(self._serials)}"

    def constant(self, value: object) -> str:
        """An expression for this very object, or for an equal string."""
        if value is None or value is True or value is False:
            return repr(value)
        if type(value) is str:
            return repr(value)
        if id(value) not in self._names:
            self._names[id(value)] = name = f"c{next(self._serials)}"
            self._namespace[name] = value
        return self._names[id(value)]

    def function(self, parameters: str, lines: Iterable[str]) -> Callable[..., Any]:
        """Its frames count as ours, so a trace names the program's own line."""
        text = "\n    ".join([f"def fused({parameters}):", *lines])
        exec(compile(text, f"{__file__} (generated)", "exec"), self._namespace)
        return self._namespace.pop("fused")  # type: ignore[no-any-return]
