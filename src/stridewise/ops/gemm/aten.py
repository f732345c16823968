"""The matrix product's ATen entry points. `linear` and `matmul` are made of these."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from stridewise.core.errors import require_valid
from stridewise.core.recipe import Number
from stridewise.core.tensors import fits
from stridewise.ops.gemm.operator import GEMM, GemmArgs
from stridewise.runtime.dispatch import hooks
from stridewise.runtime.settings import Settings


def _product(rank: int, a: Tensor, b: Tensor) -> GemmArgs:
    require_valid(a.dim() == b.dim() == rank, "a factor has the wrong rank")
    return GemmArgs(a, b)


def _sum(rank: int, added: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number) -> GemmArgs:
    args = _product(rank, a, b)._replace(alpha=alpha, beta=beta)
    if beta == 0 and fits(added, a.shape[:-1] + b.shape[-1:], a):
        return args
    is_bias = beta == 1 and added.shape == b.shape[-1:]
    return args._replace(bias=added) if is_bias else args._replace(residual=added)


# On ROCm, the vendor's library is faulty with some sets of cards, and the hooks must be there.
_NEEDS_CORE = not torch.version.hip
for name, read, rank in (
    ("mm", _product, 2),
    ("bmm", _product, 3),
    ("addmm", _sum, 2),
    ("baddbmm", _sum, 3),
):
    GEMM.aten(name, needs_core=_NEEDS_CORE)(functools.partial(read, rank))


def install(active: Settings, ours: bool) -> None:
    if ours:
        hooks.install(GEMM)
