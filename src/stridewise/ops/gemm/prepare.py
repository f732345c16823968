"""From the tensors of a call to its problem. Whatever stock would refuse is left for it to."""

from __future__ import annotations

from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.family import Unsupported
from stridewise.core.tensors import expanded_view, require_float, view_of
from stridewise.core.view import dense_strides, make_view
from stridewise.ops.common.epilogue import Epilogue
from stridewise.ops.gemm import family
from stridewise.ops.gemm.problem import BIAS, LEFT, RESIDUAL, RESULT, RIGHT, GemmProblem
from stridewise.runtime.dispatch.calls import Call
from stridewise.runtime.handle import arch_of
from stridewise.runtime.launch.plan import Result
from stridewise.runtime.libraries import tf32_is_on

_LARGEST = 3.4028234e38  # of fp32
_MIN_TF32_SIDE = 16  # on an H100, cuBLAS takes many thinner products in exact fp32


def product(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    rank: int,
    scale: float,
    alpha: float,
    activation: str | None,
    tf32: bool,
    seen_as: tuple[int, ...] | None = None,
) -> Call:
    """Both factors have `rank` dimensions, 2 or 3. The residual is broadcast to the result, which
    may be `seen_as` another shape."""
    require_float(left)
    given = [t for t in (left, right, bias, residual) if t is not None]
    if any(t.dtype != left.dtype or t.device != left.device for t in given):
        raise Unsupported("invalid arguments: the dtypes or devices differ")
    if not all(map(torch_api.is_ordinary, given)):
        raise Unsupported("an operand is not a plain tensor")
    if not left.dim() == right.dim() == rank or left.shape[:-2] != right.shape[:-2]:
        raise Unsupported("invalid arguments: the factors' ranks or batches differ")
    if left.shape[-1] != right.shape[-2]:
        raise Unsupported("invalid arguments: the factors' sizes do not match")
    if 0 in (*left.shape, *right.shape):
        raise Unsupported("an operand is empty")
    if not all(isinstance(x, int | float) and abs(x) <= _LARGEST for x in (scale, alpha)):
        raise Unsupported("alpha or beta is not a real number within float32")
    if scale == 0:
        raise Unsupported("alpha is 0, so there is no product to take")
    shape, batch = (*left.shape[:-1], right.shape[-1]), left.shape[:-2] or (1,)
    if residual is not None and residual.dim() > rank:
        raise Unsupported("invalid arguments: the summand has too many dimensions")
    if bias is not None and bias.shape != shape[-1:]:
        raise Unsupported("invalid arguments: the bias does not have one value a column")
    whole = (*batch, *shape[-2:])
    a, b = (
        expanded_view(t, slot, (*batch, *t.shape[-2:]))
        for t, slot in ((left, LEFT), (right, RIGHT))
    )
    epilogue = Epilogue(
        None if bias is None else view_of(bias, BIAS),
        None if residual is None else expanded_view(residual, RESIDUAL, whole),
        1.0 if residual is None else float(alpha),
        activation,
    )
    result = make_view(RESULT, a.dtype, whole, dense_strides(whole, False))
    tf32 = tf32 and min(*left.shape[-2:], shape[-1]) >= _MIN_TF32_SIDE
    tf32 = tf32 and left.is_cuda and tf32_is_on(arch_of(left.get_device()))
    problem = GemmProblem(a, b, result, epilogue, float(scale), tf32)
    shape = seen_as or shape
    return Call(family, problem, [Result(shape, dense_strides(shape, False), left.dtype, RESULT)])


def added_product(
    left: Tensor,
    right: Tensor,
    added: Tensor | None,
    rank: int,
    scale: float,
    beta: float,
    tf32: bool,
) -> Call:
    """`product` for ATen's ops, whose summand is a bias or a residual."""
    is_bias = added is not None and beta == 1 and added.shape == right.shape[-1:]
    bias, residual = (added, None) if is_bias else (None, added)
    call = product(left, right, bias, residual, rank, scale, beta, None, tf32)
    return call._replace(slots=(0, 1, 2, 2, None))
