"""The rules that fuse a step with its neighbours. Each takes a step, and says whether it fired."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from stridewise.fusion import fakes, filters, steps, written_out
from stridewise.fusion.nodes import (
    activation_of,
    called,
    follows,
    insert,
    is_callers,
    overwritten,
    read_as,
    replace,
    value,
)
from stridewise.ops.common.activations import shows_its_slope
from stridewise.ops.conv.geometry import Geometry

_PIECE_CHANNELS = 8  # each piece of a `cat` must be whole vectors


def _next(step: Node) -> Node | None:
    """The one node that uses a step, if the two can become one."""
    user = next(iter(step.users), None)
    if user is None or not fakes.is_plain(value(user)):
        return None
    updates = step.target is steps.norm and bool(step.kwargs.get("running"))
    if not follows(step, user, writes=updates):
        return None
    return user if value(user).dtype == value(step).dtype else None


def _absorb(step: Node, user: Node, **changes: Any) -> bool:
    replace(user, step.target, {**step.kwargs, **changes})  # type: ignore[arg-type]
    step.graph.erase_node(step)
    return True


def _geometry(conv: Node) -> Geometry:
    fields: Any = conv.kwargs["geometry"]
    return Geometry(*fields)


def _bypass(conv: Node, geometry: Geometry, **changes: Any) -> bool:
    source: Any = conv.kwargs["x"]
    conv.kwargs = {**conv.kwargs, **changes, "geometry": tuple(geometry), "folded": True}
    conv.graph.erase_node(source)
    return True


def _source(conv: Node, name: str, reader: Callable[..., Any]) -> tuple[Any, Geometry] | None:
    """What `reader` makes of the node that gives a plain convolution its input."""
    source: Any = conv.kwargs["x"]
    geometry = _geometry(conv)
    if geometry.transposed or called(source) != name or not follows(source, conv):
        return None
    found = read_as(reader, source)
    if not (found and fakes.is_plain(value(found[0]))):
        return None
    return None if value(conv).requires_grad and is_callers(found[0]) else (found, geometry)


def _zeros(input: Node, pad: Any, mode: Any = "constant", value: Any = None) -> Any:
    plain = mode == "constant" and value in (None, 0) and isinstance(pad, tuple | list)
    return plain and all(type(n) is int and n >= 0 for n in pad) and (input, pad)


def padding(conv: Node) -> bool:
    """Zero padding becomes the convolution's own."""
    if not (found := _source(conv, "pad", _zeros)):
        return False
    (x, sides), geometry = found
    rank = len(geometry.stride)
    if any(sides[2 * rank :]) or 0 in fakes.hints(value(x).shape):
        return False
    sides = [*sides, *[0] * 2 * rank][: 2 * rank][::-1]  # they were listed from the last axis
    before = tuple(map(sum, zip(geometry.padding, sides[1::2], strict=True)))
    after = tuple(
        map(sum, zip(geometry.padding_after or geometry.padding, sides[::2], strict=True))
    )
    geometry = geometry._replace(padding=before, padding_after=None if before == after else after)
    return _bypass(conv, geometry, x=x)


def _nearest(
    input: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: Any = "nearest",
    *others: Any,
    **more: Any,
) -> Any:
    factors = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor]
    whole = all(factor in (None, 1, 2) for factor in factors)
    return whole and mode in ("nearest", "nearest-exact") and (input,)


def upsampling(conv: Node) -> bool:
    """A convolution of a doubled image is a transposed convolution of the image itself, whose
    filter is one longer. Each result then sums 2 x 2 products of a 3 x 3 filter's nine."""
    if not (found := _source(conv, "interpolate", _nearest)):
        return False
    (x,), geometry = found
    weight, factors = conv.kwargs["weight"], _factors(value(x).shape, value(conv.kwargs["x"]).shape)
    taps = value(weight).shape[2:]
    sides = [
        tuple([k - 1 - p for k, p in zip(taps, side, strict=True)])
        for side in (geometry.padding, geometry.padding_after or geometry.padding)
    ]
    if 0 in factors or max(*geometry.stride, *geometry.dilation) > 1 or min(map(min, sides)) < 0:
        return False
    after = None if sides[0] == sides[1] else sides[1]
    geometry = geometry._replace(
        stride=factors, padding=sides[0], padding_after=after, transposed=True
    )
    weight = insert(conv, filters.over_copies, weight, factors, geometry.groups)
    return _bypass(conv, geometry, x=x, weight=weight)


def _factors(small: Sequence[Any], large: Sequence[Any]) -> tuple[int, ...]:
    """For each axis 1 or 2, or else 0."""
    return tuple(
        next((f for f in (1, 2) if fakes.same_sizes([f * n], [m])), 0)
        for n, m in zip(small[2:], large[2:], strict=True)
    )


def _has_table(conv: Node) -> bool:
    return (bias := value(conv.kwargs["bias"])) is not None and bias.dim() == 2


def batch_norm(conv: Node) -> bool:
    """In inference, a batch norm becomes the scale and the bias of the epilogue."""
    norm: Any = _next(conv)
    if norm is None or norm.target is not steps.frozen_norm or value(norm).requires_grad:
        return False
    if norm.kwargs["x"] is not conv or _has_table(conv):
        return False
    affine = (norm.kwargs["weight"], norm.kwargs["bias"], norm.kwargs["eps"])
    table = insert(
        norm, filters.shift_and_scale, conv.kwargs["bias"], *norm.kwargs["running"], *affine
    )
    return _absorb(conv, norm, bias=table)


def residual(step: Node) -> bool:
    """An addition of a tensor like the result."""
    add = _next(step)
    if add is None or called(add) != "add":
        return False
    lost = overwritten(add)  # nobody misses a step's result that only the addition reads
    if lost and not (lost.target in steps.WITH_EPILOGUE and len(lost.users) == 1):
        return False
    if "residual" in step.kwargs:
        return False
    if value(add).requires_grad and not value(step).requires_grad and lost:
        return False  # under `no_grad`, the tensor that is written to keeps its history
    if not (operands := read_as(lambda input, other, *, alpha=1: (input, other, alpha), add)):
        return False
    first, second, alpha = operands
    other = second if first is step else first
    if not fakes.is_plain(value(other)) or isinstance(alpha, Node):
        return False
    if other is first and alpha != 1:  # it would scale the step's result
        return False
    ours, theirs = value(step), value(other)
    if (theirs.dtype, theirs.device) != (ours.dtype, ours.device):
        return False
    if not fakes.same_sizes(theirs.shape, ours.shape):
        return False
    return _absorb(step, add, residual=other, alpha=float(alpha))


def concatenation(conv: Node) -> bool:
    """A convolution of two tensors that are joined along their channels reads each in place. The
    first one's share of the sums is the residual of the second's."""
    given: dict[str, Any] = dict(conv.kwargs)
    joined, geometry = given["x"], _geometry(conv)
    if called(joined) != "cat" or not follows(joined, conv) or _has_table(conv):
        return False
    pieces = read_as(lambda tensors, dim=0: dim == 1 and tensors, joined)
    if not isinstance(pieces, tuple | list) or len(pieces) != 2:
        return False
    if not all(fakes.is_plain(value(x)) and value(x).dim() == value(joined).dim() for x in pieces):
        return False
    first, second = counts = [value(x).shape[1] for x in pieces]
    if not all(type(n) is int and n and n % _PIECE_CHANNELS == 0 for n in counts):
        return False
    # Writing and reading that share must move less than the `cat` does.
    if geometry.transposed or geometry.groups > 1 or value(conv).shape[1] >= first + second:
        return False
    if value(conv).requires_grad and any(map(is_callers, pieces)):
        return False
    weight, given["folded"] = given["weight"], True
    leading = insert(conv, filters.input_channels, weight, 0, first)
    with conv.graph.inserting_before(conv):
        share = given | {"x": pieces[0], "weight": leading, "bias": None}
        partial = conv.graph.call_function(steps.convolution, (), share)
    partial.meta["example_value"] = fakes.on_fakes(torch.clone, value(conv))
    trailing = insert(conv, filters.input_channels, weight, first, second)
    conv.kwargs = given | {"x": pieces[1], "weight": trailing, "residual": partial, "alpha": 1.0}
    conv.graph.erase_node(joined)
    return True


def saved_for_activation(step: Node, name: str, slope: float) -> Node | None:
    """What a step saves for this activation's derivative that stock may not. That is the step
    itself if it saves its result, as stock's ReLU and sigmoid do too."""
    residual: Any = step.kwargs.get("residual")
    if step.target in steps.NORMS and not (residual and shows_its_slope(name, slope)):
        return residual  # type: ignore[no-any-return]
    return step if name == "leaky_relu" else None


def activation(step: Node) -> bool:
    if (user := _next(step)) is None or (found := activation_of(user)) is None:
        return False
    saved = saved_for_activation(step, *found)
    if saved and value(user).requires_grad and is_callers(user if saved is step else saved):
        return False
    return _absorb(step, user, activation=found[0], slope=found[1])


def rounding(norm: Node) -> bool:
    """Autocast widens a group norm, only for the next convolution to round its result again."""
    narrow, users = value(norm.kwargs["x"]).dtype, list(norm.users)
    if narrow == norm.kwargs["dtype"] or "residual" in norm.kwargs or len(users) != 1:
        return False
    if users[0].target is not steps.convolution or users[0].kwargs["dtype"] != narrow:
        return False
    norm.update_kwarg("dtype", narrow)
    return True


Rule = Callable[[Node], bool]

# In the order in which they are tried, with the steps that each takes, or None for any call.
RULES: dict[Rule, Collection[Callable[..., object]] | None] = {
    written_out.no_op: None,
    written_out.widened_upsampling: None,
    written_out.swish: None,
    written_out.gate: None,
    written_out.rms_norm: None,
    padding: [steps.convolution],
    upsampling: [steps.convolution],
    written_out.scale_and_shift: [steps.convolution],
    batch_norm: [steps.convolution],
    residual: steps.WITH_EPILOGUE,
    concatenation: [steps.convolution],
    activation: steps.WITH_EPILOGUE,
    rounding: [steps.norm],
}


def fuse(graph: Graph, without: Collection[Rule] = ()) -> Counter[str]:
    """Of a graph whose steps have been found. Says how often each rule fired."""
    fired: Counter[str] = Counter()
    for rule, targets in RULES.items():
        for node in [] if rule in without else list(graph.nodes):
            if not node._erased and (targets is None or node.target in targets):
                fired[rule.__name__] += rule(node)
    del fired[written_out.no_op.__name__]  # it only clears the way
    return +fired
