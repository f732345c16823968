"""Checks a call's tensors, lays out its outputs and plans it. Done once for each kind of call."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.errors import NotNow, Unsupported
from stridewise.core.tensors import (
    DTYPE_NAMES,
    is_channels_last,
    looks_channels_last,
    require_float,
    view_of,
)
from stridewise.core.view import View, dense_strides, make_view
from stridewise.ops.common.epilogue import PLAIN, Epilogue
from stridewise.ops.conv.family import family as conv
from stridewise.ops.conv.precision import with_tf32_allowed
from stridewise.ops.conv.problem import (
    BIAS,
    BIAS_GRAD,
    FORWARD,
    INPUT_GRAD,
    MEAN,
    RESIDUAL,
    VARIANCE,
    WEIGHT_GRAD,
    ConvProblem,
    Moments,
    W,
    X,
    Y,
)
from stridewise.ops.conv.shapes import output_shape
from stridewise.ops.layout.repack_family import RepackProblem
from stridewise.ops.layout.repack_family import family as layout
from stridewise.runtime.dispatch import planner
from stridewise.runtime.dispatch.calls import Call
from stridewise.runtime.dispatch.entries import Step, Steps
from stridewise.runtime.handle import Handle, handle_for
from stridewise.runtime.launch.plan import Result
from stridewise.runtime.libraries import tf32_is_on
from stridewise.runtime.settings import Choice

# Beside False and True, `keep` may ask for channels-last results whatever the input, as a compiled
# graph's operators do, or wherever the vendor's library would give them if it were switched on.
ALWAYS, AS_VENDOR = 2, 3
_SLOTS = (0, 1, 0, 2, 3)  # of a forward call's tensors: the input is x or y, whichever is not new


class Geometry(NamedTuple):
    """The arguments of `aten::convolution` after its tensors."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int
    padding_after: Sequence[int] | None = None  # if it is not `padding`; only `functional` has it


class Unfinished(NamedTuple):
    """Comes after the gradients when the caller has work left. With a reason, stock must compute
    the gradients in `mask`. With none, the batch is empty and every gradient is zero."""

    reason: str | None
    mask: list[bool]


def forward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: Sequence[Any],
    alpha: float,
    activation: str | None,
    keep: int,
    *switches: object,  # PyTorch's settings, which serve only as part of the cache key
) -> Call | Result:
    """With `keep`, a channels-last input gives a channels-last output whatever stock would do.

    An empty batch gives just the result to allocate. A compiled graph's bias may be a dense fp32
    table that holds each channel's scale too: see `Epilogue`.
    """
    scaled = keep == ALWAYS and bias is not None and bias.dim() == 2 and bias.stride(1) == 1
    geometry, shape = _validated(Geometry(*settings), x, w, None if scaled else bias, residual)
    if bias is not None and bias.shape != (shape[1], 2)[: 1 + scaled]:
        raise Unsupported("invalid arguments: the bias does not have one value a channel")
    if residual is not None and residual.shape != shape:
        raise Unsupported("the residual is not shaped as the output")
    if shape[0] == 0:
        return Result(shape, dense_strides(shape, False), x.dtype, Y)
    strides = dense_strides(shape, _is_channels_last(x, w, geometry, keep))
    epilogue = Epilogue(
        None if bias is None else view_of(bias, BIAS),
        None if residual is None else view_of(residual, RESIDUAL),
        float(alpha),
        activation,
    )
    result = make_view(0, DTYPE_NAMES[x.dtype], shape, strides)
    direction = INPUT_GRAD if geometry.transposed else FORWARD
    handle = handle_for(x.get_device())
    problem = _problem(handle, direction, view_of(x, 0), view_of(w, W), result, geometry, epilogue)
    output = Result(shape, strides, x.dtype, problem.result.slot)
    return Call(conv, problem, [output], _SLOTS)


def measured(*arguments: Any) -> Call:
    """`forward` with fused norm statistics: the result's mean and variance. The argument after the
    tensors is the number of groups in each sample, or None for each channel over the batch."""
    tensors, groups, options = arguments[:4], arguments[4], arguments[5:]
    call = forward(*tensors, *options)
    if not isinstance(call, Call):
        raise Unsupported("the batch is empty")
    batch, channels = call.results[0].shape[:2]
    if channels % (groups or channels):
        raise Unsupported("invalid arguments: the channels do not fall into these groups")
    moments = Moments(batch, groups) if groups else Moments(1, channels)
    stats = [Result(tuple(moments), (moments[1], 1), torch.float32, s) for s in (MEAN, VARIANCE)]
    problem = call.problem._replace(moments=moments)
    return Call(conv, problem, [*call.results, *stats], (*_SLOTS, None, None))


def gradients(
    grad: Tensor, x: Tensor, w: Tensor, settings: Sequence[Any], mask: Sequence[bool], keep: int
) -> list[Call | Result | None]:
    """The calls for the gradients of input, weight and bias that the mask asks for. An empty batch
    gives just the results to allocate."""
    geometry, shape = _validated(Geometry(*settings), x, w, grad)
    handle = handle_for(x.get_device())
    if grad.shape != shape:
        raise Unsupported("invalid arguments: the gradient is not shaped as the output")
    last = _is_channels_last(x, w, geometry, keep) if shape[0] else looks_channels_last(w)
    # cuDNN's wrapper lays out this one by the input alone, and a contiguous input that is
    # channels-last as well (one channel, or one pixel) counts as channels-first.
    either_way = x.is_cuda and x.is_contiguous() and 1 in (x.shape[1], prod(x.shape[2:]))
    w_last = last and not (either_way and not keep and (x.dim() == 3 or not looks_channels_last(x)))
    shapes = tuple(x.shape), tuple(w.shape), shape[1:2]
    layouts = dense_strides(x.shape, last), dense_strides(w.shape, w_last), (1,)
    views = view_of(x, 0), view_of(w, W), view_of(grad, 0)

    def gradient(i: int) -> Call | Result:
        if shape[0] == 0:
            return Result(shapes[i], layouts[i], x.dtype, W)
        result = make_view(W, views[0].dtype, shapes[i], layouts[i])
        if i == 0:
            direction = FORWARD if geometry.transposed else INPUT_GRAD
            problem = _problem(handle, direction, result, views[1], views[2], geometry)
        elif i == 1:
            problem = _problem(handle, WEIGHT_GRAD, views[0], result, views[2], geometry)
        else:
            summed = views[2]._replace(slot=Y)
            problem = ConvProblem(BIAS_GRAD, summed._replace(slot=X), result, summed, (), (), ())
        return Call(conv, problem, [Result(shapes[i], layouts[i], x.dtype, problem.result.slot)])

    return [gradient(i) if mask[i] else None for i in range(3)]


def backward(
    grad: Tensor,
    x: Tensor,
    w: Tensor,
    settings: Sequence[Any],
    mask: Sequence[bool],
    keep: int,
    copies: int | None,
    choice: Choice,
    *switches: object,
) -> Steps | Step:
    """Plans the three gradients. If they would repack the output's gradient, returns that copy's
    step instead: the caller runs it once and calls again, so that every plan reads one copy."""
    calls, handle = gradients(grad, x, w, settings, mask, keep), handle_for(x.get_device())
    if not len(x):
        return Steps(conv.name, [*calls, Unfinished(None, [])])
    transposed, reasons = Geometry(*settings).transposed, {}

    def planned(i: int) -> Step | None:
        if not isinstance(call := calls[i], Call):
            return None
        try:
            plan = planner.plan_for(handle, conv, call.problem, choice)
        except NotNow:
            raise
        except Unsupported as reason:
            reasons[i] = str(reason)
            return None
        return Step(plan, call.results, (0, 2, 1) if transposed and i < 2 else (1, 2, 0))

    first = planned(0)
    route = first.plan.candidate.config.route if first else ""
    if copies is None and mask[1] and ("x" if transposed else "y") in route:
        repack = RepackProblem(view_of(grad, 0))
        plan = planner.first_plan(handle, layout, repack, layout.candidates(repack, handle.arch))
        return Step(plan, [Result(repack.dst.shape, repack.dst.strides, x.dtype, 1)], (0, None))
    items: list[Any] = [first, planned(1), planned(2)]
    if reasons:
        items.append(Unfinished(reasons[min(reasons)], [i in reasons for i in range(3)]))
    return Steps(conv.name, items, copies or 0)


def _validated(
    geometry: Geometry, x: Tensor, w: Tensor, *others: Tensor | None
) -> tuple[Geometry, tuple[int, ...]]:
    """The geometry with a value for each axis, and the output's shape."""
    tensors = [t for t in (w, *others) if t is not None]
    if any(t.dtype != x.dtype or t.device != x.device for t in tensors):
        raise Unsupported("the operands differ in dtype or device")
    require_float(x)

    def expanded(value: Any) -> Any:
        if isinstance(value, int):
            return value
        return tuple(value) * (w.dim() - 2) if len(value) == 1 else tuple(value)

    geometry = Geometry(*map(expanded, geometry[:6]), geometry.padding_after)  # type: ignore[call-arg]
    try:
        return geometry, output_shape(x.shape, w.shape, *geometry)
    except ValueError as error:
        raise Unsupported(f"invalid arguments: {error}") from None


def _problem(
    handle: Handle,
    direction: str,
    given: View,
    w: View,
    produced: View,
    geometry: Geometry,
    epilogue: Epilogue = PLAIN,
) -> ConvProblem:
    """`given` and `produced` are the input and the output of the convolution as it was called."""
    x, y = (produced, given) if geometry.transposed else (given, produced)
    problem = ConvProblem(
        direction,
        x._replace(slot=X),
        w,
        y._replace(slot=Y),
        tuple(geometry.stride),
        tuple(geometry.padding),
        tuple(geometry.dilation),
        geometry.groups,
        epilogue,
    )
    allowed = w.dtype == "fp32" and torch_api.conv_may_use_tf32() and tf32_is_on(handle.arch)
    return with_tf32_allowed(problem) if allowed else problem


def _is_channels_last(x: Tensor, w: Tensor, geometry: Geometry, keep: int) -> bool:
    if keep == ALWAYS or (keep and is_channels_last(x)):
        return True
    if keep == AS_VENDOR and x.dim() > 3 and looks_channels_last(w):
        return True
    if x.dim() == 3:
        # Stock makes the input contiguous and adds an axis, so only the weight has a say.
        x, w = x.new_empty(()).expand(x.shape).unsqueeze(2), w.unsqueeze(2)
        stride, padding, dilation, transposed, extra, groups, _ = geometry
        geometry = Geometry(
            (1, *stride), (0, *padding), (1, *dilation), transposed, (0, *extra), groups
        )
    if geometry.padding_after is not None:  # stock would be given a padded copy, laid out as x
        return looks_channels_last(x) or looks_channels_last(w)
    try:
        return torch_api.stock_conv_is_channels_last(x, w, geometry[:6])
    except RuntimeError as error:
        raise Unsupported(f"invalid arguments: {error}") from None
