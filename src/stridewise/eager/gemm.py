"""The matrix products that we take over. `linear` and `matmul` are made of these."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stridewise.core.tensors import fits
from stridewise.core.torch_api import matmul_may_use_tf32
from stridewise.eager.registry import override_backend
from stridewise.ops.gemm.pointer import MAX_GEMV_M
from stridewise.ops.gemm.policy import VENDORS_OWN, may_gain, vendor_is_trusted
from stridewise.ops.gemm.prepare import aten_gemm
from stridewise.runtime import settings
from stridewise.runtime.dispatch.calls import run
from stridewise.runtime.dispatch.planner import goes_by_rule
from stridewise.runtime.dispatch.tracing import decline, open_traces
from stridewise.runtime.settings import Choice, choice_here

Stock = Callable[..., Any]


def _choice_for(op: str, rank: int, left: Tensor, right: Tensor) -> Choice | None:
    """None for a call that is stock's at a glance."""
    choice = choice_here("gemm")
    if choice is None or choice.backend != "auto":
        return choice
    rows, columns = left.shape, right.shape
    if (
        len(rows) == len(columns) == rank
        and may_gain(rank, rows[-2], columns[-1], rows[-1])
        and (rows[-2] > MAX_GEMV_M or right.stride(0) == 1)  # see `fits_gemv`
    ):
        return choice
    if not (goes_by_rule(choice, left.get_device()) and vendor_is_trusted()):
        return choice
    if open_traces:
        decline(op, "gemm", VENDORS_OWN)
    return None


def _ours(
    op: str,
    rank: int,
    choice: Choice,
    left: Tensor,
    right: Tensor,
    added: Tensor | None = None,
    beta: Any = 1,
    alpha: Any = 1,
) -> Tensor | None:
    if beta == 0 and added is not None and fits(added, left.shape[:-1] + right.shape[-1:], left):
        added = None  # its NaNs must not show
    tf32 = left.dtype is torch.float32 and matmul_may_use_tf32()
    made = run(op, choice, aten_gemm, (left, right, added), (rank, alpha, beta, tf32))
    if type(made) is not str:
        return made[0]  # type: ignore[no-any-return]
    decline(op, "gemm", made)
    return None


def _plain(op: str, rank: int, stock: Stock) -> Stock:
    def kernel(left: Tensor, right: Tensor) -> Any:
        choice = _choice_for(op, rank, left, right)
        result = choice and _ours(op, rank, choice, left, right)
        return stock(left, right) if result is None else result

    return kernel


def _adding(op: str, rank: int, stock: Stock) -> Stock:
    def kernel(added: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Any:
        choice = _choice_for(op, rank, left, right)
        result = choice and _ours(op, rank, choice, left, right, added, **factors)
        return stock(added, left, right, **factors) if result is None else result

    return kernel


def install(active: settings.Settings) -> None:
    for op, rank, make in (
        ("mm", 2, _plain),
        ("bmm", 3, _plain),
        ("addmm", 2, _adding),
        ("baddbmm", 3, _adding),
    ):
        override_backend(op, functools.partial(make, op, rank))
