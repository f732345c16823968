"""The loss's ATen entry points. PyTorch runs a map of any rank as a 2-D one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from stridewise.core.errors import require_valid
from stridewise.core.tensors import require_alike
from stridewise.ops.common.kept import is_kept, run_kept
from stridewise.ops.reduce.nll.operator import NLL_LOSS, NllArgs
from stridewise.runtime.dispatch import hooks
from stridewise.runtime.settings import Settings


def _with_contiguous_input(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Stock's backward pass lays out its result like the input, and then refuses it unless that is
    contiguous. Stock's `log_softmax` always is, and ours keeps channels-last. The input's values
    are not read."""

    def kernel(grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
        return stock(grad, x if x.is_contiguous() else x.new_empty(x.shape), *rest)

    return kernel


@NLL_LOSS.aten("nll_loss2d_forward", op="nll_loss")
def _forward(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> NllArgs:
    require_valid(x.dim() == 4, "the input has the wrong rank")
    return NllArgs(x, target, weight, reduction, ignore_index)


@NLL_LOSS.aten("nll_loss2d_backward", op="nll_loss_backward", adapt_stock=_with_contiguous_input)
def _backward(grad: Tensor, x: Tensor, *rest: Any) -> NllArgs:
    require_alike(grad, x)
    *settings, total_weight = rest
    return _forward(x, *settings)._replace(x=grad, input_shape=x.shape, total_weight=total_weight)


NLL_LOSS2D_BACKWARD = NLL_LOSS.entries[-1]


def _kept(x: Tensor, target: Tensor, *settings: Any) -> Tensor | None:
    """Stock would copy the input to channels-first, and give its gradient so."""
    args = NllArgs(x, target, *settings)
    if not is_kept(x) or (args.weight is not None and args.weight.requires_grad):
        return None
    return run_kept(NLL_LOSS, "nll_loss", "nll_loss2d", args)


def install(active: Settings) -> None:
    hooks.install(NLL_LOSS)
    if active.keep_channels_last:
        hooks.override_composite("nll_loss_nd", "reduce", _kept)
