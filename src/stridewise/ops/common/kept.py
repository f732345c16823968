"""Keeps channels-last through an op that stock would lose it in.

A traced graph counts on stock's strides from a backend op. So the layout changes in a composite,
or where an op has none, only for a caller that `backend_op_keeps`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from stridewise.core import torch_api, torch_switches
from stridewise.core.errors import Unsupported
from stridewise.core.tensors import is_channels_last
from stridewise.runtime.dispatch import autograd
from stridewise.runtime.dispatch.autograd import Differentiable, Saved
from stridewise.runtime.dispatch.operator import A
from stridewise.runtime.native import activation, memos
from stridewise.runtime.settings import choice_here, keeping_here


def is_kept(x: Tensor) -> bool:
    return keeping_here() and is_channels_last(x)


def backend_op_keeps(node: str | None = None) -> bool:
    """Whether a backend op may keep channels-last. It may if the program itself has called it, or
    for a backward op, if this node of autograd's has. A checkpoint keeps nothing, since its
    recomputation may run under other settings."""
    if not keeping_here():
        return False
    memos.abandon()  # no guard tells who calls
    if torch_api.are_tracing(callers := torch_api.callers_of_kernel(activation.__name__)):
        return False
    if node:
        return torch_api.backward_node_name() == node
    return bool(callers) and not torch_api.may_be_checkpointed()


def run_kept(
    operator: Differentiable[A, Saved], op: str, backend_op: str, args: A
) -> Tensor | None:
    """Gives None if the call is not ours. `backend_op` is the one that stock would call. The
    arguments start with `x`, and include `channels_last`."""
    choice, x = choice_here(operator.family.name), args[0]
    if choice is None or choice.backend == "vendor":
        return None
    is_half = x.dtype in (torch.float16, torch.bfloat16)
    if is_half and torch_switches.autocasts_to_fp32(backend_op, x.device.type):
        args = args._replace(x=memos.copy_of(x, torch.float32))
    choice = choice._replace(backend="triton")  # however small the tensor: stock loses its layout
    with contextlib.suppress(Unsupported):  # the backend op traces the call
        return autograd.attempt(operator, op, args._replace(channels_last=True), choice)
    return None


def scaled_sizes(
    x: Tensor, rank: int, sizes: Sequence[int] | None, scales: Sequence[float] | None
) -> tuple[int, ...] | None:
    """The output's sizes in a call of `interpolate`, or None if its arguments are not valid."""
    given = [values for values in (sizes, scales) if values is not None]
    if not (len(given) == 1 and len(given[0]) == rank == x.dim() - 2):
        return None
    if scales and not all(0 < scale < 1 << 30 for scale in scales):
        return None
    return tuple(sizes or [int(n * s) for n, s in zip(x.shape[2:], scales or (), strict=True)])
