"""The five norms, with the arguments of `torch.nn.functional`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.tensors import fits, looks_channels_last
from stridewise.functional._eligibility import choice_for, is_eager, recomputable
from stridewise.functional._epilogue import check_epilogue, count_copy, finish, in_layout_of
from stridewise.ops.norm import autograd
from stridewise.ops.norm.autograd import NOT_RUNNING, RMS_EPS, Running
from stridewise.ops.norm.prepare import KEPT
from stridewise.runtime import settings
from stridewise.runtime.dispatch import tracing
from stridewise.runtime.handle import interpreting


@recomputable("norm")
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
) -> Tensor:
    """`activation(torch.nn.functional.batch_norm(...) + alpha * residual)`, fused."""

    def stock() -> Tensor:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)

    valid = not training or prod((*input.shape[:1], *input.shape[2:])) > 1
    call = _Call("batch_norm", stock, valid, (KEPT,), eps, momentum, frozen=not training)
    return call.run(input, weight, bias, (running_mean, running_var), residual, alpha, activation)


@recomputable("norm")
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
) -> Tensor:
    """`activation(torch.nn.functional.group_norm(...) + alpha * residual)`, fused."""

    def stock() -> Tensor:
        return F.group_norm(input, num_groups, weight, bias, eps)

    valid = type(num_groups) is int and input.numel() > num_groups
    call = _Call("group_norm", stock, valid, (KEPT, num_groups), eps)
    return call.run(input, weight, bias, NOT_RUNNING, residual, alpha, activation)


@recomputable("norm")
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
) -> Tensor:
    """`activation(torch.nn.functional.instance_norm(...) + alpha * residual)`, fused."""
    running = (running_mean, running_var)

    def stock() -> Tensor:
        return F.instance_norm(input, *running, weight, bias, use_input_stats, momentum, eps)

    valid = not use_input_stats or prod(input.shape[2:]) > 1
    call = _Call("instance_norm", stock, valid, (KEPT,), eps, momentum, frozen=not use_input_stats)
    return call.run(input, weight, bias, running, residual, alpha, activation)


@recomputable("norm")
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
) -> Tensor:
    """`activation(torch.nn.functional.layer_norm(...) + alpha * residual)`, fused."""

    def stock() -> Tensor:
        return F.layer_norm(input, normalized_shape, weight, bias, eps)

    sizes = _sizes(normalized_shape)
    call = _Call("layer_norm", stock, bool(sizes), (KEPT, None, sizes), eps)
    return call.run(input, weight, bias, NOT_RUNNING, residual, alpha, activation)


@recomputable("norm")
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dim: int | None = None,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
) -> Tensor:
    """`activation(torch.nn.functional.rms_norm(...) + alpha * residual)`, fused.

    `dim` is where the normalised dimensions start, if they are not the last ones:
    `rms_norm(x, [channels], weight, dim=1)` normalises each pixel over its channels.
    """
    sizes = _sizes(normalized_shape)
    dims = () if dim is None else _dims_from(dim, sizes, input)

    def stock() -> Tensor:
        last = tuple(range(-len(dims), 0))
        y = F.rms_norm(input.movedim(dims, last), normalized_shape, weight, eps)  # type: ignore[arg-type]
        y = y.movedim(last, dims)
        if not dims or y.is_contiguous() or (input.dim() > 2 and looks_channels_last(input)):
            return y
        count_copy()
        return y.contiguous()

    norm = (KEPT, None, sizes, dim)
    call = _Call(
        "rms_norm", stock, bool(sizes), norm, RMS_EPS if eps is None else eps, centred=False
    )
    return call.run(input, weight, None, NOT_RUNNING, residual, alpha, activation)


def _sizes(shape: Any) -> tuple[int, ...]:
    return tuple(shape) if isinstance(shape, tuple | list) else ()


def _dims_from(dim: int, sizes: tuple[int, ...], x: Tensor) -> tuple[int, ...]:
    first = dim + x.dim() if dim < 0 else dim
    if first < 0 or not sizes or x.shape[first : first + len(sizes)] != sizes:
        raise ValueError(
            f"normalized_shape {list(sizes)} is not the shape of the input {list(x.shape)} "
            f"from dimension {dim} on"
        )
    return tuple(range(first, first + len(sizes)))


class _Call(NamedTuple):
    op: str
    stock: Callable[[], Tensor]
    valid: bool  # as far as the checks go that `torch.nn.functional` makes itself
    norm: tuple[Any, ...]
    eps: float
    momentum: float = 0.0
    centred: bool = True
    frozen: bool = False

    def run(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running,
        residual: Tensor | None,
        alpha: float,
        activation: str | None,
    ) -> Tensor:
        check_epilogue(alpha, activation)
        plain = is_eager(x, weight, bias, residual, *running)
        numbers = isinstance(self.eps, int | float) and isinstance(self.momentum, int | float)
        served = plain and (x.is_cuda or (x.is_cpu and interpreting()))
        if not (served and numbers and self.eps > 0 and self.valid):
            return finish(self.stock(), residual, alpha, activation)
        if x.dtype != torch.float64 and torch_api.autocasts_to_fp32(self.op, x.device.type):
            x, weight, bias = x.float(), *(t if t is None else t.float() for t in (weight, bias))
        if residual is None or (not isinstance(alpha, Tensor) and fits(residual, x.shape, x)):
            fused = None if residual is None else residual.expand(x.shape)
            y = self._ours(
                (x, weight, bias, fused), running, 1.0 if fused is None else alpha, activation
            )
            if not isinstance(y, str):
                return y
        else:
            y = self._ours((x, weight, bias, None), running, 1.0, None)
        if isinstance(y, str):
            if settings.active is None:  # or else the hook records it
                tracing.decline(self.op, "norm", y)
            y = self.stock()
        return in_layout_of(x, finish(y, residual, alpha, activation))

    def _ours(
        self, operands: autograd.Operands, running: Running, alpha: float, activation: str | None
    ) -> Tensor | str:
        choice = choice_for("norm")
        options = (self.eps, self.momentum, alpha, activation, self.centred, self.frozen)
        if self.op == "instance_norm":
            return autograd.instance_norm(choice, operands, running, KEPT, options)
        return autograd.normalise(self.op, choice, operands, running, self.norm, options)
