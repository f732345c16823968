"""The slots of a reduction's operands, and the settings that its formula takes."""

from __future__ import annotations

from typing import NamedTuple

# In a softmax's backward pass X is the output's gradient, and Y the output.
X, Y, VALUE, OTHER = range(4)


class Options(NamedTuple):
    """The user's settings, which are part of a problem."""

    order: float = 2.0  # of a vector norm
    correction: float = 0.0  # of a variance


class Scalars(NamedTuple):
    """The scalar arguments that the formula's device functions take."""

    order: float
    divisor: float
    BEFORE: str  # the operation on each element before the reduction
    AFTER: str  # the operation on the reduced value
