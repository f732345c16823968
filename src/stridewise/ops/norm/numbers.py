"""The slots of a norm's operands, and the settings that its formula takes."""

from __future__ import annotations

from typing import NamedTuple

# What is read. MEAN and SPREAD are the running mean and variance; in the backward pass of a norm
# that is not frozen, they are the saved mean and reciprocal standard deviation.
X, WEIGHT, BIAS, RESIDUAL, MEAN, SPREAD, GRAD = range(7)
# What is written: going forwards, and going backwards.
Y, SAVED_MEAN, SAVED_RSTD, NEW_MEAN, NEW_VARIANCE, X_COPY = range(7, 13)
DX, D_RESIDUAL, D_WEIGHT, D_BIAS = range(7, 11)
SLOTS = 13
# Read too, if a convolution has measured them: the mean and variance of X.
KNOWN_MEAN, KNOWN_VARIANCE = 13, 14

FORWARD, BACKWARD = "norm", "norm_backward"


class Options(NamedTuple):
    """Of a problem."""

    eps: float
    momentum: float = 0.0
    alpha: float = 1.0
    activation: str | None = None
    centred: bool = True  # an RMS norm is not
    frozen: bool = False  # it uses the running statistics


class Numbers(NamedTuple):
    """Of a launch."""

    eps: float
    momentum: float
    alpha: float
    share: float  # 1 / count
    unbiased_share: float  # 1 / (count - 1)
    ACTIVATION: str
    CENTRED: bool
    FROZEN: bool
    RESIDUAL: bool
