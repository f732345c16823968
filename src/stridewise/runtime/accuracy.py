"""Decides whether a result is right, element by element."""

from __future__ import annotations

import torch
from torch import Tensor

# Rounding the result costs half a unit in its last place. The rest of the error comes from the
# sum, and scales with the typical size of a result and not with each one's own.
_OF_THE_SUM = 2e-4
_OF_A_TF32_SUM = 4e-3


def excess_error(result: Tensor, exact: Tensor, tf32: bool = False, least: float = 0.0) -> float:
    """The worst element's error over what is allowed to it: at most 1 if right, never NaN.

    `least` is a floor for the typical size, which a few results may understate.
    """
    if exact.numel() == 0:
        return 0.0
    typical = exact.square().mean().sqrt().clamp_(min=least)
    limits = torch.finfo(result.dtype)
    allowed = exact.abs().mul_(0.55 * limits.eps + _OF_THE_SUM)
    allowed += typical * (_OF_A_TF32_SUM if tf32 else _OF_THE_SUM) + limits.tiny * limits.eps
    worst = (result - exact).abs_().div_(allowed).max()
    return float(worst.nan_to_num(nan=float("inf"), posinf=float("inf")))
