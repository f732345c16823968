"""Turns a rewritten graph's steps into eager calls, where those are faster than stock's."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from math import prod
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node

from stridewise.blocks import calls, joint_backward, merging
from stridewise.blocks.calls import Template
from stridewise.blocks.edits import become, handle_of, insert
from stridewise.core.errors import refusal
from stridewise.fusion import averages, fakes, gains, layouts, rules, steps
from stridewise.fusion.nodes import (
    called,
    is_callers,
    is_written_after,
    only_user,
    read_as,
    stand_in,
    value,
)
from stridewise.ops.common.activations import finish, fuses_in_training, shows_its_slope
from stridewise.ops.common.costs import require_large
from stridewise.ops.common.epilogue import LEAKY_SLOPE
from stridewise.ops.common.layouts import (
    CHANNELS_LAST,
    CONTIGUOUS,
    KEPT,
    MAPS_LAST,
    suggests_channels_last,
)
from stridewise.ops.conv.geometry import Geometry
from stridewise.ops.conv.operator import CONVOLUTION, CONVOLUTION_BACKWARD, ConvArgs, ConvGradArgs
from stridewise.ops.families import choice_for
from stridewise.ops.gemm.operator import LINEAR, LinearArgs
from stridewise.ops.layout.operator import PADDINGS, PadArgs, UpsampleArgs
from stridewise.ops.norm.signature import Norm, NormArgs
from stridewise.ops.pointwise.fused import GatedArgs
from stridewise.ops.pool.operator import PoolArgs, Window
from stridewise.ops.resample.operator import InterpolateArgs
from stridewise.runtime import settings

# The tables of a graph's frozen norms are made together, in about this many launches.
_TABLE_LAUNCHES = 12
_MIN_SMALL_CALLS, _MAX_NODES_A_STEP = 4, 100  # for fusing to repay a program's guards
_LONE_CALL_FACTOR = 16  # one call repays them at this multiple of the least size that `auto` takes
_EPILOGUE = ("alpha", "activation", "slope")
_NONE: Any = None  # in a template's place for a tensor


def rules_that_lose(graph: Graph) -> list[rules.Rule]:
    frozen = graph.find_nodes(op="call_function", target=steps.frozen_norm)
    return [rules.batch_norm] * (len(frozen) < _TABLE_LAUNCHES)


def _is_large(node: Node, times: int = 1) -> bool:
    return not refusal(require_large, value(node).numel() // times, handle_of(node).arch)


def _template(step: Node, args: Any, dtype: torch.dtype, *roles: str) -> Template[Any]:
    """The call's tensors are the step's arguments of these names."""
    function: Any = step.target
    others = {name: given for name, given in step.kwargs.items() if name not in (*roles, "running")}
    has_statistics = "running" in step.kwargs

    def stock(*tensors: Any) -> Tensor:
        given = {role: tensor for role, tensor in zip(roles, tensors, strict=False) if role}
        if has_statistics:
            given["running"] = [t for t in tensors[len(roles) :] if t is not None]
        return function(**given, **others)  # type: ignore[no-any-return]

    epilogue = {name: step.kwargs[name] for name in _EPILOGUE if name in step.kwargs}
    return Template(args._replace(**epilogue), dtype, stock)


def _split_off_activation(step: Node) -> bool:
    """In training, where the backward pass would need what the step loses, or what the graph
    overwrites. A small product's backward pass is cheaper for the host that way too. Says whether
    it split the step."""
    given: dict[str, Any] = dict(step.kwargs)
    if not (given.get("activation") and value(step).requires_grad) or step.target is steps.gated:
        return False
    epilogue = {name: given.pop(name) for name in ("activation", "slope")}
    saved = rules.saved_for_activation(step, *epilogue.values())
    fuses = step.target in steps.NORMS or (
        fuses_in_training(*epilogue.values()) and _is_large(step)
    )
    if not fuses or (saved and is_written_after(saved, step)):
        plain = insert(step, step.target, like=step, **given)  # type: ignore[arg-type]
        step.target, step.args, step.kwargs = finish, (plain,), epilogue
        step.meta["is_inserted"] = True
    return step.target is finish


def _is_exposed(operand: Node, step: Node) -> bool:
    """Whether it may be overwritten before the step's backward pass."""
    return value(step).requires_grad and (is_callers(operand) or is_written_after(operand, step))


def _leaves_contiguous(step: Node) -> bool:
    user = only_user(step)
    is_restored = user is not None and user.target is layouts.in_order
    return is_restored and value(step).is_contiguous() and "residual" not in step.kwargs


def _last(step: Node, role: str) -> Any:
    operand: Any = step.kwargs.get(role)
    is_known = operand is None or operand.target in (steps.convolution, steps.norm)
    return operand if is_known else insert(step, calls.channels_last, operand, like=operand)


def _is_channels_first_on_stock(y: Tensor, x: Tensor, w: Tensor) -> bool:
    """Of a convolution. An output of one channel or one pixel has both layouts."""
    has_both = y.dim() > 3 and 1 in (y.shape[1], prod(y.shape[2:]))
    return y.is_contiguous() and not (has_both and any(map(suggests_channels_last, (x, w))))


def _give_stock_channels_last(conv: Node) -> None:
    """Stock gives channels-last if either operand has it. A copy of the caller's input would be
    saved beside the input itself, so then the filter is copied, unless it has one channel or
    tap."""
    x, w = (cast(Node, conv.kwargs[role]) for role in ("x", "weight"))
    _, channels, *taps = value(w).shape
    is_trained = value(w).requires_grad and value(conv).requires_grad
    if is_trained and _is_channels_first_on_stock(*map(value, (conv, x, w))):
        conv.update_kwarg("weight", insert(conv, calls.with_contiguous_gradient, w, like=w))
    is_saved_twice = value(conv).requires_grad and is_callers(x) and value(x).stride(1) != 1
    role = "weight" if is_saved_twice and channels > 1 and max(taps) > 1 else "x"
    conv.update_kwarg(role, _last(conv, role))


def _is_wholly_ours(conv: Node, args: ConvArgs) -> bool:
    """The core cannot serve a backward pass of ours that leaves one gradient to the vendor. Python
    would take longer over it than the fusion saves."""
    handle, args = handle_of(conv), args._replace(moments=False)
    wanted = [value(conv.kwargs[role]).requires_grad for role in ("x", "weight")]
    grad = stand_in(conv, args.x.dtype, True, "meta")
    backward = ConvGradArgs(grad, args.x, args.w, args.geometry, (*wanted, False), args.layout)
    return gains.is_ours(CONVOLUTION, args, handle) and (
        not (value(conv).requires_grad and any(wanted))
        or gains.is_ours(CONVOLUTION_BACKWARD, backward, handle)
    )


class _Lowering:
    """It goes from the last node to the first, so a step's operands are still steps."""

    def __init__(self, loose: Collection[Node]) -> None:
        self._loose, self.fired = loose, Counter[str]()
        self._moments: dict[Node, Node] = {}  # by convolution: the norm that takes them

    def _conv_args(self, step: Node) -> ConvArgs:
        given: dict[str, Any] = dict(step.kwargs)
        dtype, is_table = given["dtype"], given["bias"] and value(given["bias"]).dim() == 2
        x, residual = (stand_in(given.get(key), dtype, True, "meta") for key in ("x", "residual"))
        w = stand_in(given["weight"], dtype, False, "meta")
        bias = stand_in(given["bias"], None if is_table else dtype, False, "meta")
        layout = CONTIGUOUS if _leaves_contiguous(step) and not is_table else MAPS_LAST
        args = ConvArgs(x, w, bias, Geometry(*given["geometry"]), layout, residual)
        return args._replace(**{name: given[name] for name in _EPILOGUE if name in given})

    def convolution(self, step: Node) -> None:
        given: dict[str, Any] = dict(step.kwargs)
        args, x = self._conv_args(step), given["x"]
        if given.get("folded") and value(x).dtype == given["dtype"] and _is_exposed(x, step):
            step.update_kwarg("x", x := insert(step, torch.clone, x, like=x))
        if not _is_wholly_ours(step, args):
            _give_stock_channels_last(step)
            return
        norm = self._moments.get(step)
        args = args._replace(x=_NONE, w=_NONE, bias=None, residual=None)
        if norm is not None:
            args = args._replace(moments=True, norm_groups=norm.args[-1].args.norm.groups)  # type: ignore[union-attr]
        template = _template(step, args, given["dtype"], "x", "weight", "bias", "residual")
        tensors = (x, given["weight"], given["bias"], _last(step, "residual"))
        results = insert(step, calls.convolution, *tensors, template)
        for index in (1, 2) if norm else ():
            norm.update_arg(5 + index, insert(step, operator.getitem, results, index))  # type: ignore[union-attr]
        become(step, operator.getitem, results, 0)

    def _takes_moments(self, step: Node) -> bool:
        conv: Any = step.kwargs["x"]
        if (
            step.target is not steps.norm
            or conv.target is not steps.convolution
            or conv in self._moments
        ):
            return False
        if value(conv).dtype != step.kwargs["dtype"] or is_written_after(conv, conv):
            return False
        args = self._conv_args(conv)._replace(moments=True, norm_groups=step.kwargs["groups"])  # type: ignore[arg-type]
        return gains.moments_pay(args, handle_of(conv)) and _is_wholly_ours(conv, args)

    def norm(self, step: Node) -> None:
        given: dict[str, Any] = dict(step.kwargs)
        x, residual = given["x"], given.get("residual")
        dtype = given.get("dtype", value(step).dtype)
        if step.target is steps.rms_norm:
            dim = given["dim"]
            kind = Norm(
                KEPT if dim == 1 else CONTIGUOUS,
                sizes=(value(x).shape[dim],),
                first=dim,
                centred=False,
            )
        else:
            layout = (
                CONTIGUOUS if _leaves_contiguous(step) and x not in self._loose else CHANNELS_LAST
            )
            kind = Norm(layout, given.get("groups"), frozen=step.target is steps.frozen_norm)
        args = NormArgs(
            _NONE, None, None, kind, float(given["eps"]), momentum=float(given.get("momentum", 0))
        )
        stock_copies = kind.sizes or (
            kind.groups and (dtype != value(x).dtype or not value(x).is_contiguous())
        )
        args = args._replace(
            saves_copy=bool(stock_copies) and dtype == value(x).dtype and _is_exposed(x, step)
        )
        if residual and shows_its_slope(given.get("activation"), given.get("slope", LEAKY_SLOPE)):
            args = args._replace(saves_output=True)
        if self._takes_moments(step):
            self._moments[x] = step
            self.fired["statistics"] += 1
        if kind.layout == CHANNELS_LAST:
            x, residual = _last(step, "x"), _last(step, "residual")
        roles = ("x", "weight", "" if kind.sizes else "bias", "residual")  # RMS has no bias
        template = _template(step, args, dtype, *roles)
        mean, variance = given.get("running") or (None, None)
        tensors = (x, given["weight"], given.get("bias"), residual, mean, variance, None, None)
        become(step, calls.norm, *tensors, template)

    def linear(self, step: Node) -> None:
        given: dict[str, Any] = dict(step.kwargs)
        roles, dtype = ("x", "weight", "bias", "residual"), value(step).dtype
        tensors = [given.get(role) for role in roles]
        epilogue = {name: given[name] for name in _EPILOGUE if name in given}
        args = LinearArgs(*[stand_in(t, dtype, False, "meta") for t in tensors])._replace(
            **epilogue
        )
        if not epilogue:
            become(step, torch.nn.functional.linear, *tensors[:3])
        elif (
            value(given["weight"]).dim() == 2
            and (_is_large(step) or not value(step).requires_grad)
            and gains.is_ours(LINEAR, args, handle_of(step))
        ):
            become(
                step,
                calls.linear,
                *tensors,
                _template(step, LinearArgs(_NONE, _NONE), dtype, *roles),
            )

    def gated(self, step: Node) -> None:
        given: dict[str, Any] = dict(step.kwargs)
        if _is_large(step) and not (value(step).requires_grad and _is_exposed(given["gate"], step)):
            template = _template(
                step, GatedArgs(_NONE, _NONE, "", 0), value(step).dtype, "x", "gate"
            )
            become(step, calls.gated, given["x"], given["gate"], template)

    def pool(self, step: Node) -> None:
        given: dict[str, Any] = dict(step.kwargs)
        rank = value(step).dim() - 2
        args = PoolArgs(
            _NONE, rank, given["maximum"], Window(*given["window"]), given["output_size"]
        )
        become(step, calls.pool, given["x"], _template(step, args, value(step).dtype, "x"))

    def interpolate(self, step: Node) -> None:
        given: dict[str, Any] = dict(step.kwargs)
        sizes, scales = _sizes_and_scales(step, given["scale_factor"])
        args = InterpolateArgs(_NONE, given["mode"], sizes, given["align_corners"], scales)
        become(step, calls.interpolate, given["x"], _template(step, args, given["dtype"], "x"))

    def _restore(self, node: Node) -> None:
        """A `clone` just before it is the same copy. The stride of a dimension of size 1 may
        follow from no order, and yet decides the layouts that stock gives to later results."""
        (x,), order, stock = node.all_input_nodes, cast("list[int]", node.args[1]), value(node)
        is_clone = called(x) == "clone" and len(x.args) == 1 and not x.kwargs and x.next is node
        source, strides = x.args[0] if is_clone else x, calls.strides_in_order(stock.shape, order)
        sizes = zip(stock.shape, strides, stock.stride(), strict=True)
        if strides != stock.stride() and all(n == 1 or ours == theirs for n, ours, theirs in sizes):
            become(node, calls.with_strides, source, stock.stride(), is_clone)
        else:
            become(node, calls.in_order, source, tuple(order), is_clone)
        if is_clone:
            node.graph.erase_node(x)

    def other(self, node: Node) -> None:
        """Keeps channels-last through the calls in which stock may lose it."""
        name, (x, *rest) = called(node), node.args or (None,)
        if name == "view" and layouts.is_view(node) and not is_written_after(node, node):
            node.target = "reshape"  # a fake tensor's strides may be amiss
        elif node.target is layouts.in_order:
            self._restore(node)
        elif (
            node not in self._loose
            or not fakes.is_plain(value(node))
            or not 3 <= value(node).dim() <= 5
        ):
            return
        elif averages.is_trained_mean_of_maps(node) and x in self._loose:
            become(node, averages.mean_of_maps, x)
        elif name == "cat" and (given := read_as(lambda tensors, dim=0: (tensors, dim), node)):
            if all(value(t).dim() == value(node).dim() for t in given[0]):
                become(node, calls.cat, *given)
        elif isinstance(x, Node) and (found := read_as(_REMAPS.get(name, lambda: None), node)):
            stock = functools.partial(_with_input, node.target, rest, dict(node.kwargs))
            function, args = found(node)
            become(node, function, x, Template(args, value(node).dtype, stock))


def _with_input(function: Any, args: Sequence[Any], kwargs: dict[str, Any], x: Tensor) -> Tensor:
    return function(x, *args, **kwargs)  # type: ignore[no-any-return]


def _sizes_and_scales(node: Node, factor: Any) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """With a factor, the sizes follow the input's."""
    sizes = tuple(value(node).shape[2:])
    if factor is None:
        return sizes, (0.0,) * len(sizes)
    return (), tuple(map(float, factor if isinstance(factor, Sequence) else [factor] * len(sizes)))


def _pad(input: Node, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    args = PadArgs(_NONE, tuple(pad), mode, value or 0.0)
    return mode in PADDINGS and not isinstance(value, Node) and (lambda node: (calls.pad, args))


def _nearest(
    input: Node, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **others: Any
) -> Any:
    def found(node: Node) -> Any:
        return calls.upsample, UpsampleArgs(
            _NONE, *_sizes_and_scales(node, scale_factor), mode != "nearest"
        )

    return mode in ("nearest", "nearest-exact") and not any(others.values()) and found


_REMAPS: dict[str, Callable[..., Any]] = {"pad": _pad, "interpolate": _nearest}


def _watched(graph: Graph, parameters: Collection[Node]) -> set[Node]:
    """The values, beside the outputs, whose gradients the caller can see. A filter's has the right
    layout already, unlike that of a parameter which is normalised, as in weight standardisation.
    `parameters` includes the module's buffers, such as a pruning mask."""
    watched, of_parameters = set[Node](), set(parameters)
    for node in graph.nodes:
        is_input = node.op == "placeholder" and node not in parameters and value(node).requires_grad
        if is_input or not watched.isdisjoint(node.all_input_nodes):
            watched.add(node)
        elif node.all_input_nodes and of_parameters.issuperset(node.all_input_nodes):
            of_parameters.add(node)
    operands = [step.kwargs.get(role) for step in graph.nodes for role in ("x", "residual")]
    taken = {node for node in operands if isinstance(node, Node) and node in of_parameters}
    return watched | taken


def lower(graph: Graph, parameters: Collection[Node]) -> Counter[str]:
    """In place. Gives the change in how often each rule has fired: some need a step's plan, and an
    activation that is split off again counts as minus one."""
    split = sum(map(_split_off_activation, list(graph.nodes)))
    watched, output = _watched(graph, parameters), graph.output_node()
    lowering = _Lowering(
        layouts.restore_strides(graph, lambda node: node in watched or output in node.users)
    )
    for node in list(graph.nodes)[::-1]:
        if node._erased:
            continue
        if node.target in steps.NORMS:
            lowering.norm(node)
        elif node.target in steps.ALL:
            getattr(lowering, node.target.__name__)(node)
        else:
            lowering.other(node)
    fired = lowering.fired + merging.merge(graph)
    fired[rules.activation.__name__] -= split
    return fired


def gains_time(graph: Graph, is_one_plain_step: bool) -> bool:
    """Of a lowered graph. One that leaves its steps to stock, or has a few small ones, does not.
    Nor does one whose steps are lost among other calls, all of which need guards. A single step
    with nothing fused into it is served by a hook too, and with no change of layout."""
    convolutions = (steps.convolution, calls.convolution, joint_backward.norm_and_convolution)
    count = sum(node.target in convolutions for node in graph.nodes)
    ours = [node for node in graph.nodes if node.target in (calls.norm, calls.linear, calls.gated)]
    if choice_for("norm").backend == "triton":
        return True
    if is_one_plain_step and settings.active is not None:
        return False
    has_large = any(_is_large(node, _LONE_CALL_FACTOR) for node in ours)
    is_enough = count > 0 or len(ours) >= _MIN_SMALL_CALLS or has_large
    return is_enough and len(graph.nodes) <= _MAX_NODES_A_STEP * (count + len(ours))
