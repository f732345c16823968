"""The steps as a compiled graph calls them. These are traced, so all that they do in PyTorch's
own ops is Inductor's to fuse. Each takes any strides, and a convolution or norm gives
channels-last.

Inference takes no view of an operand: PyTorch 2.11 cannot trace that under `inference_mode`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from stridewise.compiler import operators
from stridewise.compiler.custom_ops import SomeCustomOp
from stridewise.core.tensors import unexpanded
from stridewise.fusion import averages, steps
from stridewise.fusion.layouts import in_order
from stridewise.fusion.nodes import is_callers, only_user
from stridewise.ops.attention.operator import ATTENTION
from stridewise.ops.attention.signature import AttentionArgs, Options
from stridewise.ops.common.activations import finish, shows_its_slope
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


def _traced(
    op: SomeCustomOp, copied: Collection[str], to_layout: Callable[[Tensor], Tensor]
) -> BackwardMode:
    """A backward pass that calls one op of the graph."""
    return BackwardMode(lambda operator, args: op(args), copied, to_layout)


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
    geometry: steps.PlainGeometry,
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
    may_save_output: bool = True,
) -> Tensor:
    """A group norm, or with no `groups` a batch norm that learns from the batch."""
    if any(t is not None and t.dtype != dtype for t in (weight, bias)):
        weight, bias = (t if t is None else t.float() for t in (weight, bias))
    mean, variance = running or (None, None)
    saves_output = may_save_output and residual is not None and shows_its_slope(activation, slope)
    args = NormArgs(
        _last(x, dtype), weight, bias, Norm(CHANNELS_LAST, groups), float(eps), mean, variance,
        float(momentum), _last(residual, dtype), alpha, activation, slope, saves_stats=True,
        saves_output=saves_output,
    )  # fmt: skip
    if groups:
        mode = _traced(operators.group_norm_backward, ("x", "bias", "residual"), _last)
        return NORM.apply(args, operators.group_norm, mode)
    mode = _traced(operators.batch_norm_backward, ("bias", "residual"), _last)
    return NORM.apply(
        args, operators.updating_batch_norm if running else operators.batch_norm, mode
    )


def attention(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: steps.PlainOptions,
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
    size: int | steps.Ints | None,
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


def pool(*, x: Tensor, maximum: bool, window: steps.PlainWindow, output_size: steps.Ints) -> Tensor:
    args = PoolArgs(x, x.dim() - 2, maximum, Window(*window), output_size, x.stride(1) == 1)
    args = args._replace(gives_indices=maximum and POOL.is_recording(args))
    return POOL.apply(args, operators.pool, _traced(operators.pool_backward, (), lambda grad: grad))


def _with_dense_rows(grad: Tensor) -> Tensor:
    return grad if grad.stride(3) == 1 else grad.contiguous()


def _is_convolved(node: Node) -> bool:
    return any(user.target is steps.convolution and user.kwargs["x"] is node for user in node.users)


def _spare_output(norm: Node) -> None:
    """A result that no convolution saves need not be kept for its mask, if one saves the residual.
    That is so at the end of a ResNet, where all the activations are alive."""
    residual = norm.kwargs.get("residual")
    is_kept = isinstance(residual, Node) and _is_convolved(residual) and not is_callers(residual)
    if is_kept and not _is_convolved(norm):
        norm.update_kwarg("may_save_output", False)


def _expand_gradient(norm: Node, loose: Collection[Node]) -> None:
    """Inductor would write out the gradient of a global average for our norm to read."""
    mean = only_user(norm)
    if mean and mean in loose and averages.is_trained_mean_of_maps(mean):
        mean.op, mean.target = "call_function", averages.mean_of_maps
        mean.args, mean.kwargs = (norm,), {}


def lower(graph: Graph, loose: Collection[Node]) -> None:
    """The other steps keep their meaning in PyTorch's own ops, which Inductor fuses by itself.
    `loose` has the values whose strides need not be stock's."""
    for node in graph.find_nodes(op="call_function", target=steps.norm):
        _spare_output(node)
        _expand_gradient(node, loose)
    ours = {
        getattr(steps, step.__name__): step
        for step in (convolution, norm, attention, interpolate, pool)
    }
    for node in graph.nodes:
        node.target = ours.get(node.target, node.target)
