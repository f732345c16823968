"""Switches Stridewise on and off for the whole process."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import torch

from stridewise.core import versions
from stridewise.core.errors import refusal
from stridewise.core.notices import warn_once
from stridewise.core.torch_switches import SUGGEST_NHWC
from stridewise.eager import checkpointed_inference, conversion, lookahead
from stridewise.ops import families
from stridewise.ops.conv.operator import CONVOLUTION
from stridewise.ops.families import selection
from stridewise.runtime import settings
from stridewise.runtime.dispatch import foresight
from stridewise.runtime.dispatch.selection import normalised
from stridewise.runtime.native import activation
from stridewise.runtime.settings import Settings

_HOOKS = {name: families.module_of(name, "aten") for name in families.NAMES}
_earlier: dict[str, str | None] = {}  # the program's value of `SUGGEST_NHWC`, while we set it
foresight.predictors[CONVOLUTION] = lookahead.calls_after


def enable(
    *,
    backend: str | None = None,
    keep_channels_last: bool = False,
    tune: bool = False,
    wait: bool = False,
) -> None:
    """Run PyTorch's convolutions, products, attention, norms and reductions on our kernels.

    Args:
        backend: "auto" takes whichever of our kernel and the vendor's should be faster, "triton"
            takes ours wherever one applies, and "vendor" takes none.
        keep_channels_last: give a channels-last input a channels-last output, also where PyTorch
            would not. Use it with `channels_last(model)`. Code that calls `.view` on such an
            output may need `.reshape`.
        tune: time the candidates for each new problem, and store the winner for later runs.
        wait: make a call wait for kernels that are not yet compiled. By default PyTorch's own
            kernel serves it until they are ready.
    """
    if backend is not None:
        backend = normalised(backend, settings.BACKENDS, "backend")
    if why := refusal(versions.require_supported):
        warn_once(f"{why}. PyTorch's own kernels are used.")
        return
    settings.forget_exclusions()
    switch_to(Settings(backend, bool(keep_channels_last), bool(tune), wait=bool(wait)))


def disable() -> None:
    """Hand every call back to PyTorch, and restore any of its switches that we changed."""
    switch_to(None)


@contextlib.contextmanager
def enabled(
    *,
    backend: str | None = None,
    keep_channels_last: bool = False,
    tune: bool = False,
    wait: bool = False,
) -> Iterator[None]:
    """`enable` for the length of a block, after which the earlier state returns."""
    with restoring():
        enable(backend=backend, keep_channels_last=keep_channels_last, tune=tune, wait=wait)
        yield


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    earlier, driven = settings.active, selection.driven()
    try:
        yield
    finally:
        switch_to(earlier)
        if earlier is None:
            selection.resume(driven)


def switch_to(wanted: Settings | None) -> None:
    if wanted is not None:
        activation.start()
        if wanted.keep_channels_last:
            checkpointed_inference.install()
    with selection.changing():
        settings.active = wanted
        _suggest_channels_last(wanted is not None and wanted.keep_channels_last)
        if wanted is None:
            settings.choices.clear()
            selection.restore_all()
        else:
            selection.apply_all()
            install_hooks()


def install_hooks() -> None:
    """A family that is the vendor's from the start is not hooked, and so pays nothing."""
    active = settings.active
    if active is None:
        return
    for name, hooks in _HOOKS.items():
        hooks.install(active, settings.choices[name].backend in ("auto", "triton"))
    conversion.install()  # a model or a checkpoint that is loaded may have been converted


def _suggest_channels_last(wanted: bool) -> None:
    """On ROCm, PyTorch's convolutions give channels-last only while this variable is set."""
    if wanted and torch.version.hip:
        _earlier.setdefault(SUGGEST_NHWC, os.environ.get(SUGGEST_NHWC))
        os.environ[SUGGEST_NHWC] = "1"
    elif _earlier:
        name, value = _earlier.popitem()
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
