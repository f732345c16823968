"""The rules for the forward and backward graphs that Inductor is handed.

Nothing in those writes in place, so here a second user or a mutation is no obstacle in itself.
Each rule takes a node, and says whether it fired.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress
from math import prod
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node, map_arg

from stridewise.compiler import inductor, operators, policy
from stridewise.compiler.custom_ops import CustomOp, SomeCustomOp, flattened
from stridewise.compiler.nodes import insert_late
from stridewise.core.view import dense_strides
from stridewise.fusion import fakes
from stridewise.fusion.nodes import value
from stridewise.ops.conv.into_norm import IntoNormArgs
from stridewise.runtime.dispatch.operator import A

_STOCK_BACKWARD = torch.ops.aten.convolution_backward.default


def _call(before: Node, op: CustomOp[A], args: A) -> list[Node]:
    """Inserts a call of an op that has several results, and gives those."""
    node = insert_late(before, op.target, *flattened(args))
    inductor.keep_strides(node)
    return [insert_late(before, operator.getitem, node, i) for i in range(len(value(node)))]


def _args_of(node: object, ops: Sequence[SomeCustomOp]) -> Any:
    """With nodes in place of tensors. None if the node calls none of these ops."""
    return next(filter(None, [op.args_of(node) for op in ops]), None)


def statistics(norm: Node) -> bool:
    """The convolution before a norm takes its result's moments, which saves the norm a pass."""
    given = _args_of(norm, operators.NORMS)
    if not (plain := given and operators.convolution.args_of(conv := given.x)):
        return False
    args = plain._replace(moments=True, norm_groups=given.norm.groups)
    if not policy.moments_pay(args):
        return False
    y, mean, variance = _call(conv, operators.convolution_with_moments, args)
    conv.replace_all_uses_with(y)
    conv.graph.erase_node(conv)
    inductor.set_arguments(norm, known_mean=mean, known_variance=variance)
    return True


def accumulation(add: Node) -> bool:
    """Where a convolution's input has another user, its gradient is added in the epilogue."""
    if add.target is not torch.ops.aten.add.Tensor or add.kwargs or len(add.all_input_nodes) != 2:
        return False
    total, addends = value(add), add.all_input_nodes
    if not all(fakes.is_plain(value(n)) and _alike(value(n), total) for n in addends):
        return False
    for ours, other in (addends[::-1], addends):
        backward = _first_result_of(ours)
        given = _args_of(backward, [operators.convolution_backward])
        if not (backward and given and given.wanted[0] and given.addend is None):
            continue
        # Only the input's shape is read, so the saved activation need not live this long.
        args = given._replace(x=other, wanted=[True, False, False], addend=other)
        firsts = [user for user in backward.users if _first_result_of(user)]
        if len(ours.users) == len(firsts) == 1 and policy.addend_pays(args):
            (fused,) = _call(add, operators.convolution_backward, args)
            add.replace_all_uses_with(fused)
            add.graph.erase_node(add)
            _drop(backward, given.wanted, 0)
            return True
    return False


def _alike(addend: Any, total: Any) -> bool:
    if total.dim() < 3 or not fakes.same_sizes(addend.shape, total.shape):
        return False
    last = fakes.same_sizes(total.stride(), dense_strides(total.shape, True))
    return last and addend.dtype == total.dtype and fakes.hints(addend.stride())[1] == 1


def _first_result_of(item: Node) -> Node | None:
    is_first = item.target is operator.getitem and item.args[1] == 0
    return item.all_input_nodes[0] if is_first else None


def norm_sums(norm: Node) -> bool:
    """The input gradient of the convolution after a batch norm, a residual and a ReLU applies the
    mask and takes the norm's sums. What it stores is then the residual's gradient too."""
    given = _args_of(norm, [operators.batch_norm_backward])
    if not (given and given.from_output and given.wanted[0] and given.alpha == 1):
        return False
    backward = _first_result_of(given.grad)
    conv = _args_of(backward, [operators.convolution_backward])
    if not (backward and conv and conv.wanted[0] and len(given.grad.users) == 1):
        return False
    slope = given.slope if given.activation == "leaky_relu" else 0.0
    args = IntoNormArgs(
        conv.grad,
        given.residual,
        conv.w,
        conv.geometry,
        conv.addend,
        given.x,
        given.mean,
        given.var_or_rstd,
        slope,
    )
    if sum(map(bool, map(_first_result_of, backward.users))) > 1 or not policy.norm_sums_pay(args):
        return False
    grad, sums = _call(norm, operators.convolution_backward_into_norm, args)
    plain = {"bias": None, "residual": None, "activation": None, "from_output": False}
    rest = given._replace(grad=grad, wanted=[*given.wanted[:3], False], known_sums=sums, **plain)
    results = [*_call(norm, operators.batch_norm_backward, rest), grad]
    for item in list(norm.users):
        item.replace_all_uses_with(results[cast(int, item.args[1])])
        norm.graph.erase_node(item)
    norm.graph.erase_node(norm)
    _drop(backward, conv.wanted, 0)
    return True


def cancelled_bias(backward: Node) -> bool:
    """A batch or instance norm takes each channel's mean away, and with it the bias before it.
    So that gradient is zero, and summing for it would give only rounding error."""
    given = _args_of(backward, [operators.convolution_backward])
    if not (given and given.wanted[2]):
        return False
    norm = _args_of(_first_result_of(given.grad), operators.NORMS_BACKWARD)
    if not (norm and norm.wanted[0]):
        return False
    if type(channels := value(given.grad).shape[1]) is not int or norm.norm.groups not in (
        None,
        channels,
    ):
        return False
    for item in [user for user in backward.users if user.args[1] == len(value(backward)) - 1]:
        fake = value(item)
        with item.graph.inserting_before(item):
            like = {"dtype": fake.dtype, "device": fake.device}
            zeros = item.graph.call_function(torch.ops.aten.full.default, ([channels], 0), like)
        zeros.meta["val"] = fake
        item.replace_all_uses_with(zeros)
    _drop(backward, given.wanted, 2)
    return True


def stocks_gradients(backward: Node) -> bool:
    """The gradients that the planner declines get a node of stock's. Our op would have to pass them
    on from Python, in every step."""
    given = _args_of(backward, [operators.convolution_backward])
    if not given or given.addend is not None or given.geometry.padding_after is not None:
        return False
    # For one pixel, cuDNN lays out a larger filter's gradient otherwise than its fake says.
    pixels, taps = (prod(fakes.hints(value(t).shape[2:])) for t in (given.x, given.w))
    if pixels == 1 < taps:
        return False
    wanted = list(given.wanted)
    arguments = (given.grad, given.x, given.w, None, *given.geometry.for_aten())

    def is_left(which: int) -> bool:
        alone = [i == which for i in range(3)]
        if not (wanted[which] and policy.is_left_to_stock(given._replace(wanted=alone))):
            return False
        theirs = fakes.on_fakes(_STOCK_BACKWARD, *map_arg(arguments, value), alone)[which]
        ours = value(backward)[sum(wanted[:which])]
        dims = [dim for dim, size in enumerate(fakes.hints(ours.shape)) if size > 1]
        return fakes.same_sizes(*[[t.stride(dim) for dim in dims] for t in (ours, theirs)])

    if not any(left := [is_left(0), is_left(1), False]):
        return False
    stock = insert_late(backward, _STOCK_BACKWARD, *arguments, left)
    for which in compress(range(3), left):
        gradient = insert_late(stock.next, operator.getitem, stock, which)
        for item in [user for user in backward.users if user.args[1] == sum(wanted[:which])]:
            item.replace_all_uses_with(gradient)
        _drop(backward, wanted, which)
        wanted[which] = False
    return True


def _drop(backward: Any, wanted: Sequence[bool], which: int) -> None:
    """Stops asking for one of a convolution's three gradients, which has no user left."""
    place = sum(wanted[:which])
    for item in list(backward.users):
        if item.args[1] == place:
            backward.graph.erase_node(item)
        elif item.args[1] > place:
            item.update_arg(1, item.args[1] - 1)
    if not backward.users:
        backward.graph.erase_node(backward)
        return
    backward.meta["val"] = [fake for i, fake in enumerate(value(backward)) if i != place]
    inductor.set_arguments(backward, wanted=[w and i != which for i, w in enumerate(wanted)])


RULES: list[Callable[[Node], bool]] = [
    statistics,
    accumulation,
    norm_sums,
    cancelled_bias,
    stocks_gradients,
]


def fuse(module: GraphModule) -> Counter[str]:
    """In place. Says how often each rule fired."""
    fired: Counter[str] = Counter()
    for rule in RULES:
        for node in list(module.graph.nodes):
            fired[rule.__name__] += node.op == "call_function" and rule(node)
    if fired := +fired:
        module.graph.lint()
        module.recompile()
    return fired
