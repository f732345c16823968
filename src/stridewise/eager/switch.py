"""Switches Stridewise on and off for the whole process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from stridewise.eager import conv
from stridewise.runtime import settings
from stridewise.runtime.settings import Settings


def enable(*, backend: str | None = None, keep_channels_last: bool = False) -> None:
    """Run PyTorch's convolutions on Stridewise's kernels.

    Args:
        backend: "auto" takes whichever of our kernel and the vendor's should be faster, "triton"
            takes ours wherever one applies, and "vendor" takes none.
        keep_channels_last: give a channels-last input a channels-last output, also where PyTorch
            would not. Code that calls `.view` on such an output may need `.reshape`.
    """
    if backend is not None and backend not in settings.BACKENDS:
        raise ValueError(
            f"unknown backend {backend!r}: choose one of {', '.join(settings.BACKENDS)}"
        )
    switch_to(Settings(backend, bool(keep_channels_last)))


def disable() -> None:
    """Hand every call back to PyTorch."""
    switch_to(None)


@contextlib.contextmanager
def enabled(*, backend: str | None = None, keep_channels_last: bool = False) -> Iterator[None]:
    """`enable` for the length of a block, after which the earlier state returns."""
    with restoring():
        enable(backend=backend, keep_channels_last=keep_channels_last)
        yield


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    earlier = settings.active
    try:
        yield
    finally:
        switch_to(earlier)


def switch_to(wanted: Settings | None) -> None:
    if wanted is not None:
        conv.install(wanted)
    settings.active = wanted
