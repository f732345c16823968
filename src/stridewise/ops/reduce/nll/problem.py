"""One pass of the loss, described without tensors."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.view import View

MAP, TARGET, WEIGHT, LOSS, TOTAL_WEIGHT, PARTIALS = range(6)

REDUCTIONS = ("none", "mean", "sum")  # by ATen's numbers


class NllProblem(NamedTuple):
    """In the backward pass, `map` is the result and `loss` is the loss's gradient."""

    map: View  # [N, C, ...]
    target: View  # [N, ...]
    weight: View | None  # [C]
    loss: View  # shaped as the target, or a scalar
    total_weight: View
    reduction: str
    ignore_index: int
    backward: bool


def describe(problem: NllProblem) -> str:
    op = "nll_loss_backward" if problem.backward else "nll_loss"
    return f"{op} {problem.map.dtype} {'x'.join(map(str, problem.map.shape))} {problem.reduction}"
