"""Draws the whole models' times."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from stridewise.cli.bench.model_timing import Run, paired

_LEVELS = {"eager": "enable()", "fused": "enable() and fuse"}
_STOCK, _OURS = "#a8adb5", "#1f6fd0"


def draw(device: str, runs: Sequence[Run], path: Path) -> None:
    """One panel for each layout or mode, with the speed-up beside our bar."""
    models = list(dict.fromkeys(run.model for run in runs))
    setups = list(dict.fromkeys((run.layout, run.mode) for run in runs))
    figure = Figure(figsize=(8, 0.9 + 0.36 * len(models)), layout="constrained")
    panels = figure.subplots(1, len(setups), sharey=True, sharex=True, squeeze=False)[0]
    for panel, (layout, mode) in zip(panels, setups, strict=True):
        pairs = paired([run for run in runs if (run.layout, run.mode) == (layout, mode)])
        rows = [models.index(run.model) for run, _ in pairs]  # not every model has every setup
        stock, ours = ([run.step_ms for run in side] for side in zip(*pairs, strict=True))
        panel.barh([i - 0.2 for i in rows], stock, 0.4, color=_STOCK, label="PyTorch")
        bars = panel.barh([i + 0.2 for i in rows], ours, 0.4, color=_OURS, label="Stridewise")
        gains = [f"{a / b:.2f}\N{MULTIPLICATION SIGN}" for a, b in zip(stock, ours, strict=True)]
        panel.bar_label(bars, gains, padding=3, fontsize=8)
        title = _LEVELS.get(mode, f"Compiled, {mode}") + ", channels-last" * (layout == "last")
        panel.set_title(title, fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(models)), models)
    panels[0].invert_yaxis()
    panels[-1].legend(frameon=False, loc="best", fontsize=8)
    figure.supxlabel(f"Milliseconds a step, {device}", fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
