"""The slots of a norm's operands, and the settings that its formula takes."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.recipe import Number
from stridewise.ops.common.epilogue import LEAKY_SLOPE

# Inputs. MEAN and VAR_OR_RSTD are the running mean and variance; in the backward pass of a norm
# that is not frozen, they are the saved mean and reciprocal standard deviation.
X, WEIGHT, BIAS, RESIDUAL, MEAN, VAR_OR_RSTD, GRAD = range(7)
# Outputs of the forward pass, and of the backward pass.
Y, SAVED_MEAN, SAVED_RSTD, NEW_MEAN, NEW_VARIANCE, X_COPY = range(7, 13)
DX, D_RESIDUAL, D_WEIGHT, D_BIAS = range(7, 11)
SLOTS = 13
# Further inputs, if a convolution has fused the statistics: the mean and variance of X. In a
# backward pass they are the sums that give the gradients of the weight and of the bias.
KNOWN_MEAN, KNOWN_VARIANCE = 13, 14

FORWARD, BACKWARD = "norm", "norm_backward"


class Options(NamedTuple):
    """The user's settings, which are part of a problem."""

    eps: Number
    momentum: Number = 0.0
    alpha: Number = 1.0
    activation: str | None = None
    centred: bool = True  # whether the mean is subtracted; False for an RMS norm
    frozen: bool = False  # whether the running statistics are used, as in eval mode
    slope: float = LEAKY_SLOPE  # of a leaky ReLU
    from_output: bool = (
        False  # in a backward pass, whether RESIDUAL holds the forward pass's result
    )


class Scalars(NamedTuple):
    """The scalar arguments that the formula's device functions take."""

    eps: Number
    momentum: Number
    alpha: Number
    slope: float | None
    inv_count: float  # 1 / count
    inv_dof: float  # 1 / (count - 1)
    ACTIVATION: str | None
    CENTRED: bool
    FROZEN: bool
    RESIDUAL: bool
    FROM_OUTPUT: bool
