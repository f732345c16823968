"""The five norms, with the arguments of `torch.nn.functional`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.core import torch_switches
from stridewise.core.tensors import looks_channels_last
from stridewise.functional._eligibility import dispatched, is_eager
from stridewise.functional._epilogue import Activation, EpilogueArgs, epilogue_of
from stridewise.ops.common.layouts import KEPT, count_copy, in_layout_of
from stridewise.ops.families import choice_for
from stridewise.ops.norm import operator
from stridewise.ops.norm.signature import RMS_EPS, Norm, NormArgs
from stridewise.runtime.dispatch import dispatcher
from stridewise.runtime.handle import interpreting
from stridewise.runtime.native import memos


@dispatched("norm")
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
    activation: Activation = None,
) -> Tensor:
    """`activation(torch.nn.functional.batch_norm(...) + alpha * residual)`, fused."""

    def stock() -> Tensor:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)

    valid = training is False or (
        training is True and prod((*input.shape[:1], *input.shape[2:])) > 1
    )
    norm = Norm(KEPT, frozen=not training)
    args = NormArgs(input, weight, bias, norm, eps, running_mean, running_var, momentum)
    return _run("batch_norm", args, epilogue_of(residual, alpha, activation), stock, valid)


@dispatched("norm")
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: Activation = None,
) -> Tensor:
    """`activation(torch.nn.functional.group_norm(...) + alpha * residual)`, fused."""

    def stock() -> Tensor:
        return F.group_norm(input, num_groups, weight, bias, eps)

    valid = type(num_groups) is int and input.numel() > num_groups
    args = NormArgs(input, weight, bias, Norm(KEPT, num_groups), eps)
    return _run("group_norm", args, epilogue_of(residual, alpha, activation), stock, valid)


@dispatched("norm")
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
    activation: Activation = None,
) -> Tensor:
    """`activation(torch.nn.functional.instance_norm(...) + alpha * residual)`, fused."""
    running = (running_mean, running_var)

    def stock() -> Tensor:
        return F.instance_norm(input, *running, weight, bias, use_input_stats, momentum, eps)

    valid = use_input_stats is False or (use_input_stats is True and prod(input.shape[2:]) > 1)
    args = NormArgs(
        input, weight, bias, Norm(KEPT, frozen=not use_input_stats), eps, *running, momentum
    )
    return _run("instance_norm", args, epilogue_of(residual, alpha, activation), stock, valid)


@dispatched("norm")
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: Activation = None,
) -> Tensor:
    """`activation(torch.nn.functional.layer_norm(...) + alpha * residual)`, fused."""

    def stock() -> Tensor:
        return F.layer_norm(input, normalized_shape, weight, bias, eps)

    sizes = _sizes(normalized_shape)
    args = NormArgs(input, weight, bias, Norm(KEPT, sizes=sizes), eps)
    return _run("layer_norm", args, epilogue_of(residual, alpha, activation), stock, bool(sizes))


@dispatched("norm")
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dim: int | None = None,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: Activation = None,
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

    norm = Norm(KEPT, sizes=sizes, first=dim, centred=False)
    args = NormArgs(input, weight, None, norm, RMS_EPS if eps is None else eps)
    return _run("rms_norm", args, epilogue_of(residual, alpha, activation), stock, bool(sizes))


def _sizes(shape: object) -> tuple[int, ...]:
    return tuple(shape) if isinstance(shape, tuple | list) else ()


def _dims_from(dim: int, sizes: tuple[int, ...], x: Tensor) -> tuple[int, ...]:
    first = dim + x.dim() if dim < 0 else dim
    if first < 0 or not sizes or x.shape[first : first + len(sizes)] != sizes:
        raise ValueError(
            f"normalized_shape {list(sizes)} is not the shape of the input {list(x.shape)} "
            f"from dimension {dim} on"
        )
    return tuple(range(first, first + len(sizes)))


def _in_fp32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float32 else memos.copy_of(tensor, torch.float32)


def _run(
    op: str, args: NormArgs, epilogue: EpilogueArgs, stock: Callable[[], Tensor], valid: bool
) -> Tensor:
    """`valid` covers the checks that `torch.nn.functional` makes itself."""
    x, weight, bias, eps = args.x, args.weight, args.bias, args.eps
    plain = is_eager(x, weight, bias, epilogue.residual, args.running_mean, args.running_var)
    served = plain and (x.is_cuda or (x.is_cpu and interpreting()))
    numbers = isinstance(args.momentum, int | float) and isinstance(eps, int | float) and eps > 0
    if not (served and numbers and valid):
        return epilogue.after(stock())
    if x.dtype != torch.float64 and torch_switches.autocasts_to_fp32(op, x.device.type):
        weight, bias = (t if t is None else _in_fp32(t) for t in (weight, bias))
        args = args._replace(x=_in_fp32(x), weight=weight, bias=bias)
    run = operator.instance_norm if op == "instance_norm" else operator.normalise

    def ours() -> Tensor:
        return epilogue.fused_into(lambda given: run(op, given, choice_for("norm")), args, x.shape)

    return in_layout_of(x, dispatcher.or_else(op, "norm", ours, lambda: epilogue.after(stock())))
