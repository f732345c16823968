"""What a rewritten graph calls. These are traced, so all that they do in PyTorch's own ops is
Inductor's to fuse. Each takes any strides, and a convolution or norm gives channels-last.

Inference takes no view of an operand: PyTorch 2.11 cannot trace that under `inference_mode`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.compiler import operators
from stridewise.compiler.custom_ops import SomeCustomOp
from stridewise.core.tensors import unexpanded
from stridewise.ops.attention.operator import ATTENTION
from stridewise.ops.attention.signature import AttentionArgs, Options
from stridewise.ops.common.activations import finish
from stridewise.ops.common.epilogue import LEAKY_SLOPE
from stridewise.ops.common.layouts import CHANNELS_LAST, suggests_channels_last
from stridewise.ops.conv.geometry import Geometry
from stridewise.ops.conv.operator import CONVOLUTION, ConvArgs
from stridewise.ops.conv.stock import add_bias, stock_convolution
from stridewise.ops.norm.operator import NORM
from stridewise.ops.norm.signature import Norm, NormArgs
from stridewise.ops.pool.operator import POOL, PoolArgs, Window
from stridewise.ops.resample.operator import INTERPOLATE, InterpolateArgs
from stridewise.runtime.dispatch.autograd import BackwardMode
from stridewise.runtime.launch.plan import Outputs

_Operand = TypeVar("_Operand", bound=Tensor | None)
_Ints = Sequence[int]
# A graph holds these named tuples as plain ones.
_Geometry = tuple[_Ints, _Ints, _Ints, bool, _Ints, int, _Ints | None]
_Options = tuple[float, bool, float | None, bool, bool]
_Window = tuple[_Ints, _Ints, _Ints, _Ints, bool, bool, int | None]


def _traced(
    op: SomeCustomOp, copied: Collection[str], to_layout: Callable[[Tensor], Tensor]
) -> BackwardMode:
    """A backward pass that calls one op of the graph."""
    return BackwardMode(lambda operator, args: op(args), copied, to_layout)


def in_order(x: Tensor, order: list[int]) -> Tensor:
    """Dense, with its dimensions in that order, from the outermost."""
    target = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)
    return x if target.stride() == x.stride() else target.copy_(x)


def _last(tensor: _Operand, dtype: torch.dtype | None = None) -> _Operand:
    """Slices of a channels-last tensor are read in place."""
    if tensor is None:
        return tensor
    x = tensor.to(dtype or tensor.dtype)
    return x if x.stride(1) == 1 else in_order(x, [0, *range(2, x.dim()), 1])  # type: ignore[return-value]


def convolution(
    *,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: _Geometry,
    dtype: torch.dtype,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
    slope: float = LEAKY_SLOPE,
    folded: bool = False,
    ours: bool = True,
) -> Tensor:
    """`folded` says that stock's convolution would have read a tensor made from `x`. If the forward
    pass is not `ours`, each gradient still may be."""
    if bias is not None and bias.dim() == 1:  # a folded batch norm's table stays in fp32
        bias = bias.to(dtype)
    args = ConvArgs(_last(x, dtype), _last(weight, dtype), None, Geometry(*geometry), CHANNELS_LAST)
    mode = _traced(operators.convolution_backward, ("x", "y") if folded else ("y",), _last)
    residual = _last(residual, dtype)
    if ours:
        args = args._replace(
            bias=bias, residual=residual, alpha=alpha, activation=activation, slope=slope
        )
        return CONVOLUTION.apply(args, operators.convolution, mode)
    y = CONVOLUTION.apply(
        args, lambda a: (stock_convolution(a.x, a.w, None, a.geometry), None, None), mode
    )
    return finish(
        y if bias is None else add_bias(y, bias.clone()), residual, alpha, activation, slope
    )


def norm(
    *,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int | None,
    eps: float,
    dtype: torch.dtype,
    running: Sequence[Tensor] = (),
    momentum: float = 0.0,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
    slope: float = LEAKY_SLOPE,
) -> Tensor:
    """A group norm, or with no `groups` a batch norm that learns from the batch."""
    if any(t is not None and t.dtype != dtype for t in (weight, bias)):
        weight, bias = (t if t is None else t.float() for t in (weight, bias))
    mean, variance = running or (None, None)
    args = NormArgs(
        _last(x, dtype), weight, bias, Norm(CHANNELS_LAST, groups), float(eps), mean, variance,
        float(momentum), _last(residual, dtype), alpha, activation, slope, saves_stats=True,
    )  # fmt: skip
    if groups:
        mode = _traced(operators.group_norm_backward, ("x", "bias", "residual"), _last)
        return NORM.apply(args, operators.group_norm, mode)
    mode = _traced(operators.batch_norm_backward, ("bias", "residual"), _last)
    return NORM.apply(
        args, operators.updating_batch_norm if running else operators.batch_norm, mode
    )


def frozen_norm(
    *, x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Sequence[Tensor], eps: float
) -> Tensor:
    """Unless it is folded into a convolution it is pointwise, and Inductor's."""
    return F.batch_norm(x, running[0], running[1], weight, bias, False, 0.0, eps)


def attention(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: _Options,
    dtype: torch.dtype,
) -> Tensor:
    if mask is not None and mask.dtype != torch.bool and q.dtype != dtype:  # as autocast does
        mask = (unexpanded(mask) if 0 in mask.stride() else mask).to(dtype).expand(mask.shape)
    args = AttentionArgs(q.to(dtype), k.to(dtype), v.to(dtype), mask, Options(*options))
    mode = _traced(operators.attention_backward, ("mask", "out"), _with_dense_rows)
    return ATTENTION.apply(args, operators.attention, mode)


def interpolate(
    *,
    x: Tensor,
    size: int | _Ints | None,
    scale_factor: float | Sequence[float] | None,
    mode: str,
    align_corners: bool,
    dtype: torch.dtype,
) -> Tensor:
    """A linear forward pass is Inductor's, which fuses it. Its cubic one is ten times slower than
    ours, and its gradient would be a scatter."""
    scales = scale_factor or 0.0
    scales = scales if isinstance(scales, Sequence) else [scales] * (x.dim() - 2)
    args = InterpolateArgs(
        x.to(dtype), mode, (), align_corners, [*map(float, scales)], x.stride(1) == 1
    )

    def forward(args: InterpolateArgs) -> Outputs:
        if mode != "bicubic":
            return [F.interpolate(args.x, size, scale_factor, mode, align_corners)]
        if size is None:
            sizes = [torch.sym_int(n * s) for n, s in zip(x.shape[2:], args.scales, strict=True)]
        else:
            sizes = [*size] if isinstance(size, Sequence) else [size] * 2
        last = suggests_channels_last(args.x)
        return operators.interpolate(args._replace(sizes=sizes, channels_last=last))

    def backward(_: object, args: object) -> Outputs:
        assert isinstance(args, InterpolateArgs)
        return operators.interpolate_backward(args._replace(sizes=args.x.shape[2:]))

    return INTERPOLATE.apply(args, forward, BackwardMode(backward))


def pool(*, x: Tensor, maximum: bool, window: _Window, output_size: _Ints) -> Tensor:
    args = PoolArgs(x, x.dim() - 2, maximum, Window(*window), output_size, x.stride(1) == 1)
    args = args._replace(gives_indices=maximum and POOL.is_recording(args))
    return POOL.apply(args, operators.pool, _traced(operators.pool_backward, (), lambda grad: grad))


def _with_dense_rows(grad: Tensor) -> Tensor:
    return grad if grad.stride(3) == 1 else grad.contiguous()
