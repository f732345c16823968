"""result = activation(scale * A @ B + bias + alpha * residual), for a batch of matrices."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.core.recipe import Number
from stridewise.core.view import View
from stridewise.ops.common.epilogue import PLAIN, Epilogue

A, B, BIAS, RESIDUAL, RESULT, PARTIALS, PACKED_A, PACKED_B = range(8)  # slots


class GemmProblem(NamedTuple):
    a: View  # [batch, M, K]
    b: View  # [batch, K, N]
    result: View  # [batch, M, N], contiguous
    epilogue: Epilogue = PLAIN
    scale: Number = 1.0
    tf32: bool = False

    @property
    def operands(self) -> tuple[View | None, ...]:
        return self.a, self.b, self.epilogue.bias, self.epilogue.residual, self.result

    @property
    def sizes(self) -> tuple[int, ...]:
        """(batch, M, N, K)."""
        return *self.result.shape, self.a.shape[2]

    @property
    def precision(self) -> str:
        return "tf32" if self.tf32 else self.a.precision

    @property
    def flops(self) -> int:
        batch, m, n, k = self.sizes
        return 2 * batch * m * n * k

    @property
    def nbytes(self) -> int:
        return sum(min(view.nbytes, view.span * view.item_bytes) for view in self.operands if view)


def describe(problem: GemmProblem) -> str:
    form = "".join("n" if view.strides[2] <= 1 else "t" for view in (problem.a, problem.b))
    dtype = "tf32" if problem.tf32 else problem.a.dtype
    return f"gemm {dtype} {form} {'x'.join(map(str, problem.sizes))}"
