"""A stack of layers from PyTorch's arguments, with a node of autograd for each layer."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stridewise.core import torch_api, torch_switches
from stridewise.core.errors import require, require_valid
from stridewise.core.tensors import require_alike
from stridewise.core.view import VECTOR_BYTES
from stridewise.ops.common.lengths import uploaded
from stridewise.ops.rnn.operator import LAYER, LAYER_BACKWARD, LayerArgs, Optional
from stridewise.ops.rnn.problem import GATE_COUNTS
from stridewise.ops.rnn.reference import recur
from stridewise.runtime.dispatch import autograd, dispatcher, tracing
from stridewise.runtime.launch.plan import Outputs
from stridewise.runtime.settings import Choice

_INPUTS = 11  # a layer's first arguments, which have gradients


class Stack(NamedTuple):
    cell: str
    sizes: Sequence[int]  # each step's count of rows
    has_biases: bool
    layers: int
    dropout: float  # 0 outside training
    directions: int
    choice: Choice


def _in_pytorch(stack: Stack, args: LayerArgs) -> tuple[Tensor, ...]:
    """A layer's y and last state, in ops that can be differentiated any number of times."""
    c, each = args.h if args.c is None else args.c, []
    for i, (w_ih, w_hh, b_ih, b_hh) in enumerate(args.directions):
        products = F.linear(args.x, w_ih, b_ih)
        each.append(recur(stack.cell, products, w_hh, b_hh, args.h[i], c[i], stack.sizes, bool(i)))
    y, *state = zip(*each, strict=True)
    return torch.cat(y, 1), *map(torch.stack, state[: 1 if args.c is None else 2])


class _Layer(torch.autograd.Function):
    """It does not save y, which the program may overwrite."""

    @staticmethod
    def forward(ctx: Any, stack: Stack, offsets: Optional, *inputs: Any) -> Outputs:
        args = LayerArgs._make(
            [*inputs, offsets, stack.cell, len(stack.sizes), True, *[None] * 4, ()]
        )
        y, h, c, *saved = dispatcher.run(LAYER.direct, stack.cell, args, stack.choice)
        ctx.save_for_backward(*inputs, offsets, *saved)
        ctx.stack = stack
        return y, h, c

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Outputs:
        *given, gates, previous, cells = ctx.saved_tensors
        args = LayerArgs(*given, ctx.stack.cell, len(ctx.stack.sizes))  # type: ignore[call-arg]
        saved = args._replace(gates=gates, previous=previous, cells=cells)
        return None, None, *_gradients(ctx.stack, saved, grads, ctx.needs_input_grad[2:])


@torch_api.ignoring_subclasses
def _gradients(
    stack: Stack, args: LayerArgs, grads: Sequence[Any], wanted: Sequence[bool]
) -> Outputs:
    def ours() -> Outputs:
        is_plain = autograd.runs_plainly([*args, *grads])
        require(is_plain, "this backward pass is itself differentiated or traced")
        grad, of_h, of_c = grads[0].contiguous(), grads[1].contiguous(), grads[2]
        of_c = of_c if of_c is None else of_c.contiguous()
        grad = grad.clone() if grad.data_ptr() % VECTOR_BYTES else grad
        if grad is not grads[0]:
            tracing.count_copy("a recurrent layer reads its gradient in dense, aligned rows")
        of_weights = (wanted[3] or wanted[7], wanted[4] or wanted[8])
        given = args._replace(h=of_h, c=of_c, grad=grad, wanted=(wanted[0], *of_weights))
        dx, dh, dc, of_a, of_p, *weights = dispatcher.run(
            LAYER_BACKWARD.direct, op, given, stack.choice._replace(wait=True)
        )
        assert of_a is not None
        biases: Any = [[None] * 2] * 2
        if any([*wanted[5:7], *wanted[9:]]):
            biases = [b_ih := of_a.sum(1), b_ih.clone() if of_p is None else of_p.sum(1)]
        found = [dx, dh, dc]
        for i in range(stack.directions):
            found += [*weights[2 * i : 2 * i + 2], biases[0][i], biases[1][i]]
        return [*found, *[None] * (_INPUTS - len(found))]

    def differentiated() -> Outputs:
        def forward(*inputs: Any) -> Any:
            return _in_pytorch(stack, LayerArgs._make([*inputs, *args[_INPUTS:]]))

        seeds: Any = tuple([g for g in grads if g is not None])
        found = iter(torch_api.gradients_of(forward, args[:_INPUTS], wanted, seeds))  # type: ignore[arg-type]
        return [next(found) if is_wanted else None for is_wanted in wanted]

    op = f"{stack.cell}_backward"
    if torch.compiler.is_dynamo_compiling():  # compiled autograd
        return differentiated()
    found = dispatcher.or_else(op, "rnn", ours, differentiated, False)
    return [g if is_wanted else None for g, is_wanted in zip(found, wanted, strict=True)]


_apply = torch_api.direct_apply(_Layer)


def _layer(
    stack: Stack,
    offsets: Optional,
    x: Tensor,
    h: Tensor,
    c: Optional,
    weights: Sequence[Sequence[Tensor]],
) -> Any:
    """`weights` has each direction's two weights, and its biases if there are any."""
    inputs = [x, h.contiguous(), c if c is None else c.contiguous()]
    for w_ih, *others in weights:
        inputs += [w_ih, *[t.contiguous() for t in others], *[None] * (3 - len(others))]
    inputs += [None] * (_INPUTS - len(inputs))
    if torch_api.is_recording(*inputs):
        if not (x.is_cuda and torch_switches.cudnn_enabled()):
            inputs = _as_stock_saves(inputs)
        return _apply(stack, offsets, *inputs)
    args = LayerArgs(*inputs, offsets, stack.cell, len(stack.sizes))  # type: ignore[arg-type, call-arg]
    return dispatcher.run(LAYER.direct, stack.cell, args, stack.choice)[:3]


def _as_stock_saves(inputs: Sequence[Optional]) -> list[Optional]:
    """Without the vendor's library, stock saves an operand only for a gradient that reads it. The
    program may overwrite the others, so those are copied."""
    x, h, c, *weights = inputs
    if not torch_api.is_recording(*weights[::4]):
        tracing.count_copy("a frozen recurrent layer saves a copy of its input")
        x = _copy(x)
    return [x, _copy(h), _copy(c), *[w if i % 4 < 2 else _copy(w) for i, w in enumerate(weights)]]


def _may_be_overwritten_unseen(x: Tensor, weights: Sequence[Tensor]) -> bool:
    """cuDNN's backward pass reads a copy of weights that are not in one buffer, and under hooks
    autograd does not notice that the program has overwritten them."""
    if not (torch_api.saved_tensor_hooks(False) and x.is_cuda and torch_switches.cudnn_enabled()):
        return False
    return len({w.untyped_storage().data_ptr() for w in weights}) > 1


def _copy(tensor: Optional) -> Optional:
    return None if tensor is None else tensor.clone()


def _projected_layer(
    stack: Stack,
    offsets: Optional,
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weights: Sequence[Sequence[Tensor]],
) -> tuple[Tensor, Tensor, Tensor]:
    """The recurrence runs on the state before its projection, which is multiplied into the weights.
    No such state need project to the first h, so that enters as more inputs of the first step."""
    (_, batch, width), sizes = h.shape, stack.sizes
    if stack.directions > 1:  # each direction multiplies the other's by zero, which must give zero
        h, c = h.nan_to_num(), c.masked_fill(h.isnan().any(2, keepdim=True), torch.nan)
    firsts = [F.pad(h[0], (0, 0, 0, len(x) - batch))]
    if stack.directions > 1:  # there, a sample starts at its last row
        steps = [*zip(accumulate([0, *sizes]), pairwise([*sizes, 0]), strict=False)][::-1]
        rows = [first + i for first, (count, left) in steps for i in range(left, count)]
        firsts.append(x.new_zeros(len(x), width).index_copy(0, uploaded(rows, x.device), h[1]))
    folded = []
    for i, (w_ih, w_hh, *biases, w_hr) in enumerate(weights):
        of_firsts = F.pad(w_hh, (i * width, (stack.directions - 1 - i) * width))
        folded.append([torch.cat([w_ih, of_firsts], 1), w_hh @ w_hr, *biases])
    y, last, c = _layer(stack, offsets, torch.cat([x, *firsts], 1), torch.zeros_like(c), c, folded)
    y, last = y.chunk(stack.directions, 1), last.unbind()
    y, last = ([F.linear(t, w[-1]) for t, w in zip(ts, weights, strict=True)] for ts in (y, last))
    return torch.cat(y, 1), torch.stack(last), c


def _by_direction(
    stack: Stack, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]
) -> list[Sequence[Tensor]]:
    """The weights of each direction of each layer. It checks every shape."""
    count, sizes = stack.layers * stack.directions, stack.sizes
    require_valid(len(state) == 1 + (stack.cell == "lstm"), "the state has the wrong parts")
    require_valid(count > 0 and all(t.dim() == 3 for t in state), "the state has the wrong rank")
    width, hidden = state[0].shape[2], state[-1].shape[2]
    require(x.numel() and width and hidden, "a tensor is empty")
    fits = all(t.shape[:2] == (count, sizes[0]) for t in state) and sum(sizes) == len(x)
    require_valid(
        fits and sorted(sizes, reverse=True) == [*sizes] and sizes[-1] > 0, "the sizes differ"
    )
    wide, shapes = GATE_COUNTS[stack.cell] * hidden, list[tuple[int, ...]]()
    for i in range(count):
        shapes += [
            (wide, x.shape[1] if i < stack.directions else stack.directions * width),
            (wide, width),
        ]
        shapes += [(wide,)] * (2 * stack.has_biases) + [(width, hidden)] * (width != hidden)
    require_valid([w.shape for w in weights] == shapes, "a weight has the wrong shape")
    require_valid(0 <= stack.dropout <= 1, "the dropout is no probability")
    require_alike(x, *state, *weights)
    each = len(weights) // count
    return [weights[i : i + each] for i in range(0, len(weights), each)]


def run(
    stack: Stack, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """From rows to rows, and the last state. Raises `Unsupported`."""
    if _may_be_overwritten_unseen(x, weights):
        tracing.count_copy("a recurrent layer saves a copy of scattered weights", len(weights))
        weights = [w.clone() for w in weights]
    grouped, sizes = _by_direction(stack, x, state, weights), stack.sizes
    offsets = None if sizes[0] == sizes[-1] else uploaded([0, *accumulate(sizes)], x.device)
    layer: Any = _layer if state[0].shape == state[-1].shape else _projected_layer
    firsts, lasts = [t.split(stack.directions) if stack.layers > 1 else [t] for t in state], []
    for i in range(stack.layers):
        if i and stack.dropout:
            x = torch.dropout(x, stack.dropout, True)
            stack = stack._replace(choice=stack.choice._replace(wait=True))  # numbers were drawn
        own = grouped[i * stack.directions : (i + 1) * stack.directions]
        x, *last = layer(
            stack, offsets, x, firsts[0][i], firsts[1][i] if len(state) > 1 else None, own
        )
        lasts.append(last[: len(state)])
    return x, *[
        torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*lasts, strict=True)
    ]
