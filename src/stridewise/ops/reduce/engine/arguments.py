"""The structured arguments of the engine's kernels."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.recipe import Const
from stridewise.core.view import View
from stridewise.ops.common.walks import Divisor, Walk


class Operand(NamedTuple):
    """A tensor seen as a [kept, reduced] matrix. A field that does not apply is a constant."""

    pointer: View | Const
    kept: Walk | Const
    reduced: Walk | Const
    FILL: Const  # the value out of bounds; an absent operand has this value everywhere
    KEPT: bool  # whether it varies along this axis. Triton 3.6 cannot take a string here
    REDUCED: bool
    ALIGN_DOWN: Const = Const(0)  # the vector width, if row starts are rounded down to it


class Schedule(NamedTuple):
    """How a looped kernel divides the steps along the reduced axis among its splits."""

    kept_tiles: Divisor
    total: int
    whole: int  # steps that lie wholly inside the tensor
    tiles: int  # tiles in all the steps together
    max_steps: int  # in one split
    splits_apart: int  # between the first steps of neighbouring splits
    steps_apart: int  # between consecutive steps of one split
    split_stride: int  # between the splits' partial results
