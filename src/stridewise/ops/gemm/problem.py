"""result = activation(scale * left @ right + bias + alpha * residual), for a batch of matrices."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.view import View
from stridewise.ops.common.epilogue import PLAIN, Epilogue

LEFT, RIGHT, BIAS, RESIDUAL, RESULT, PARTIALS, PACKED_LEFT, PACKED_RIGHT = range(8)  # slots


class GemmProblem(NamedTuple):
    left: View  # [batch, rows, terms]
    right: View  # [batch, terms, columns]
    result: View  # [batch, rows, columns], contiguous
    epilogue: Epilogue = PLAIN
    scale: float = 1.0
    tf32: bool = False

    @property
    def operands(self) -> tuple[View | None, ...]:
        return self.left, self.right, self.epilogue.bias, self.epilogue.residual, self.result

    @property
    def sizes(self) -> tuple[int, ...]:
        """The batch, rows, columns and terms."""
        return *self.result.shape, self.left.shape[2]

    @property
    def precision(self) -> str:
        return "tf32" if self.tf32 else "fp32" if self.left.dtype == "fp32" else "half"

    @property
    def flops(self) -> int:
        batch, rows, columns, terms = self.sizes
        return 2 * batch * rows * columns * terms

    @property
    def nbytes(self) -> int:
        return sum(min(view.nbytes, view.span * view.item_bytes) for view in self.operands if view)


def describe(problem: GemmProblem) -> str:
    form = "".join("n" if view.strides[2] <= 1 else "t" for view in problem[:2])
    dtype = "tf32" if problem.tf32 else problem.left.dtype
    return f"gemm {dtype} {form} {'x'.join(map(str, problem.sizes))}"
