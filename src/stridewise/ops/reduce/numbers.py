"""The slots of a reduction's operands, and the settings that its formula takes."""

from __future__ import annotations

from typing import NamedTuple

# In a softmax's backward pass X is the output's gradient, and Y the output.
X, Y, VALUE, OTHER = range(4)


class Options(NamedTuple):
    """Of a problem."""

    order: float = 2.0  # of a vector norm
    correction: float = 0.0  # of a variance


class Numbers(NamedTuple):
    """Of a launch."""

    order: float
    divisor: float
    BEFORE: str  # what is done to each term
    AFTER: str  # and to their reduction
