"""The arguments that every fused call ends with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Real
from typing import NamedTuple

from torch import Tensor

from stridewise.core.tensors import fits
from stridewise.ops.common.activations import ACTIVATIONS, finish
from stridewise.ops.common.epilogue import LEAKY_SLOPE
from stridewise.runtime.dispatch.operator import A, fits_fp32

Activation = str | tuple[str, float] | None

ACTIVATION_DOC = (
    f"`activation` is None, or one of {', '.join(ACTIVATIONS)}.\n"
    'A leaky ReLU has the slope 0.01, unless it is given as in `("leaky_relu", 0.2)`.'
)


class EpilogueArgs(NamedTuple):
    residual: Tensor | None = None
    alpha: float | Tensor = 1.0
    activation: str | None = None
    slope: float = LEAKY_SLOPE

    def after(self, y: Tensor) -> Tensor:
        """In PyTorch's own ops."""
        return finish(y, *self)

    def fused_into(self, run: Callable[[A], Tensor], args: A, shape: Sequence[int]) -> Tensor:
        """Has the operator apply it, unless that would change the result's shape or dtype."""
        (x, *_), residual = args, self.residual
        if residual is None:
            return run(args._replace(**self._asdict()))
        if isinstance(self.alpha, Tensor) or not fits(residual, shape, x):
            return self.after(run(args))
        whole = residual if residual.shape == tuple(shape) else residual.expand(shape)
        return run(args._replace(**self._replace(residual=whole)._asdict()))


def epilogue_of(
    residual: Tensor | None, alpha: float | Tensor, activation: Activation
) -> EpilogueArgs:
    if not isinstance(alpha, Real | Tensor):
        raise TypeError(f"alpha must be a number or a tensor, not {type(alpha).__name__}")
    alpha, slope = alpha if isinstance(alpha, Tensor | int) else float(alpha), LEAKY_SLOPE
    if isinstance(activation, tuple | list):
        fits = len(activation) == 2 and isinstance(activation[1], Real)
        if not (
            fits and activation[0] == "leaky_relu" and fits_fp32(slope := float(activation[1]))
        ):
            raise ValueError(f'{activation!r} is not ("leaky_relu", a slope within float32)')
        activation = activation[0]
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(
            f"unknown activation {activation!r}: choose one of {', '.join(ACTIVATIONS)}"
        )
    return EpilogueArgs(residual, 1.0 if residual is None else alpha, activation, slope)
