"""The matrix product, and the linear layer that is made of one."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from stridewise.core import torch_api, torch_switches
from stridewise.core.errors import Unsupported, require, require_valid
from stridewise.core.recipe import Number
from stridewise.core.tensors import Output, expanded_view, require_alike, view_of
from stridewise.device.arch import Arch
from stridewise.ops.common.activations import finish
from stridewise.ops.common.epilogue import LEAKY_SLOPE, Epilogue
from stridewise.ops.common.fused import WithEpilogue
from stridewise.ops.gemm import policy
from stridewise.ops.gemm.family import family
from stridewise.ops.gemm.pointer import MAX_GEMV_M
from stridewise.ops.gemm.problem import BIAS, RESIDUAL, RESULT, A, B, GemmProblem
from stridewise.runtime.dispatch import tracing
from stridewise.runtime.dispatch.autograd import Run
from stridewise.runtime.dispatch.operator import Call, Explicit, Task, as_number
from stridewise.runtime.launch.plan import Outputs
from stridewise.runtime.libraries import tf32_is_on

_MIN_TF32_SIDE = 16  # on an H100, cuBLAS runs many thinner GEMMs in exact fp32


class GemmArgs(NamedTuple):
    """alpha * a @ b + bias + beta * residual, of two matrices or of two batches of them."""

    a: Tensor
    b: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None  # broadcast to the result
    alpha: Number = 1.0
    beta: Number = 1.0


class LinearArgs(NamedTuple):
    x: Tensor
    w: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None  # shaped as the result
    alpha: Number = 1.0
    activation: str | None = None
    slope: float = LEAKY_SLOPE


class Gemm(Explicit[GemmArgs]):
    family = family
    switches = staticmethod(torch_switches.matmul_may_use_tf32)
    # A factor of 0 hides an operand's NaNs, and only a summand that is not scaled can be a bias.
    scalars: ClassVar = {"alpha": (0,), "beta": (0, 1)}

    def refuse_early(self, args: GemmArgs, arch: Arch, tuned: bool) -> None:
        a, b = args.a, args.b
        if not tuned and policy.vendor_is_trusted() and a.dim() == b.dim() > 1:
            (m, k), n = a.shape[-2:], b.shape[-1]
            fits = m > MAX_GEMV_M or b.stride(0) == 1  # see `fits_gemv`
            is_judged = a.itemsize == 2 and policy.may_be_judged(arch, m * n * k)
            require(is_judged or (fits and policy.may_gain(a.dim(), m, n, k)), policy.VENDORS_OWN)

    def describe(self, args: GemmArgs, arch: Arch) -> Call:
        problem = _problem(args, arch)
        y = Output((*args.a.shape[:-1], args.b.shape[-1]), args.a.dtype)
        operands = {A: args.a, B: args.b, BIAS: args.bias, RESIDUAL: args.residual}
        return Call([y], [Task(family, problem, {**operands, RESULT: y})])

    def fallback(self, args: GemmArgs) -> Outputs:
        y = args.a @ args.b if args.alpha == 1 else args.a @ args.b * float(args.alpha)
        return [finish(finish(y, args.bias), args.residual, float(args.beta))]


class Linear(WithEpilogue[LinearArgs]):
    family = family
    switches = staticmethod(torch_switches.matmul_may_use_tf32)

    def describe(self, args: LinearArgs, arch: Arch) -> Call:
        x, w, residual = args.x, args.w, args.residual
        a, *added = _as_matrices(x) if residual is None else _as_matrices(x, residual)
        b = w.t().expand(*a.shape[:-2], -1, -1)
        problem = _problem(GemmArgs(a, b, args.bias, *added, beta=args.alpha), arch)  # type: ignore[misc, arg-type]
        epilogue = problem.epilogue._replace(activation=args.activation, slope=args.slope)
        y = Output((*x.shape[:-1], len(w)), x.dtype)
        operands = {A: x, B: w, BIAS: args.bias, RESIDUAL: residual}
        return Call(
            [y], [Task(family, problem._replace(epilogue=epilogue), {**operands, RESULT: y})]
        )

    def fallback(self, args: LinearArgs) -> Outputs:
        y = torch.nn.functional.linear(args.x, args.w, args.bias)
        y = finish(y, args.residual, float(args.alpha), args.activation, args.slope)
        return [y.detach()]  # `linear` may give a view, which an autograd function must not return

    def gradients(
        self, args: LinearArgs, grad: Tensor, wanted: Sequence[bool], run: Run
    ) -> Outputs:
        (of_x, of_w, of_bias), rows = wanted, _rows(grad)
        (dx,) = run(GEMM, GemmArgs(rows, args.w)) if of_x else [None]
        (dw,) = run(GEMM, GemmArgs(rows.t(), _rows(args.x))) if of_w else [None]
        return dx if dx is None else dx.view(args.x.shape), dw, rows.sum(0) if of_bias else None


GEMM, LINEAR = Gemm(GemmArgs), Linear(LinearArgs)


def _problem(args: GemmArgs, arch: Arch) -> GemmProblem:
    a, b, bias, residual = args.a, args.b, args.bias, args.residual
    require_alike(a, b, bias, residual)
    require_valid(a.dim() == b.dim() and a.shape[:-2] == b.shape[:-2], "the batches differ")
    require_valid(a.shape[-1] == b.shape[-2], "the factors' sizes do not match")
    require(a.numel() and b.numel(), "an operand is empty")
    alpha, beta = as_number(args.alpha), as_number(args.beta)
    require(alpha != 0, "alpha is 0, so there is no product to take")
    batch, (m, k), n = a.shape[:-2] or (1,), a.shape[-2:], b.shape[-1]
    require_valid(residual is None or residual.dim() <= a.dim(), "the summand's rank is too high")
    require_valid(bias is None or bias.shape == (n,), "the bias does not have one value a column")
    tf32 = a.dtype == torch.float32 and min(m, n, k) >= _MIN_TF32_SIDE
    return GemmProblem(
        expanded_view(a, A, (*batch, m, k)),
        expanded_view(b, B, (*batch, k, n)),
        Output((*batch, m, n), a.dtype).view(RESULT),
        Epilogue(
            None if bias is None else view_of(bias, BIAS),
            None if residual is None else expanded_view(residual, RESIDUAL, (*batch, m, n)),
            1.0 if residual is None else beta,
        ),
        alpha,
        tf32 and torch_switches.matmul_may_use_tf32() and tf32_is_on(arch),
    )


def _as_matrices(*tensors: Tensor) -> list[Tensor]:
    """Views as one matrix each, or else as batches of matrices."""
    for kept in (1, 2):
        with contextlib.suppress(RuntimeError):
            return [t.view(-1, *t.shape[-kept:]) for t in tensors]
    raise Unsupported("the leading dimensions cannot be walked as a batch of matrices")


def _rows(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1])
    if tracing.is_open() and torch_api.are_plain(tensor) and rows.data_ptr() != tensor.data_ptr():
        tracing.count_copy("one stride cannot walk the rows")
    return rows
