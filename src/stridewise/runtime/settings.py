"""The process-wide switches. They are not per thread: a backward pass runs on another thread."""

from __future__ import annotations

from typing import NamedTuple

BACKENDS = ("auto", "triton", "vendor")


class Settings(NamedTuple):
    backend: str | None = None
    keep_channels_last: bool = False
    solver: str | None = None  # the benchmark's way to time one solver alone


active: Settings | None = None  # None while Stridewise is disabled
