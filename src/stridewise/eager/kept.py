"""Padding, upsampling and softmax under `keep_channels_last=True`.

Only an op that is made of others may change its layout, so these are replaced above autograd.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.tensors import is_channels_last
from stridewise.eager.layout import EDGES, NEAREST, Described, constant
from stridewise.eager.registry import override_composite
from stridewise.ops.layout import prepare
from stridewise.runtime.dispatch import tracing
from stridewise.runtime.dispatch.calls import run
from stridewise.runtime.handle import interpreting
from stridewise.runtime.settings import Choice, choice_here, keeping_here

Ints = Sequence[int]
_HALVES = (torch.float16, torch.bfloat16)
_ATEN: Any = torch.ops.aten


def _kept(x: Tensor) -> bool:
    return keeping_here() and (x.is_cuda or interpreting()) and is_channels_last(x)


def _remap(
    op: str,
    name: str,
    x: Tensor,
    forward: Described,
    backward: Described,
    stock: Callable[[Tensor], Tensor],
) -> Any:
    """`name` is that of stock's backend op. `stock` takes the output's gradient to the input's."""
    choice = choice_here("layout")
    if choice is None or choice.backend == "vendor":
        return NotImplemented
    if x.dtype in _HALVES and torch_api.autocasts_to_fp32(name, x.device.type):
        x = x.float()
    choice = choice._replace(backend="triton")  # however small the tensor: stock loses its layout
    made = run(op, choice, forward[0], (x,), (*forward[1:], True))
    if type(made) is str:
        return NotImplemented  # the backend op records why
    if torch_api.is_recording(x):
        return _apply(x, (made[0], op, choice, backward, stock))
    return made[0]


class _Remap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, done: Any) -> Tensor:
        """The kernel has run by now, so that a call that is not ours records nothing."""
        y, *ctx.call = done
        return y  # type: ignore[no-any-return]

    @staticmethod
    @torch_api.ignoring_subclasses
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        choice: Choice
        op, choice, (make, *options), stock = ctx.call
        made: Any = "this backward pass is itself differentiated or traced"
        if not torch.is_grad_enabled() and torch_api.are_plain(grad):
            made = run(f"{op}_backward", choice, make, (grad,), (*options, True))
        if type(made) is not str:
            return made[0], None
        tracing.decline(f"{op}_backward", "layout", made)
        return stock(grad), None


_apply = torch_api.direct_apply(_Remap)


def _pad(x: Tensor, pads: Ints, mode: str = "constant", value: float | None = None) -> Any:
    if not _kept(x):
        return NotImplemented
    if mode == "constant":
        crops = [-pad for pad in pads]
        both: Any = constant(x, pads, 0 if value is None else value), constant(x, crops)
        return _remap(
            "constant_pad",
            "constant_pad_nd",
            x,
            *both,
            lambda grad: torch.constant_pad_nd(grad, crops),
        )  # type: ignore[call-arg]
    rank, shape = len(pads) // 2, x.shape
    if mode not in EDGES or value or rank != x.dim() - 2:
        return NotImplemented
    op, described = f"{EDGES[mode]}_pad", (prepare.edge_pad, mode == "reflect", rank, pads)

    def stock(grad: Tensor) -> Any:
        like = torch.empty((), dtype=grad.dtype, device=grad.device).expand(shape)
        return getattr(_ATEN, f"{op}{rank}d_backward")(grad, like, pads)

    return _remap(op, f"{op}{rank}d", x, (*described, None), (*described, shape), stock)


def _upsample(
    name: str, rank: int, x: Tensor, sizes: Ints | None, scales: Sequence[float] | None
) -> Any:
    given = [values for values in (sizes, scales) if values is not None]
    if not (_kept(x) and len(given) == 1 and len(given[0]) == rank == x.dim() - 2):
        return NotImplemented
    if scales is not None:
        if not all(0 < scale < 1 << 30 for scale in scales):
            return NotImplemented
        sizes = [int(n * scale) for n, scale in zip(x.shape[2:], scales, strict=True)]
    factors, shape = tuple(scales or [None] * rank), x.shape
    described = (prepare.nearest, name != NEAREST[0], sizes, factors)

    def stock(grad: Tensor) -> Any:
        return getattr(_ATEN, f"{name}{rank}d_backward")(grad, sizes, shape, *factors)

    return _remap(NEAREST[0], f"{name}{rank}d", x, (*described, None), (*described, shape), stock)


class _Unviewed(torch.autograd.Function):
    """The same memory, without autograd's limits on views."""

    @staticmethod
    def forward(ctx: Any, view: Tensor) -> Tensor:
        return view.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


_unviewed = torch_api.direct_apply(_Unviewed)


def _softmax(
    backend: Callable[..., Tensor], x: Tensor, dim: int, dtype: torch.dtype | None = None
) -> Any:
    """With its channels moved last, the tensor is contiguous to whoever takes the call."""
    if not (_kept(x) and -x.dim() <= dim < x.dim()):
        return NotImplemented
    order = [0, *range(2, x.dim()), 1]
    widens = x.is_cuda and (x.dtype, dtype) == (torch.float16, torch.float32)
    moved = (x if widens or dtype is None else x.to(dtype)).permute(order)
    y = backend(moved, order.index(dim % x.dim()), widens).movedim(-1, 1)
    return _unviewed(y) if y.requires_grad else y.detach()


def install(layout_is_ours: bool) -> None:
    override_composite("softmax.int", functools.partial(_softmax, _ATEN._softmax.default))
    override_composite("log_softmax.int", functools.partial(_softmax, _ATEN._log_softmax.default))
    if layout_is_ours:
        override_composite("pad", _pad)
        for name in NEAREST:
            for rank in (1, 2, 3):
                override_composite(f"{name}{rank}d.vec", functools.partial(_upsample, name, rank))
