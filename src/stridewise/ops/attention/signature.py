"""The named arguments of attention and of its backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

OP = "scaled_dot_product_attention"


class Options(NamedTuple):
    dropout: float = 0.0
    causal: bool = False
    scale: float | None = None
    grouped: bool = False
    # Whether each result has its heads and rows in its operand's order, as in a compiled graph.
    # Otherwise the output has the strides of stock's backend.
    like_operands: bool = False


class AttentionArgs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    options: Options = Options()
    training: bool = False  # whether there will be a backward pass


class AttentionGradArgs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    options: Options
    out: Tensor
    stats: Tensor
    seed: Tensor | None
    grad: Tensor
    wanted: Sequence[bool]  # of the gradients of q, k, v and the mask
