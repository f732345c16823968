"""The padding and upsampling ops that we take over, below autograd and with stock's strides."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

from torch import Tensor

from stridewise.eager.registry import override_backend
from stridewise.ops.layout import prepare
from stridewise.runtime import settings
from stridewise.runtime.dispatch import tracing
from stridewise.runtime.dispatch.calls import run
from stridewise.runtime.settings import choice_here

Stock = Callable[..., Any]
Ints = Sequence[int]
Described = tuple[Any, ...]  # a function of `prepare`, and its arguments between tensor and `keep`

EDGES = {"reflect": "reflection", "replicate": "replication"}
NEAREST = ("upsample_nearest", "_upsample_nearest_exact")


def constant(x: Tensor, pads: Ints, value: Any = 0) -> Described | str:
    if isinstance(value, complex):
        return "the value is complex"
    return prepare.constant_pad, pads, float(value).hex()


def _edge(reflects: bool, rank: int, x: Tensor, pads: Ints) -> Described:
    return prepare.edge_pad, reflects, rank, pads, None


def _edge_backward(
    reflects: bool, rank: int, grad: Tensor, x: Tensor, pads: Ints
) -> Described | str:
    if (grad.dtype, grad.device) != (x.dtype, x.device):
        return "the operands differ in dtype or device"
    return prepare.edge_pad, reflects, rank, pads, x.shape


def _nearest(exact: bool, rank: int, x: Tensor, sizes: Ints, *scales: Any) -> Described:
    return prepare.nearest, exact, sizes, (*scales, None, None, None)[:rank], None


def _nearest_backward(
    exact: bool, rank: int, grad: Tensor, sizes: Ints, shape: Ints, *scales: Any
) -> Described:
    return *_nearest(exact, rank, grad, sizes, *scales)[:-1], shape


def _kernel(op: str, describe: Callable[..., Described | str], stock: Stock) -> Stock:
    def kernel(x: Tensor, *args: Any) -> Any:
        if choice := choice_here("layout"):
            made: Any = describe(x, *args)
            if type(made) is not str:
                made = run(op, choice, made[0], (x,), (*made[1:], False))
            if type(made) is not str:
                return made[0]
            tracing.decline(op, "layout", made)
        return stock(x, *args)

    return kernel


def install(active: settings.Settings) -> None:
    def override(name: str, op: str, describe: Callable[..., Any], *fixed: Any) -> None:
        override_backend(name, functools.partial(_kernel, op, functools.partial(describe, *fixed)))

    override("constant_pad_nd", "constant_pad", constant)
    for rank, (suffix, edge, nearest) in product(
        (1, 2, 3), (("", _edge, _nearest), ("_backward", _edge_backward, _nearest_backward))
    ):
        for mode, name in EDGES.items():
            op = f"{name}_pad"
            override(f"{op}{rank}d{suffix}", op + suffix, edge, mode == "reflect", rank)
        for exact, name in enumerate(NEAREST):
            override(f"{name}{rank}d{suffix}", NEAREST[0] + suffix, nearest, bool(exact), rank)
