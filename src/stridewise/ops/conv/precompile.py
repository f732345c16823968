"""The convolutions that a program is likely to ask for after a given one."""

from __future__ import annotations

from collections.abc import Iterator

from stridewise.ops.common.epilogue import PLAIN
from stridewise.ops.conv.problem import BIAS_GRAD, FORWARD, INPUT_GRAD, WEIGHT_GRAD, ConvProblem
from stridewise.ops.conv.proxy import with_shapes


def likely_next(problem: ConvProblem, training: bool) -> Iterator[ConvProblem]:
    """Yields the problem's gradients, then the problem on smaller, larger and less aligned
    images."""
    if problem.direction in (BIAS_GRAD, WEIGHT_GRAD):
        return
    if training:
        other = INPUT_GRAD if problem.direction == FORWARD else FORWARD
        plain = problem._replace(epilogue=PLAIN, moments=None)
        yield from (plain._replace(direction=d) for d in (other, WEIGHT_GRAD))
    x, y = problem.x.shape, problem.y.shape
    for eighths, extra in ((4, 0), (5, 8), (7, 4), (9, 24), (6, 2)):
        ys = [n if n < 16 else n * eighths // 64 * 8 + extra + 8 * (n < 32) for n in y[2:]]
        xs = [
            n + (new - old) * s
            for n, new, old, s in zip(x[2:], ys, y[2:], problem.stride, strict=True)
        ]
        if min(xs) > 0:
            yield with_shapes(problem, (*x[:2], *xs), problem.w.shape, (*y[:2], *ys))
