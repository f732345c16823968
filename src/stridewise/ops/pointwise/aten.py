"""The ATen entry points of elementwise ops. Only the native core hooks them, behind its gate."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from stridewise.core.errors import require
from stridewise.core.recipe import Number
from stridewise.core.tensors import is_channels_last, looks_channels_last, require_alike
from stridewise.ops.common.kept import backend_op_keeps
from stridewise.ops.common.layouts import plainly_last
from stridewise.ops.pointwise.operator import (
    CAT,
    ELEMENTWISE,
    ROLL,
    CatArgs,
    ElementwiseArgs,
    RollArgs,
)
from stridewise.runtime.dispatch import hooks
from stridewise.runtime.launch.plan import Arguments
from stridewise.runtime.native.core import Kind
from stridewise.runtime.settings import Settings

Reader = Callable[..., ElementwiseArgs]

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def _arithmetic(op: str, x: Tensor, y: Tensor, alpha: float = 1) -> ElementwiseArgs:
    require(alpha == 1 and alpha is not True, "how stock rounds a scaled sum depends on its build")
    return ElementwiseArgs([x, y], op)


def _unary(op: str, x: Tensor) -> ElementwiseArgs:
    return ElementwiseArgs([x], op)


def _gelu(x: Tensor, approximate: str) -> ElementwiseArgs:
    require(approximate in _GELUS, "the approximation is unknown")
    return _unary(_GELUS[approximate], x)


def _leaky_relu(x: Tensor, slope: Number) -> ElementwiseArgs:
    return ElementwiseArgs([x], "leaky_relu", slope=slope)


def _backward(op: str, grad: Tensor, x: Tensor) -> ElementwiseArgs:
    require_alike(grad, x)
    return ElementwiseArgs([x, grad], op, leads_with_last=op not in ("relu", "leaky_relu"))


def _relu_backward(grad: Tensor, x: Tensor, threshold: float) -> ElementwiseArgs:
    require(threshold == 0, "the threshold is not 0")
    return _backward("relu", grad, x)


def _gelu_backward(grad: Tensor, x: Tensor, approximate: str) -> ElementwiseArgs:
    return _backward(_gelu(x, approximate).op, grad, x)


def _leaky_relu_backward(grad: Tensor, x: Tensor, leak: float, is_result: bool) -> ElementwiseArgs:
    """The slope is no run-time scalar here, since its sign decides whether the call is valid."""
    require(not (is_result and leak < 0), "invalid arguments: the result has lost the input's sign")
    return _backward("leaky_relu", grad, x)._replace(slope=leak)


def _copy(target: Tensor, source: Tensor, non_blocking: bool) -> ElementwiseArgs:
    return ElementwiseArgs([source], "copy")


def _in_place(name: str, read: Reader) -> None:
    """The gate has made sure that the target shares no memory with another operand."""

    @functools.wraps(read)
    def in_place(target: Tensor, *rest: Any) -> ElementwiseArgs:
        return read(target, *rest)._replace(target=target)

    ELEMENTWISE.aten(
        name,
        op=name.partition(".")[0],
        gate=Kind.IF_STRIDED,
        after=lambda _, target, *rest: [target],
    )(in_place)


_FORWARD: dict[str, Reader] = {
    **{f"{op}.Tensor": partial(_arithmetic, op) for op in ("add", "sub", "mul", "div")},
    **{op: partial(_unary, op) for op in ("neg", "relu", "sigmoid", "silu", "hardswish")},
    "gelu": _gelu,
    "leaky_relu": _leaky_relu,
}
_BACKWARD: dict[str, Reader] = {
    **{f"{op}_backward": partial(_backward, op) for op in ("silu", "hardswish")},
    "threshold_backward": _relu_backward,
    "gelu_backward": _gelu_backward,
    "leaky_relu_backward": _leaky_relu_backward,
}
for name, read in (_FORWARD | _BACKWARD).items():
    op, dot, overload = name.partition(".")
    ELEMENTWISE.aten(name, op=op, gate=Kind.IF_STRIDED)(read)
    if name in _FORWARD:
        _in_place(f"{op}_{dot}{overload}", read)
_in_place("copy_", _copy)


def _unlisted(tensors: Sequence[Tensor], dim: int) -> Arguments:
    """The result is channels-last if PyTorch sees that every input is, and in a video's single
    frame it often does not. A last axis is left alone: `stack` makes complex numbers along it."""
    are_last = all(x.dim() > 3 and (dim + 1) % x.dim() and is_channels_last(x) for x in tensors)
    if are_last and not all(map(looks_channels_last, tensors)) and backend_op_keeps():
        tensors = [plainly_last(x) for x in tensors]
    return *tensors, dim


@CAT.aten("cat", gate=Kind.IF_LARGE, before=_unlisted)
def _cat(*given: Any) -> CatArgs:
    return CatArgs(given[:-1], given[-1])


ROLL.aten("roll", gate=Kind.IF_LARGE)(RollArgs)


def install(active: Settings, ours: bool) -> None:
    if ours:
        hooks.install(ELEMENTWISE, CAT, ROLL)
