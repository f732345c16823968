"""The steps that would help a program most. Each is ranked by a rough guess of the time it
saves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from stridewise.runtime import settings
from stridewise.runtime.dispatch.deferral import REASON
from stridewise.runtime.native import core
from stridewise.runtime.report.timings import NOT_COVERED, Kind, Timings

_MOST, _LEAST_GAIN = 2, 0.03
_BUSY = 0.7  # with a smaller share of the time, the GPU waits for the host
_TUNED = ("conv", "gemm", "attention")


def waits_for_host(timings: Timings) -> bool | None:
    return None if timings.busy_share is None else timings.busy_share < _BUSY


def next_steps(timings: Timings, is_fused: bool) -> list[str]:
    if not timings.total:
        return []

    def share(counts: Callable[[Kind], object]) -> float:
        return sum([ns for kind, ns in timings.times.items() if counts(kind)]) / timings.total

    if settings.active is None and share(lambda kind: kind.group == NOT_COVERED) == 1:
        return ["Call `stridewise.enable()`, or start the program with `stridewise run`."]
    gains: dict[str, float] = {}
    if deferred := share(lambda kind: kind.detail == REASON):
        step = "Run it again, or use `stridewise warm` or `wait=True`"
        gains[f"{step}: {deferred:.0%} of the time is in calls whose kernels were not ready."] = 1
    repacks = timings.repacks / timings.total
    is_compiled = share(lambda kind: kind.op.startswith("triton_")) > 0
    if share(lambda kind: kind.family == "conv") and not (is_fused or is_compiled):
        between = repacks + share(_could_be_fused)
        step = "Call `stridewise.fuse(model)`, or add `--fuse`"
        text = f"{step}: {between:.0%} of the time is in norms, elementwise ops and layout copies."
        gains[text] = (between + repacks) / 2
        step = "Call `stridewise.channels_last(model)` and `enable(keep_channels_last=True)`"
        text = f"{step}, or add `--channels-last`: {repacks:.0%} of the time is in layout copies."
        gains[text] = 0 if settings.active and settings.active.keep_channels_last else repacks
    guessed = share(lambda kind: kind.family in _TUNED and kind.detail.startswith("auto:"))
    untimed = share(lambda kind: "no timings" in kind.detail)
    step = "Run `stridewise tune` on the program"
    text = f"{step}: {max(guessed, untimed):.0%} of the time is in calls passed on by a guess."
    gains[text] = 0.07 * guessed + 0.25 * untimed
    if busy := timings.busy_share:
        gains = {text: gain * busy for text, gain in gains.items()}
        gains[_for_the_host(is_compiled)] = (1 - busy) * bool(waits_for_host(timings))
    ranked = sorted(gains, key=lambda text: -gains[text])
    return [text for text in ranked if gains[text] >= _LEAST_GAIN][:_MOST]


def _for_the_host(is_compiled: bool) -> str:
    if core.library is None:
        return "Run `stridewise doctor`: it builds the native core, or says why it cannot."
    graphs = (
        'mode="reduce-overhead"' if is_compiled else 'backend="stridewise", mode="reduce-overhead"'
    )
    return f"Feed the GPU sooner: by a larger batch, faster loading, or `torch.compile({graphs})`."


def _could_be_fused(kind: Kind) -> bool:
    if kind.family:
        return kind.family in ("norm", "pointwise", "layout")
    op: Any = getattr(torch.ops.aten, kind.op, None) if kind.op.isidentifier() else None
    return op is not None and any(
        torch.Tag.pointwise in getattr(op, o).tags for o in op.overloads()
    )
