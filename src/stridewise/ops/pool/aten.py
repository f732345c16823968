"""The ATen entry points of pooling. PyTorch runs 1-D pooling as 2-D."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.errors import Unsupported, require
from stridewise.core.tensors import is_channels_last, require_alike
from stridewise.ops.common.kept import backend_op_keeps, is_kept, run_kept
from stridewise.ops.common.layouts import suggests_channels_last
from stridewise.ops.pool.operator import NO_WINDOW, POOL, Ints, PoolArgs, Window, aten_name, name_of
from stridewise.ops.pool.padded_average import in_channels_first
from stridewise.runtime.dispatch import dispatcher, hooks, tracing
from stridewise.runtime.dispatch.operator import AtenKernel
from stridewise.runtime.settings import Settings, choice_here

Reader = Callable[..., PoolArgs]


def _stock_is_channels_last(x: Tensor, rank: int, maximum: bool, adaptive: bool) -> bool:
    """The layout of stock's output, and of its gradient, on a GPU."""
    if x.dim() == rank + 2:
        return (rank == 2 or (maximum and not adaptive)) and suggests_channels_last(x)
    # For a volume with no batch, stock's choice depends on the version.
    is_plain = rank < 3 or x.is_contiguous() or not maximum
    require(is_plain, "a volume with no batch dimension is not contiguous")
    return False


def _max(rank: int, x: Tensor, *window: Any) -> PoolArgs:
    last = _stock_is_channels_last(x, rank, True, False)
    return PoolArgs(x, rank, True, Window(*window), (), last, True)


def _average(rank: int, x: Tensor, size: Ints, stride: Ints, pads: Ints, *options: Any) -> PoolArgs:
    last = _stock_is_channels_last(x, rank, False, False)
    return PoolArgs(x, rank, False, Window(size, stride, pads, (1,), *options), (), last)


def _adaptive(maximum: bool, rank: int, x: Tensor, sizes: Ints) -> PoolArgs:
    last = _stock_is_channels_last(x, rank, maximum, True)
    return PoolArgs(x, rank, maximum, NO_WINDOW, sizes, last, maximum)


def _backward(forward: Reader, maximum: bool, adaptive: bool, rank: int) -> Reader:
    """ATen passes the gradient, the forward pass's arguments, and any indices. An adaptive op
    leaves out the output's size."""

    def read(grad: Tensor, x: Tensor, *rest: Any) -> PoolArgs:
        require_alike(grad, x)
        settings, indices = (rest[:-1], rest[-1]) if maximum else (rest, None)
        args = forward(rank, x, *([grad.shape[-rank:]] if adaptive else settings))
        return args._replace(x=grad, input_shape=x.shape, indices=indices, gives_indices=False)

    return read


def _keeping(read: Reader, input_position: int) -> Reader:
    """Keeps a channels-last input's layout, if the call's context says that it may."""

    def read_kept(*raw: Any, context: bool) -> PoolArgs:
        args, x = read(*raw), raw[input_position]
        keeps = context and x.dim() == 5 and is_channels_last(x)
        return args._replace(channels_last=True, at_any_size=True) if keeps else args

    return read_kept


def _with_contiguous_indices(stock: AtenKernel) -> AtenKernel:
    """On a GPU, stock's kernel ignores their strides, and ours may have kept channels-last."""

    def kernel(grad: Tensor, x: Tensor, indices: Tensor) -> Any:
        if not indices.is_contiguous():
            tracing.count_copy("stock's gradient of adaptive max pooling needs contiguous indices")
        return stock(grad, x, indices.contiguous())

    return kernel


_STOCK_ADAPTERS = {
    "avg_pool2d_backward": in_channels_first,
    "adaptive_max_pool3d_backward": _with_contiguous_indices,
}
# Stock loses channels-last in these ops, and they have no composite in which we could keep it.
_AUTOGRAD_NODES = {
    "avg_pool3d": "AvgPool3DBackward0",
    "adaptive_max_pool3d": "AdaptiveMaxPool3DBackward0",
}

for read, maximum, adaptive in (
    (_max, True, False),
    (_average, False, False),
    (partial(_adaptive, True), True, True),
    (partial(_adaptive, False), False, True),
):
    for rank in (2, 3):
        aten, op = aten_name(maximum, adaptive, rank), name_of(maximum, adaptive)
        forward: Reader = partial(read, rank)
        backward = _backward(read, maximum, adaptive, rank)
        keeps_forward = keeps_backward = None
        if node := _AUTOGRAD_NODES.get(aten):
            forward, backward = _keeping(forward, 0), _keeping(backward, 1)
            keeps_forward, keeps_backward = backend_op_keeps, partial(backend_op_keeps, node)
        POOL.aten(aten, op=op, context=keeps_forward)(forward)
        aten, op = f"{aten}_backward", f"{op}_backward"
        adapter = _STOCK_ADAPTERS.get(aten)
        POOL.aten(aten, op=op, context=keeps_backward, adapt_stock=adapter)(backward)


(AVG_POOL2D_BACKWARD,) = [entry for entry in POOL.entries if entry.aten == "avg_pool2d_backward"]


def _max_alone(rank: int, x: Tensor, *window: Any) -> Tensor | None:
    """Writes no indices unless a backward pass will read them."""
    lists: list[Any] = [tuple(value) if isinstance(value, list) else value for value in window]
    args, choice = PoolArgs(x, rank, True, Window(*lists)), choice_here("pool")
    if choice is None or x.dim() != rank + 2:
        return None
    last = suggests_channels_last(x.unsqueeze(-2) if rank == 1 else x)
    recording, backend_op = torch_api.is_recording(x), f"max_pool{max(rank, 2)}d_with_indices"
    if is_kept(x) and not last:
        return run_kept(POOL, args.op, backend_op, args._replace(gives_indices=recording))
    with contextlib.suppress(Unsupported):  # the backend op traces the call
        require(not recording, "stock's node saves the indices")
        return dispatcher.attempt(POOL, args.op, args._replace(channels_last=last), choice)[0]
    return None


def _kept_adaptive_average(x: Tensor, sizes: Ints) -> Tensor | None:
    """Stock takes a mean for a single output."""
    if not (is_kept(x) and x.dim() == 5 and set(sizes) != {1}):
        return None
    args = PoolArgs(x, 3, False, NO_WINDOW, tuple(sizes))
    return run_kept(POOL, args.op, "_adaptive_avg_pool3d", args)


def install(active: Settings, ours: bool) -> None:
    if ours:
        hooks.install(POOL)
        for rank in (1, 2, 3):
            hooks.override_composite(f"max_pool{rank}d", "pool", partial(_max_alone, rank))
        if active.keep_channels_last:
            hooks.override_composite("adaptive_avg_pool3d", "pool", _kept_adaptive_average)
