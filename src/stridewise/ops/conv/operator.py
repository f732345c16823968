"""The convolution and its backward pass."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from stridewise.core import torch_switches
from stridewise.core.errors import NotNow, Unsupported, require, require_valid
from stridewise.core.family import Candidate
from stridewise.core.recipe import Number
from stridewise.core.tensors import (
    Output,
    is_channels_last,
    looks_channels_last,
    require_alike,
    view_of,
)
from stridewise.core.view import View, dense_strides
from stridewise.device.arch import Arch
from stridewise.ops.common.activations import finish
from stridewise.ops.common.epilogue import LEAKY_SLOPE, PLAIN, Epilogue
from stridewise.ops.common.fused import WithEpilogue
from stridewise.ops.common.layouts import (
    AS_VENDOR,
    CHANNELS_LAST,
    CONTIGUOUS,
    MAPS_LAST,
    STOCK,
    in_layout_of,
)
from stridewise.ops.conv import problem as slots
from stridewise.ops.conv.family import family
from stridewise.ops.conv.geometry import Geometry, output_shape
from stridewise.ops.conv.policy import with_tf32_allowed
from stridewise.ops.conv.problem import FORWARD, INPUT_GRAD, ConvProblem, Moments, W, X, Y
from stridewise.ops.conv.ranking import Config
from stridewise.ops.conv.stock import add_bias, stock_backward, stock_convolution
from stridewise.ops.layout import repack_family
from stridewise.runtime.dispatch.autograd import Run
from stridewise.runtime.dispatch.operator import Call, Explicit, Planner, Task, as_number
from stridewise.runtime.launch.plan import Outputs
from stridewise.runtime.libraries import tf32_is_on
from stridewise.runtime.settings import Choice

_LAST = (CHANNELS_LAST, MAPS_LAST)


class ConvArgs(NamedTuple):
    x: Tensor
    w: Tensor
    bias: Tensor | None  # in a compiled graph, it may be a dense fp32 table: see `Epilogue`
    geometry: Geometry
    layout: str = STOCK
    residual: Tensor | None = None
    alpha: Number = 1.0
    activation: str | None = None
    slope: float = LEAKY_SLOPE
    # Whether to give the result's mean and variance too, for a norm that follows: of each of these
    # groups in each sample, or else of each channel over the batch.
    moments: bool = False
    norm_groups: int | None = None
    # The layout of w, if w and the bias are autocast's fp32 masters and x has 16 bits. The plan
    # then casts w itself and writes fp32 gradients, which spares the host two ops a parameter.
    masters: str | None = None


class ConvGradArgs(NamedTuple):
    grad: Tensor
    x: Tensor
    w: Tensor
    geometry: Geometry
    wanted: Sequence[bool]  # of the gradients of the input, the weight and the bias
    layout: str = STOCK
    addend: Tensor | None = None  # another gradient of the input, to add to this one
    masters: str | None = None  # as in `ConvArgs`, though `w` is the 16-bit copy


def _switches() -> Hashable:
    return torch_switches.conv_switches(), torch_switches.conv_may_use_tf32(bool(torch.version.hip))


class Convolution(WithEpilogue[ConvArgs]):
    """Gives the result, and its mean and variance if they are asked for. With `masters`, the copy
    of the weight follows."""

    family = family
    copied_input = 1
    switches = staticmethod(_switches)

    def describe(self, args: ConvArgs, arch: Arch) -> Call:
        x, w, bias, residual = args.x, args.w, args.bias, args.residual
        scaled = args.layout in _LAST and bias is not None and bias.stride()[1:] == (1,)
        parameters = () if args.masters else (w, None if scaled else bias)
        geometry, shape = _validated(args.geometry, x, w.shape, *parameters, residual)
        fits = bias is None or bias.shape == (shape[1], 2)[: 1 + scaled]
        require_valid(fits, "the bias does not have one value a channel")
        require(residual is None or residual.shape == shape, "the residual has another shape")
        if not shape[0]:
            require(not (args.moments or args.masters), "the batch is empty")
            return Call([Output(shape, x.dtype), None, None])
        y = Output(
            shape, x.dtype, dense_strides(shape, _is_channels_last(x, w, geometry, args.layout))
        )
        epilogue = Epilogue(
            None if bias is None else view_of(bias, slots.BIAS),
            None if residual is None else view_of(residual, slots.RESIDUAL),
            1.0 if residual is None else as_number(args.alpha),
            args.activation,
            args.slope,
        )
        direction = INPUT_GRAD if geometry.transposed else FORWARD
        view, copies, casting = view_of(w, W), [], []
        if args.masters:
            cast_w = repack_family.RepackProblem(view_of(w, 0), view_of(x, X).dtype)
            copies = [Output(w.shape, x.dtype, dense_strides(w.shape, True))]
            view, casting = (
                copies[0].view(W),
                [Task(repack_family.family, cast_w, {0: w, 1: copies[0]})],
            )
        problem = _problem(arch, direction, view_of(x, X), view, y.view(Y), geometry, epilogue)
        mean = variance = None
        if args.moments:
            batch, channels, groups = shape[0], shape[1], args.norm_groups
            require_valid(
                channels % (groups or 1) == 0, "the channels do not fall into these groups"
            )
            moments = Moments(batch, groups) if groups else Moments(1, channels)
            mean, variance = Output(moments, torch.float32), Output(moments, torch.float32)
            problem = problem._replace(moments=moments)
        operands = _by_slot(geometry, x, copies[0] if copies else w, y)
        operands |= {slots.BIAS: bias, slots.RESIDUAL: residual}
        operands |= {slots.MEAN: mean, slots.VARIANCE: variance}
        return Call([y, mean, variance, *copies], [*casting, Task(family, problem, operands)])

    def plan(self, args: ConvArgs, planner: Planner) -> Call:
        call = self.describe(args, planner.arch)
        for task in call.tasks[::-1]:  # the cast is ours whenever the convolution is
            planner.solve(task, None if task.family is family else Choice("triton"))
        return call

    def fallback(self, args: ConvArgs) -> Outputs:
        """It leaves the moments to the caller, for whom a reduction of ours may take them."""
        x, bias = args.x, args.bias
        if args.masters:
            w = args.w.to(x.dtype)
            bias = bias if bias is None or bias.dim() == 2 else bias.to(x.dtype)
            return *self.fallback(args._replace(w=w, bias=bias, masters=None)), w
        if args.layout in _LAST and bias is not None and bias.dim() == 2:
            y = add_bias(stock_convolution(x, args.w, None, args.geometry), bias)
        else:
            y = stock_convolution(x, args.w, bias, args.geometry)
        y = finish(y, args.residual, float(args.alpha), args.activation, args.slope)
        return in_layout_of(x, y), None, None

    def copy_of_input(self, outputs: Outputs) -> Tensor | None:
        return outputs[3] if len(outputs) > 3 else None

    def gradients(self, args: ConvArgs, grad: Tensor, wanted: Sequence[bool], run: Run) -> Outputs:
        given = ConvGradArgs(grad, args.x, args.w, args.geometry, tuple(wanted), args.layout)
        return run(CONVOLUTION_BACKWARD, given._replace(masters=args.masters))


class ConvolutionBackward(Explicit[ConvGradArgs]):
    """Gives the gradients of the input, the weight and the bias. Each may run on either side."""

    family = family
    switches = staticmethod(_switches)

    def describe(
        self,
        args: ConvGradArgs,
        arch: Arch,
        repacked: Output | None = None,
        for_weight: bool = True,
    ) -> Call:
        """The tasks read the `repacked` copy of the output's gradient, if there is one. The
        weight's does so only `for_weight`."""
        x, w, addend, layout = args.x, args.w, args.addend, args.layout
        geometry, shape = _validated(args.geometry, x, w.shape, w, args.grad, addend)
        require_valid(args.grad.shape == shape, "the gradient is not shaped as the output")
        last = _is_channels_last(x, w, geometry, layout) if shape[0] else looks_channels_last(w)
        # cuDNN's wrapper lays out the weight's gradient by the input alone, and a contiguous input
        # that is channels-last as well (one channel, or one pixel) counts as channels-first.
        either_way = x.is_cuda and x.is_contiguous() and 1 in (x.shape[1], prod(x.shape[2:]))
        w_first = either_way and layout == STOCK and (x.dim() == 3 or not looks_channels_last(x))
        w_first |= layout == MAPS_LAST and not looks_channels_last(w)
        w_last = args.masters == CHANNELS_LAST if args.masters else last and not w_first
        wide = torch.float32 if args.masters else x.dtype
        layouts = (x.shape, x.dtype, last), (w.shape, wide, w_last), (shape[1:2], wide, False)
        dx, dw, db = outputs = [
            Output(sizes, dtype, dense_strides(sizes, is_last), None if shape[0] else "zero")
            if is_wanted
            else None
            for (sizes, dtype, is_last), is_wanted in zip(layouts, args.wanted, strict=True)
        ]
        if not shape[0]:
            return Call(outputs)
        grad, dy = repacked or args.grad, repacked.view(Y) if repacked else view_of(args.grad, Y)
        tasks = []
        if dx:
            direction = FORWARD if geometry.transposed else INPUT_GRAD
            epilogue = Epilogue(None, None if addend is None else view_of(addend, slots.RESIDUAL))
            problem = _problem(arch, direction, dx.view(X), view_of(w, W), dy, geometry, epilogue)
            operands = _by_slot(geometry, dx, w, grad) | {slots.RESIDUAL: addend}
            tasks.append(Task(family, problem, operands))
        if dw:
            read, view = (grad, dy) if for_weight else (args.grad, view_of(args.grad, Y))
            problem = _problem(arch, slots.WEIGHT_GRAD, view_of(x, X), dw.view(W), view, geometry)
            tasks.append(Task(family, problem, _by_slot(geometry, x, dw, read)))
        if db:
            problem = ConvProblem(slots.BIAS_GRAD, dy._replace(slot=X), db.view(W), dy, (), (), ())
            tasks.append(Task(family, problem, {X: grad, W: db, Y: grad}))
        return Call(outputs, tasks)

    def plan(self, args: ConvGradArgs, planner: Planner) -> Call:
        """If the input's gradient would repack the output's, the others read that copy too. But a
        TF32 weight gradient may be faster from the original."""
        call, copying = self.describe(args, planner.arch), []
        if call.tasks and all(args.wanted[:2]) and not planner.choice.no_workspace:
            solved = _solved(call.tasks[0], planner)
            operand = "x" if args.geometry.transposed else "y"
            if isinstance(solved, Candidate) and operand in cast(Config, solved.config).route:
                repack = repack_family.RepackProblem(view_of(args.grad, 0))
                copy = Output(repack.dst.shape, args.grad.dtype, repack.dst.strides)
                copying = [Task(repack_family.family, repack, {0: args.grad, 1: copy})]
                planner.solve(copying[0], Choice("triton"))
                apart, call = call.tasks[1], self.describe(args, planner.arch, copy)
                if _is_faster(apart, call.tasks[1], planner.arch):
                    call = self.describe(args, planner.arch, copy, for_weight=False)
        outcomes = [(task, _solved(task, planner)) for task in call.tasks]
        reasons = [reason for _, reason in outcomes if isinstance(reason, Unsupported)]
        ours = [task for task, outcome in outcomes if isinstance(outcome, Candidate)]
        if not reasons:
            return Call(call.outputs, [*copying, *ours])
        if not ours:
            raise Unsupported(str(reasons[0]))
        written = {task.operands[cast(ConvProblem, task.problem).result.slot] for task in ours}
        outputs = [output if output in written else None for output in call.outputs]
        left = [wanted and not output for wanted, output in zip(args.wanted, outputs, strict=True)]
        return Call(outputs, [*copying, *ours], reasons[0], {"wanted": left})

    def fallback(self, args: ConvGradArgs) -> Outputs:
        dx, dw, db = stock_backward(args.grad, args.x, args.w, args.geometry, args.wanted)
        if args.masters:
            layout = (
                torch.contiguous_format if args.masters == CONTIGUOUS else torch.preserve_format
            )
            dw, db = (
                g if g is None else g.to(torch.float32, memory_format=layout) for g in (dw, db)
            )
        elif dw is not None and args.layout == MAPS_LAST and args.w.is_contiguous():
            dw = dw.contiguous()  # the vendor follows the layout of the maps, not the weight's
        return dx if dx is None or args.addend is None else dx + args.addend, dw, db


CONVOLUTION, CONVOLUTION_BACKWARD = Convolution(ConvArgs), ConvolutionBackward(ConvGradArgs)


def _is_faster(task: Task, other: Task, arch: Arch) -> bool:
    if not cast(ConvProblem, task.problem).tf32:
        return False
    first, second = (each.family.candidates(each.problem, arch, True)[0] for each in (task, other))
    return first.microseconds < second.microseconds


def _solved(task: Task, planner: Planner) -> Candidate | Unsupported:
    try:
        return planner.solve(task)
    except NotNow:
        raise
    except Unsupported as reason:  # its traceback would keep the call's tensors alive
        return Unsupported(str(reason))


def _by_slot(
    geometry: Geometry, given: Tensor | Output, w: Tensor | Output, produced: Tensor | Output
) -> dict[int, Tensor | Output | None]:
    """`given` and `produced` are the input and the output of the convolution as it was called."""
    x, y = (produced, given) if geometry.transposed else (given, produced)
    return {X: x, W: w, Y: y}


def _problem(
    arch: Arch,
    direction: str,
    given: View,
    w: View,
    produced: View,
    geometry: Geometry,
    epilogue: Epilogue = PLAIN,
) -> ConvProblem:
    x, y = (produced, given) if geometry.transposed else (given, produced)
    x, y = x._replace(slot=X), y._replace(slot=Y)
    stride, padding, dilation = map(tuple, (geometry.stride, geometry.padding, geometry.dilation))
    problem = ConvProblem(direction, x, w, y, stride, padding, dilation, geometry.groups, epilogue)
    allowed = x.dtype == "fp32" and tf32_is_on(arch)
    allowed = allowed and torch_switches.conv_may_use_tf32(on_rocm=arch.platform == "hip")
    return with_tf32_allowed(problem) if allowed else problem


def _validated(
    geometry: Geometry, x: Tensor, w_shape: torch.Size, *others: Tensor | None
) -> tuple[Geometry, tuple[int, ...]]:
    """The geometry with a value for each axis, and the output's shape."""
    require_alike(x, *others)
    for name in ("stride", "padding", "dilation", "output_padding"):
        if len(values := getattr(geometry, name)) == 1:
            geometry = geometry._replace(**{name: tuple(values) * (len(w_shape) - 2)})  # type: ignore[arg-type]
    try:
        return geometry, output_shape(x.shape, w_shape, geometry)
    except ValueError as error:
        raise Unsupported(f"invalid arguments: {error}") from None


def _is_channels_last(x: Tensor, w: Tensor, geometry: Geometry, layout: str) -> bool:
    if layout in (*_LAST, CONTIGUOUS):
        return layout in _LAST
    if layout != STOCK and is_channels_last(x):
        return True
    if layout == AS_VENDOR and x.dim() > 3 and looks_channels_last(w):
        return True
    if x.dim() == 3:
        # Stock makes the input contiguous and adds an axis, so only the weight has a say.
        x, w = x.new_empty(()).expand(x.shape).unsqueeze(2), w.unsqueeze(2)
        stride, padding, dilation, transposed, extra, groups = geometry.for_aten()
        geometry = Geometry(
            (1, *stride), (0, *padding), (1, *dilation), transposed, (0, *extra), groups
        )
    if geometry.padding_after is not None:  # stock would be given a padded copy, laid out as x
        return looks_channels_last(x) or looks_channels_last(w)
    try:
        return torch_switches.stock_conv_is_channels_last(x, w, geometry.for_aten())
    except RuntimeError as error:
        raise Unsupported(f"invalid arguments: {error}") from None
