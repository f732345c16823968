"""What the operators that end in an epilogue have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from stridewise.core.recipe import Number
from stridewise.ops.common.activations import ACTIVATIONS, finish, fuses_in_training
from stridewise.runtime.dispatch.autograd import Backward, Differentiable, Saved
from stridewise.runtime.dispatch.operator import A
from stridewise.runtime.launch.plan import Outputs


class WithEpilogue(Differentiable[A, Saved]):
    """Its backward pass has the activation's output, and not its input. So in training, an
    activation that needs the input runs as PyTorch's own op."""

    inputs = ("x", "w", "bias", "residual")
    scalars: ClassVar = {"alpha": ()}

    def apply(self, args: Any, forward: Callable[[A], Outputs], way: Backward) -> Tensor:
        if fuses_in_training(args.activation, args.slope) or not self.is_recording(args):
            return super().apply(args, forward, way)
        y = super().apply(args._replace(activation=None), forward, way)
        return finish(y, activation=args.activation, slope=args.slope)


def before_activation(
    grad: Tensor, y: Tensor | None, activation: str | None, slope: float
) -> Tensor:
    """The gradient of the input of a fused activation, whose output is `y`."""
    from_output = activation and ACTIVATIONS[activation].from_output
    return from_output(grad, y, slope) if from_output and y is not None else grad


def residual_gradient(grad: Tensor, alpha: Number, wanted: bool) -> Tensor | None:
    return None if not wanted else grad if alpha == 1 else float(alpha) * grad
