"""One launch of the engine, before a tile is chosen for it."""

from __future__ import annotations

import functools
from math import gcd, inf, prod
from typing import Any, NamedTuple

from stridewise.core.view import VECTOR_BYTES, View

# For each kind of state (see `states_kernel.py`), its tiles' types and neutral values.
PLANES = {
    "max": (("fp32", -inf),),
    "argmax": (("fp32", -inf), ("i32", 2**31 - 1)),
    "logsumexp": (("fp32", -inf), ("fp32", 0.0)),
    "moments": (("fp32", 0.0),) * 4,
}

_MIN_SKEWED = 2048  # in a shorter row, too many tiles have an end in them


class Formula(NamedTuple):
    """What `engine_kernel.py` computes. Its functions are named "module:function"."""

    kind: str | None
    terms: str | None
    finish: str | None
    emit: str | None = None
    sums: int = 1  # terms, if the kind is "sum"
    reads: int = 1  # leading inputs that `terms` uses
    carried: int = 0  # leading stats that `emit` uses

    @property
    def planes(self) -> tuple[tuple[str, float], ...]:
        return PLANES.get(self.kind or "", (("fp32", 0.0),) * self.sums)


class Input(NamedTuple):
    view: View | None
    fill: float = 0.0  # its value outside the tensor, and everywhere if there is no view
    masked: bool = False  # whether that matters: if not, an expanded view is loaded just once


class Stage(NamedTuple):
    """Every view has the stage's shape, whose dimensions go outermost first."""

    shape: tuple[int, ...]
    summed: tuple[bool, ...]  # for each dimension
    formula: Formula
    numbers: Any
    inputs: tuple[Input, ...]
    stats: tuple[View | None, ...] = ()
    outputs: tuple[View | None, ...] = ()
    crossed: tuple[View | None, ...] = ()
    given: int = 0
    minor: bool = False  # it reads partial results, which are few

    @property
    def stores_terms(self) -> bool:
        """While it sums them, which takes more registers."""
        return bool(self.outputs) and not self.formula.emit


class Outline(NamedTuple):
    """What the choice of a tile depends on."""

    kept: int
    summed: int
    inner: bool  # the summed positions are the closer ones in memory
    run: int  # elements that follow each other in memory
    item_bytes: int
    vector_bytes: int  # in the narrowest access to a full-sized operand
    transposes: bool  # some full-sized operand is closer the other way
    loads: int  # full-sized inputs
    read_bytes: int  # for each position: to reduce it,
    reread_bytes: int  # to rewrite it,
    written_bytes: int  # and of its outputs
    skew: int  # the elements in a vector, if the looped kernel skews its rows; otherwise 0


def along(stage: Stage, view: View | None, masked: bool = False) -> str:
    """What an operand varies along."""
    if view is None:
        return "none"
    varies = {summed for summed, stride in zip(stage.summed, view.strides, strict=True) if stride}
    return "both" if masked or len(varies) == 2 else "summed" if True in varies else "kept"


def _closest(view: View) -> int | None:
    strides = [(stride, dim) for dim, stride in enumerate(view.strides) if stride]
    return min(strides)[1] if strides else None


def _run(stage: Stage, view: View) -> int:
    """The elements that follow each other in memory, and are all kept or all summed."""
    run, closest = 1, _closest(view)
    for dim in () if closest is None else range(closest, -1, -1):
        if stage.summed[dim] == stage.summed[closest or 0]:
            if view.strides[dim] != run:
                break
            run *= stage.shape[dim]
    return run


def _skews(stage: Stage, lead: View, length: int) -> bool:
    """Whether every operand has the same long rows, and nothing depends on their first tile."""
    views = [
        view for view, _, masked in stage.inputs if along(stage, view, masked) in ("both", "summed")
    ]
    return (
        stage.formula.kind not in ("moments", "argmax")
        and not stage.minor
        and _MIN_SKEWED <= length < 1 << 30
        and (stage.summed[-1], sum(stage.summed), lead.strides[-1]) == (True, 1, 1)
        and all(view[1:] == (*lead[1:4], True) for view in (*views, *stage.outputs) if view)
    )


@functools.lru_cache(64)
def outline(stage: Stage) -> Outline:
    read = [
        (index, view)
        for index, (view, _, masked) in enumerate(stage.inputs)
        if view and along(stage, view, masked) == "both"
    ]
    written = [view for view in stage.outputs if view]
    lead = read[0][1]
    closest = _closest(lead)
    inner = closest is not None and stage.summed[closest]
    vector_bytes, transposes = VECTOR_BYTES, False
    for view in [view for _, view in read] + written:
        if (dim := _closest(view)) is not None:
            transposes |= stage.summed[dim] != inner
            run = _run(stage, view)
            vector_width = gcd(view.vector_width, run, *[s for s in view.strides if s >= run])
            vector_bytes = min(
                vector_bytes, (vector_width if view.aligned else 1) * view.item_bytes
            )
    summed = prod([n for n, is_summed in zip(stage.shape, stage.summed, strict=True) if is_summed])
    reads = len(stage.inputs) if stage.given else stage.formula.reads
    return Outline(
        prod(stage.shape) // summed,
        summed,
        inner,
        _run(stage, lead),
        lead.item_bytes,
        vector_bytes,
        transposes,
        len(read),
        sum([view.item_bytes for index, view in read if index < reads and stage.formula.kind]),
        sum([view.item_bytes for _, view in read if stage.formula.emit]),
        sum([view.item_bytes for view in written]),
        lead.vector_width if vector_bytes < VECTOR_BYTES and _skews(stage, lead, summed) else 0,
    )
