"""The rules that recognise what a program has written out in elementary ops.

Each takes a call, and says whether it fired. It puts its work in the place of the last call that it
replaces, so nothing in between may write to a tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from math import isclose, sqrt
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from stridewise.fusion import fakes, filters, steps
from stridewise.fusion.nodes import (
    CASTS,
    activation_of,
    called,
    erase_unused,
    insert,
    is_callers,
    is_undisturbed,
    is_written_after,
    may_write,
    only_user,
    overwritten,
    read_as,
    replace,
    value,
)
from stridewise.fusion.reading import may_be_ours

_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d"}
_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "div": 1, "truediv": 1}
# `normalize` clamps a norm, where an RMS norm adds to a square. Up to its default, that tells only
# on vectors whose length is about that small.
_MAX_CLAMP = 1e-12


def _pair(node: object, *names: str) -> tuple[Any, ...]:
    """The two operands of one of these plain binary calls, or else nothing."""
    fits = isinstance(node, Node) and called(node) in names and not may_write(node)
    return node.args if fits and len(node.args) == 2 and not node.kwargs else ()  # type: ignore[attr-defined]


def _other(node: object, name: str, operand: Node) -> Any:
    """What a commutative call joins to the operand, or else None."""
    pair = _pair(node, name)
    return pair[pair[0] is operand] if any(each is operand for each in pair) else None


def _cast_from(node: Any) -> Any:
    """The operand of a call that changes nothing but the floating-point dtype, or else None."""
    if called(node) not in CASTS or node.kwargs.keys() - {"dtype"}:
        return None
    new, old = value(node), value(node.args[0])
    floats = fakes.is_plain(new) and new.is_floating_point() and old.is_floating_point()
    return node.args[0] if floats and new.device == old.device else None


def _before_widening(node: Any) -> Any:
    source = _cast_from(node)
    return source if source and value(node).dtype == torch.float32 else node


def _is_fresh(node: Node) -> bool:
    """Whether its memory is its own."""
    others = [value(operand) for operand in node.all_input_nodes]
    return node.op.startswith("call") and not any(
        fakes.shares_memory(value(node), t) for t in others
    )


def _is_whole(node: Node) -> bool:
    """Whether it is no slice or transposition, which may be contiguous at some sizes alone."""
    is_reshaped = called(node) in ("view", "reshape", "flatten")
    source = node.all_input_nodes[0] if is_reshaped else overwritten(node)
    return _is_whole(source) if source else node.op == "placeholder" or _is_fresh(node)


def _drops_nothing(input: Node, p: object = 0.5, training: object = True) -> bool:
    return training is False or (not isinstance(p, Node) and p == 0)


def no_op(node: Node) -> bool:
    """A call that gives its operand back, or a copy of one that nobody else sees."""
    name, x = called(node), next(iter(node.args), None)
    if not (isinstance(x, Node) and fakes.is_plain(value(x)) and fakes.is_plain(value(node))):
        return False
    if name in _DROPOUTS:
        is_same = read_as(_drops_nothing, node)
    elif name in _IDENTITIES and (pair := _pair(node, name)):
        is_neutral = type(pair[1]) in (int, float) and pair[1] == _IDENTITIES[name]
        is_alike = value(node).dtype == value(x).dtype
        is_alike &= value(node).requires_grad == value(x).requires_grad
        is_same = is_neutral and is_alike and only_user(x) is node and _is_fresh(x)
        if is_same and value(x).requires_grad:  # the copy may protect what a backward pass needs
            is_same = not (is_callers(node) or is_written_after(node, node))
    else:
        is_same = value(node) is value(x)
        is_same = is_same and (name in CASTS or (name == "contiguous" and _is_whole(x)))
    if is_same:
        node.replace_all_uses_with(x)
        node.graph.erase_node(node)
    return bool(is_same)


def _stand_in_for(last: Node, function: Callable[..., Any], **arguments: Any) -> bool:
    operands = last.all_input_nodes
    replace(last, function, arguments)
    erase_unused(*operands)
    return True


def widened_upsampling(node: Node) -> bool:
    """Nearest upsampling only moves values, so it needs no casts to fp32 and back."""
    if called(node) != "interpolate" or node.kwargs.get("mode") not in ("nearest", "nearest-exact"):
        return False
    wide: Any = next(iter(node.args), None)
    x, back = _before_widening(wide), only_user(node)
    if x is wide or back is None or _cast_from(back) is not node or only_user(wide) is not node:
        return False
    if value(back).dtype != value(x).dtype or not is_undisturbed(wide, back):
        return False
    if value(back).requires_grad or torch.is_autocast_enabled(value(x).device.type):
        return False  # stock's 16-bit gradient is less accurate, and autocast may widen it again
    node.update_arg(0, x)
    node.meta = dict(back.meta)
    back.replace_all_uses_with(node)
    erase_unused(back, wide)
    return True


def swish(node: Node) -> bool:
    """x * sigmoid(x) is a SiLU."""
    product = only_user(node) if called(node) == "sigmoid" and not may_write(node) else None
    if product is None or len(node.args) != 1 or not is_undisturbed(node, product):
        return False
    x = node.args[0]
    if _other(product, "mul", node) is not x or value(product).dtype != value(x).dtype:
        return False
    return _stand_in_for(product, F.silu, input=x)


def gate(node: Node) -> bool:
    """The product of an activation with a tensor of its shape, as in GEGLU and SwiGLU."""
    found, product = activation_of(node), only_user(node)
    if not (found and product and node.args) or may_write(node):
        return False
    x, given = _other(product, "mul", node), node.args[0]
    if not (isinstance(x, Node) and x is not node and may_be_ours(product, "pointwise")):
        return False
    kinds = [value(each) for each in (x, given, product)]
    if not all(fakes.is_plain(t) and t.dtype == kinds[2].dtype for t in kinds):
        return False
    if not (fakes.same_sizes(kinds[0].shape, kinds[1].shape) and is_undisturbed(node, product)):
        return False
    return _stand_in_for(product, steps.gated, x=x, gate=given, activation=found[0], slope=found[1])


class _Normalised(NamedTuple):
    """`last` has the value of an RMS norm of `x`, times the factor."""

    last: Node
    x: Node
    dim: int
    eps: float
    factor: float = 1.0


def _one_dim(x: Node, dim: Any) -> int | None:
    dim = dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim
    fits = type(dim) is int and fakes.is_plain(value(x)) and type(value(x).shape[dim]) is int
    return dim % value(x).dim() if fits else None


def _by_normalize(node: Node) -> _Normalised | None:
    given = read_as(lambda input, p=2, dim=1, eps=1e-12, out=None: (input, p, dim, eps), node)
    if not given or given[1] != 2 or isinstance(given[3], Node) or not 0 < given[3] <= _MAX_CLAMP:
        return None
    if (dim := _one_dim(x := _before_widening(given[0]), given[2])) is None:
        return None
    count = value(x).shape[dim]
    return _Normalised(node, x, dim, given[3] ** 2 / count, 1 / sqrt(count))


def _squared(node: Any) -> Any:
    if called(node) == "square" and not may_write(node):
        return next(iter(node.args), None)
    base, exponent = _pair(node, "pow", "mul") or (None, None)
    return base if (exponent is base if called(node) == "mul" else exponent == 2) else None


def _by_root(root: Node) -> _Normalised | None:
    """x * rsqrt(mean(x ** 2) + eps), or the same with a division."""
    mean, eps = _pair(total := next(iter(root.args), None), "add") or (None, None)
    if called(mean) != "mean" or type(eps) is not float or eps <= 0 or may_write(root):
        return None
    given = read_as(lambda input, dim, keepdim=False: keepdim is True and (input, dim), mean)
    if not (given and (wide := _squared(given[0])) and (last := only_user(root))):
        return None
    if called(root) == "rsqrt":
        scaled = _other(last, "mul", root)
    else:
        pair = _pair(last, "div", "truediv")
        scaled = pair[0] if pair and pair[1] is root else None
    x = _before_widening(wide)
    if _before_widening(scaled) is not x or not all(map(only_user, (given[0], mean, total))):
        return None
    dim = _one_dim(x, given[1])
    return None if dim is None else _Normalised(last, x, dim, eps)


def _is_along(weight: object, x: torch.Tensor, dim: int) -> bool:
    """Whether it has a value for each index of that dimension alone."""
    if not (fakes.is_plain(given := value(weight)) and given.device == x.device):
        return False
    wanted = [n if i == dim else 1 for i, n in enumerate(x.shape)]
    return fakes.same_sizes([*[1] * (x.dim() - given.dim()), *given.shape], wanted)


def rms_norm(node: Node) -> bool:
    """With the casts, the constant factors and the one weight that follow it."""
    name = called(node)
    if name not in ("normalize", "rsqrt", "sqrt"):
        return False
    if not (found := (_by_normalize if name == "normalize" else _by_root)(node)):
        return False
    (last, x, dim, eps, factor), weight = found, None
    while user := only_user(last):
        other = _other(user, "mul", last)
        if type(other) in (int, float):
            factor *= other
        elif weight is None and _is_along(other, value(x), dim):
            weight = other
        elif _cast_from(user) is not last:
            break
        last = user
    dtype, is_unit = value(last).dtype, isclose(factor, 1)
    if dtype not in (value(x).dtype, torch.float32) or not (is_unit or weight):
        return False
    if not (may_be_ours(last, "norm") and is_undisturbed(min(x.users), last)):
        return False
    if weight is not None and value(weight).dim() != 1:
        weight = insert(last, torch.flatten, weight)
    if not is_unit:
        weight = insert(last, filters.scaled, weight, factor)
    return _stand_in_for(last, steps.rms_norm, x=x, weight=weight, dim=dim, eps=eps, dtype=dtype)


def scale_and_shift(conv: Node) -> bool:
    """In inference, a frozen batch norm as detection models write it becomes the epilogue's."""
    product = only_user(conv) if conv.target is steps.convolution else None
    if product is None or (total := only_user(product)) is None:
        return False
    scale, shift, y = _other(product, "mul", conv), _other(total, "add", product), value(conv)
    if not all(_is_along(each, y, 1) for each in (scale, shift)) or value(total).requires_grad:
        return False
    if value(total).dtype != y.dtype or not is_undisturbed(conv, total):
        return False
    table = insert(total, filters.table_of, conv.kwargs["bias"], scale, shift)
    return _stand_in_for(total, steps.convolution, **{**conv.kwargs, "bias": table})
