"""What the operators on the engine share in describing a call."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from stridewise.core.errors import require, require_valid
from stridewise.core.family import Family
from stridewise.core.tensors import Output, optional_view, require_float, view_of
from stridewise.core.view import dense_strides
from stridewise.ops.common.walks import INDEX_LIMIT
from stridewise.ops.gather.problem import INDICES, RESULT, SOURCE, Map, Problem, coalesced
from stridewise.runtime.dispatch.operator import Call, Task


def require_image(x: Tensor, shape: Sequence[int], ranks: Sequence[int]) -> None:
    """`x` is an operand, and `shape` the input's."""
    require_float(x)
    require_valid(len(shape) == x.dim() in ranks, "the tensor has the wrong rank")
    require(min(*shape, *x.shape) > 0, "a tensor is empty")
    require(max(*shape, *x.shape) < INDEX_LIMIT // 2, "the positions do not fit in 32 bits")


def result_like(x: Tensor, shape: Sequence[int], channels_last: bool) -> Output:
    return Output(shape, x.dtype, dense_strides(shape, channels_last))


def call_of(
    family: Family[Problem],
    op: str,
    x: Tensor,
    y: Output,
    maps: Sequence[Map],
    backward: bool,
    indices: Tensor | Output | None = None,
    maximum: bool = False,
    divisor: float = 1.0,
) -> Call:
    """`maps` are those of the last dimensions. The call gives `y`, and any new indices."""
    maps = (*[Map()] * (x.dim() - len(maps)), *maps)
    made = indices if isinstance(indices, Output) else None
    view = optional_view(indices, INDICES)
    problem = Problem(
        op, view_of(x, SOURCE), y.view(RESULT), view, maps, maximum, backward, divisor
    )
    return Call(
        [y, made] if made else [y],
        [Task(family, coalesced(problem), {SOURCE: x, RESULT: y, INDICES: indices})],
    )
