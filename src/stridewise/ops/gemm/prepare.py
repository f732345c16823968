"""Turns a call's tensors into its problem. Invalid calls fall back, so stock raises the error."""

from __future__ import annotations

from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.errors import Unsupported
from stridewise.core.tensors import expanded_view, require_float, view_of
from stridewise.core.view import dense_strides, make_view
from stridewise.ops.common.epilogue import Epilogue
from stridewise.ops.gemm.family import family
from stridewise.ops.gemm.problem import BIAS, RESIDUAL, RESULT, A, B, GemmProblem
from stridewise.runtime.dispatch.calls import Call
from stridewise.runtime.handle import arch_of
from stridewise.runtime.launch.plan import Result
from stridewise.runtime.libraries import tf32_is_on

_FP32_MAX = 3.4028234e38
_MIN_TF32_SIDE = 16  # on an H100, cuBLAS runs many thinner GEMMs in exact fp32


def product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    rank: int,
    scale: float,
    alpha: float,
    activation: str | None,
    tf32: bool,
    seen_as: tuple[int, ...] | None = None,
) -> Call:
    """A and B have `rank` dimensions, 2 or 3. The residual is broadcast to the result, which
    may be `seen_as` another shape."""
    require_float(a)
    given = [t for t in (a, b, bias, residual) if t is not None]
    if any(t.dtype != a.dtype or t.device != a.device for t in given):
        raise Unsupported("invalid arguments: the dtypes or devices differ")
    if not all(map(torch_api.is_ordinary, given)):
        raise Unsupported("an operand is not a plain tensor")
    if not a.dim() == b.dim() == rank or a.shape[:-2] != b.shape[:-2]:
        raise Unsupported("invalid arguments: the factors' ranks or batches differ")
    if a.shape[-1] != b.shape[-2]:
        raise Unsupported("invalid arguments: the factors' sizes do not match")
    if 0 in (*a.shape, *b.shape):
        raise Unsupported("an operand is empty")
    if not all(isinstance(x, int | float) and abs(x) <= _FP32_MAX for x in (scale, alpha)):
        raise Unsupported("alpha or beta is not a real number within float32")
    if scale == 0:
        raise Unsupported("alpha is 0, so there is no product to take")
    shape, batch = (*a.shape[:-1], b.shape[-1]), a.shape[:-2] or (1,)
    if residual is not None and residual.dim() > rank:
        raise Unsupported("invalid arguments: the summand has too many dimensions")
    if bias is not None and bias.shape != shape[-1:]:
        raise Unsupported("invalid arguments: the bias does not have one value a column")
    whole = (*batch, *shape[-2:])
    a_view, b_view = (
        expanded_view(t, slot, (*batch, *t.shape[-2:])) for t, slot in ((a, A), (b, B))
    )
    epilogue = Epilogue(
        None if bias is None else view_of(bias, BIAS),
        None if residual is None else expanded_view(residual, RESIDUAL, whole),
        1.0 if residual is None else float(alpha),
        activation,
    )
    result = make_view(RESULT, a_view.dtype, whole, dense_strides(whole, False))
    tf32 = tf32 and min(*a.shape[-2:], shape[-1]) >= _MIN_TF32_SIDE
    tf32 = tf32 and a.is_cuda and tf32_is_on(arch_of(a.get_device()))
    problem = GemmProblem(a_view, b_view, result, epilogue, float(scale), tf32)
    shape = seen_as or shape
    return Call(family, problem, [Result(shape, dense_strides(shape, False), a.dtype, RESULT)])


def aten_gemm(
    a: Tensor,
    b: Tensor,
    added: Tensor | None,
    rank: int,
    scale: float,
    beta: float,
    tf32: bool,
) -> Call:
    """`product` for ATen's ops, where `added` is either a bias or a residual."""
    is_bias = added is not None and beta == 1 and added.shape == b.shape[-1:]
    bias, residual = (added, None) if is_bias else (None, added)
    call = product(a, b, bias, residual, rank, scale, beta, None, tf32)
    return call._replace(slots=(0, 1, 2, 2, None))
