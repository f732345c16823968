"""One launch of the engine, before a tile is chosen for it."""

from __future__ import annotations

import functools
from itertools import compress
from math import gcd, inf, prod
from typing import NamedTuple

from stridewise.core.view import VECTOR_BYTES, View

# The dtype and identity value of each field of a state, by its kind (see `states_kernel.py`).
PLANES = {
    "max": (("fp32", -inf),),
    "argmax": (("fp32", -inf), ("i32", 2**31 - 1)),
    "logsumexp": (("fp32", -inf), ("fp32", 0.0)),
    "moments": (("fp32", 0.0),) * 4,
}

_ROWS = ("both", "reduced")  # an operand that varies along these axes has rows to align
_MIN_ALIGN_DOWN_LENGTH = 2048  # in a shorter row, too many tiles contain one of its ends


class Formula(NamedTuple):
    """What `engine_kernel.py` computes. Its functions are named "module:function"."""

    kind: str | None
    terms: str | None
    finish: str | None
    output: str | None = None
    sums: int = 1  # the number of accumulators, if the kind is "sum"
    reads: int = 1  # how many leading inputs `terms` uses
    carried: int = 0  # how many leading stats `output` uses

    @property
    def planes(self) -> tuple[tuple[str, float], ...]:
        return PLANES.get(self.kind or "", (("fp32", 0.0),) * self.sums)


class Input(NamedTuple):
    view: View | None
    fill: float = 0.0  # the value out of bounds, and everywhere if there is no view
    masked: bool = False  # whether the fill matters; if not, a broadcast view is loaded only once


class Stage(NamedTuple):
    """Every view has the stage's shape, whose dimensions go outermost first."""

    shape: tuple[int, ...]
    reduced: tuple[bool, ...]  # for each dimension
    formula: Formula
    scalars: tuple[object, ...]  # the family's own named tuple, which goes to Triton as it is
    inputs: tuple[Input, ...]
    stats: tuple[View | None, ...] = ()
    outputs: tuple[View | None, ...] = ()
    column_sums: tuple[View | None, ...] = ()
    state_inputs: int = 0  # trailing inputs that hold partial states, or else stats
    final_pass: bool = False  # the stage reads partial results, which are few

    @property
    def stores_terms(self) -> bool:
        """Whether the stage stores its terms while it reduces them, which takes more registers."""
        return bool(self.outputs) and not self.formula.output


class Traits(NamedTuple):
    """The properties of a stage that the tile heuristic and the cost model read."""

    kept: int
    reduced: int
    inner: bool  # the reduced axis is the closer one in memory
    run: int  # contiguous elements along the closer axis
    item_bytes: int
    vector_bytes: int  # in the narrowest access to a full-sized operand
    transposes: bool  # some full-sized operand has the other axis closer in memory
    loads: int  # full-sized inputs
    read_bytes: int  # per element, read by the reduction
    reread_bytes: int  # per element, read by the output pass
    written_bytes: int  # per element
    align_down: int  # the vector width if the looped kernel rounds row starts down to it, or 0


def varies_along(stage: Stage, view: View | None, masked: bool = False) -> str:
    """The axes along which an operand varies: "kept", "reduced", "both" or "none"."""
    if view is None:
        return "none"
    varies = set(compress(stage.reduced, view.strides))
    return "both" if masked or len(varies) == 2 else "reduced" if True in varies else "kept"


def _closest(view: View) -> int | None:
    strides = [(stride, dim) for dim, stride in enumerate(view.strides) if stride]
    return min(strides)[1] if strides else None


def _run(stage: Stage, view: View) -> int:
    """The length of the innermost contiguous run whose dimensions are all kept or all reduced."""
    run, closest = 1, _closest(view)
    for dim in () if closest is None else range(closest, -1, -1):
        if stage.reduced[dim] == stage.reduced[closest or 0]:
            if view.strides[dim] != run:
                break
            run *= stage.shape[dim]
    return run


def _can_align_down(stage: Stage, lead: View, length: int) -> bool:
    """Whether all operands have the same long rows, and the state needs no first element."""
    views = [i.view for i in stage.inputs if varies_along(stage, i.view, i.masked) in _ROWS]
    views += stage.outputs
    return (
        stage.formula.kind not in ("moments", "argmax")
        and not stage.final_pass
        and _MIN_ALIGN_DOWN_LENGTH <= length < 1 << 30
        and (stage.reduced[-1], sum(stage.reduced), lead.strides[-1]) == (True, 1, 1)
        and all(view == lead._replace(slot=view.slot, aligned=True) for view in views if view)
    )


@functools.lru_cache(64)
def traits_of(stage: Stage) -> Traits:
    read = [
        (index, view)
        for index, (view, _, masked) in enumerate(stage.inputs)
        if view and varies_along(stage, view, masked) == "both"
    ]
    written = [view for view in stage.outputs if view]
    lead = read[0][1]
    closest = _closest(lead)
    inner = closest is not None and stage.reduced[closest]
    vector_bytes, transposes = VECTOR_BYTES, False
    for view in [view for _, view in read] + written:
        if (dim := _closest(view)) is not None:
            transposes |= stage.reduced[dim] != inner
            run = _run(stage, view)
            width = gcd(view.vector_width, run, *[s for s in view.strides if s >= run])
            vector_bytes = min(vector_bytes, (width if view.aligned else 1) * view.item_bytes)
    reduced = prod(compress(stage.shape, stage.reduced))
    aligns_down = vector_bytes < VECTOR_BYTES and _can_align_down(stage, lead, reduced)
    reads = len(stage.inputs) if stage.state_inputs else stage.formula.reads
    return Traits(
        prod(stage.shape) // reduced,
        reduced,
        inner,
        _run(stage, lead),
        lead.item_bytes,
        vector_bytes,
        transposes,
        len(read),
        sum([view.item_bytes for index, view in read if index < reads and stage.formula.kind]),
        sum([view.item_bytes for _, view in read if stage.formula.output]),
        sum([view.item_bytes for view in written]),
        lead.vector_width if aligns_down else 0,
    )
