"""The structured arguments of the engine's kernels."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.recipe import Const
from stridewise.core.view import View
from stridewise.ops.common.walks import Divisor, Walk


class Operand(NamedTuple):
    """A tensor seen as kept positions by summed positions. What it lacks is a constant."""

    pointer: View | Const
    kept: Walk | Const
    summed: Walk | Const
    FILL: Const  # the value outside it; an absent operand is this everywhere
    KEPT: bool  # whether it varies along those positions. Triton 3.6 cannot take a string here
    SUMMED: bool
    SKEW: Const = Const(0)  # a vector's elements, if rows are read from the one they start in


class Steps(NamedTuple):
    """How the blocks of a looped kernel share the steps along the summed positions."""

    kept_tiles: Divisor
    total: int
    whole: int  # those that do not overhang
    tiles: int  # in all of them
    most: int  # in one part
    splits_apart: int  # between the first steps of neighbouring parts
    steps_apart: int  # between one part's steps
    split_stride: int  # between the parts' statistics
