"""Decides whether a result is right, element by element."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stridewise.core.family import Trial
from stridewise.runtime.isolation import to_host

# Rounding the result costs half a unit in its last place. The rest of the error comes from the
# sum, and scales with the typical size of a result and not with each one's own.
_OF_THE_SUM = 2e-4
_OF_A_TF32_SUM = 4e-3


def poison(result: Tensor) -> Tensor:
    """Fill with a value that no kernel writes, so that an unwritten element shows."""
    return result.fill_(torch.nan if result.is_floating_point() else -1)


def is_poison(memory: Tensor) -> bool:
    return bool((memory.isnan() if memory.is_floating_point() else memory == -1).all())


def trial_error(trial: Trial, results: Sequence[Tensor]) -> float:
    """The worst `excess_error` of a trial's results."""
    pairs = zip(results, trial.answers, strict=True)
    return max(excess_error(r, a.exact, trial.tf32, a.typical, a.slack) for r, a in pairs)


def excess_error(
    result: Tensor,
    exact: Tensor,
    tf32: bool = False,
    least: float = 0.0,
    slack: Tensor | float = 0.0,
) -> float:
    """The worst element's error over what is allowed to it: at most 1 if right, never NaN.

    `least` is a floor for the typical size, which a few results may understate.
    """
    if exact.numel() == 0:
        return 0.0
    if not result.is_floating_point():
        return 0.0 if torch.equal(*to_host([result, exact])) else float("inf")
    typical = (
        exact.nan_to_num(nan=torch.nan, posinf=0, neginf=0)
        .square_()
        .mean()
        .sqrt()
        .clamp_(min=least)
    )
    limits = torch.finfo(result.dtype)
    allowed = exact.abs().mul_(0.55 * limits.eps + _OF_THE_SUM)
    allowed += typical * (_OF_A_TF32_SUM if tf32 else _OF_THE_SUM) + limits.tiny * limits.eps
    allowed += slack
    excess = (result - exact).abs_().div_(allowed)
    worst = excess.masked_fill_(result == exact.to(result.dtype), 0).max()  # also past fp16's range
    return float(to_host([worst])[0].nan_to_num(nan=float("inf"), posinf=float("inf")))
