"""How a trace is printed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from stridewise.runtime.report import advice
from stridewise.runtime.report.timings import GROUPS, Timings

_LISTED, _NAMED = 10, 4  # rows of each group, and ops in its title
_INSTALLED = re.compile(r"\S*(site|dist)-packages.")


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def timed(timings: Timings, steps: Sequence[str]) -> str:
    if not timings.total:
        return "No work was timed."
    total, ranked = timings.total / 1e6, timings.ranked()
    parts = [f"{total:.2f} ms of {'GPU' if timings.on_gpu else 'CPU'} time were recorded."]
    for group in GROUPS:
        if not (own := [each for each in ranked if each.group == group]):
            continue
        rows = [("share", "ms", "calls", "op", "shapes", "source", "solver or reason")]
        for each in own[:_LISTED]:
            amounts = f"{each.ms / total:.1%}", f"{each.ms:.2f}", str(each.count)
            shapes = ", ".join([shape_text(shape) for shape in each.shapes if shape])
            rows.append((*amounts, each.op, shapes, _INSTALLED.sub("", each.source), each.detail))
        by_op: Counter[str] = Counter()
        for each in own:
            by_op[each.op] += round(each.ms * 1e6)
        most = ", ".join([f"{op} {ns / timings.total:.0%}" for op, ns in by_op.most_common(_NAMED)])
        title = f"{group.capitalize()}: {by_op.total() / timings.total:.0%} ({most})"
        more = f"\nand {len(own) - _LISTED} shorter ones" * (len(own) > _LISTED)
        parts.append(f"{title}\n{table(rows)}{more}")
    if timings.busy_share is not None:
        verb = "waits" if advice.waits_for_host(timings) else "does not wait"
        busy = f"the GPU is busy for about {timings.busy_share:.0%} of the time"
        parts.append(f"The program {verb} for the host: {busy}.")
    numbered = [f"{number}. {step}" for number, step in enumerate(steps, 1)]
    parts.append(
        "\n".join(["What would help most:", *numbered])
        if steps
        else "No step of ours would help much."
    )
    return "\n\n".join(parts)
