"""Our kernels as operators of a compiled graph.

Inductor lays out the graph by each operator's fake. So the real one gives exactly those strides,
also when a call has to be passed to stock.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.compiler import attention_fallback, fallbacks
from stridewise.core import torch_api
from stridewise.core.view import dense_strides
from stridewise.functional import _fused_conv as fused_conv
from stridewise.functional._eligibility import choice_for
from stridewise.functional._epilogue import count_copy
from stridewise.ops.attention import prepare as attentions
from stridewise.ops.attention.autograd import OP as ATTENTION
from stridewise.ops.conv import calls
from stridewise.ops.conv import prepare as convolutions
from stridewise.ops.conv.prepare import ALWAYS, Geometry
from stridewise.ops.conv.shapes import output_shape
from stridewise.ops.norm import prepare as norms
from stridewise.ops.reduce import prepare as reductions
from stridewise.runtime.dispatch import tracing
from stridewise.runtime.dispatch.calls import run

_library = torch.library.Library("stridewise", "DEF")

_GEOMETRY = (
    "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, "
    "int groups, int[]? padding_after"
)
_NORM_OPERANDS = "Tensor x, Tensor? weight, Tensor? bias, Tensor? residual"
_NORM_SETTINGS = "int? groups, float eps, float momentum, float alpha, str? activation"
_KNOWN = "Tensor? known_mean=None, Tensor? known_variance=None"
_ATTENDED = "Tensor q, Tensor k, Tensor v, Tensor? mask"
_ATTENTION_SETTINGS = "bool causal, float? scale, bool grouped"


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    torch_api.hide_from_dynamo(real)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"stridewise::{name}", fake, lib=_library)
    return getattr(torch.ops.stridewise, name).default


def _new_last(like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    shape = like.shape if shape is None else shape
    return like.new_empty_strided(shape, dense_strides(shape, True))


def _last(result: Tensor) -> Tensor:
    """A dense result of either layout, as channels-last."""
    if result.dim() < 3 or result.stride(1) == 1 or result.shape[1] == 1:
        return result
    count_copy()
    return _new_last(result).copy_(result)


def _convolution(x: Tensor, w: Tensor, bias: Any, residual: Any, *settings: Any) -> Tensor:
    geometry, (alpha, activation) = Geometry._make(settings[:7]), settings[7:]
    return _last(
        fused_conv.forward("convolution", x, w, bias, geometry, residual, alpha, activation, ALWAYS)
    )


def _fake_convolution(x: Tensor, w: Tensor, bias: Any, residual: Any, *settings: Any) -> Tensor:
    return _new_last(x, output_shape(x.shape, w.shape, *settings[:7]))


def _measured_convolution(*arguments: Any) -> tuple[Tensor, ...]:
    x, (alpha, activation, groups) = arguments[0], arguments[11:]
    tf32 = x.dtype is torch.float32 and torch_api.conv_may_use_tf32()
    options = (groups, arguments[4:11], alpha, activation, ALWAYS, torch_api.cudnn_enabled(), tf32)
    made = run("convolution", choice_for("conv"), convolutions.measured, arguments[:4], options)
    if type(made) is list:
        return tuple(made)
    y = _convolution(*arguments[:-1])
    return y, *_moments(y, groups)[::-1]


def _moments(y: Tensor, groups: int | None) -> list[Tensor]:
    """The variance and the mean, at sizes for which the convolution does not measure them."""
    samples, each = (len(y), y.shape[1] // groups) if groups else (1, 1)
    grouped = y.movedim(1, -1).view(samples, -1, y.shape[1] // each, each)
    options = ("var_mean", (1, 3), False, torch.float32, 2, 0)
    made = run("var_mean", choice_for("reduce"), reductions.reduction, (grouped,), options)
    if type(made) is list:
        return made
    tracing.decline("var_mean", "reduce", made)
    return [t.contiguous() for t in torch.var_mean(grouped.float(), (1, 3), correction=0)]


def _fake_measured_convolution(*arguments: Any) -> tuple[Tensor, ...]:
    y, groups = _fake_convolution(*arguments[:-1]), arguments[-1]
    shape = (y.shape[0], groups) if groups else (1, y.shape[1])
    return y, *[y.new_empty(shape, dtype=torch.float32) for _ in range(2)]


def adjoint_of(
    geometry: Geometry, grad: Sequence[int], w: Sequence[int], x: Sequence[int]
) -> Geometry:
    """The convolution that takes the gradient of this one's output to that of its input."""
    adjoint = geometry._replace(transposed=not geometry.transposed, output_padding=[0] * len(x[2:]))
    if geometry.transposed:
        return adjoint
    after = geometry.padding_after or geometry.padding
    axes = zip(x[2:], grad[2:], w[2:], *geometry[:3], after, strict=True)
    unread = [n + p + q - d * (k - 1) - 1 - s * (m - 1) for n, m, k, s, p, d, q in axes]
    return adjoint._replace(output_padding=unread)


def _input_gradient(grad: Tensor, w: Tensor, passed: Tensor, *settings: Any) -> Tensor:
    adjoint = adjoint_of(Geometry._make(settings), grad.shape, w.shape, passed.shape)
    op = "convolution_backward"
    return _last(fused_conv.forward(op, grad, w, None, adjoint, passed, 1.0, None, ALWAYS))


def _convolution_backward(grad: Tensor, x: Tensor, w: Tensor, *settings: Any) -> list[Tensor]:
    geometry, wanted = Geometry._make(settings[:7]), settings[7]
    stock: Any = functools.partial(fused_conv.stock_backward, grad, x, w, geometry)
    if geometry.padding_after:  # stock's input gradient is then a crop, with gaps
        stock = functools.partial(fallbacks.dense_gradients, stock)
    made: Any = calls.convolution_backward(
        choice_for("conv"), grad, x, w, geometry, wanted, stock, ALWAYS
    )
    return [_last(g) for g, is_wanted in zip(made, wanted, strict=True) if is_wanted]


def _fake_convolution_backward(grad: Tensor, x: Tensor, w: Tensor, *settings: Any) -> list[Tensor]:
    made = _new_last(x), _new_last(w), x.new_empty(grad.shape[1])
    return [g for g, is_wanted in zip(made, settings[7], strict=True) if is_wanted]


convolution = _define(
    "convolution(Tensor x, Tensor w, Tensor? bias, Tensor? residual, "
    f"{_GEOMETRY}, float alpha, str? activation) -> Tensor",
    _convolution,
    _fake_convolution,
)
measured_convolution = _define(
    "measured_convolution(Tensor x, Tensor w, Tensor? bias, Tensor? residual, "
    f"{_GEOMETRY}, float alpha, str? activation, int? norm_groups) -> (Tensor, Tensor, Tensor)",
    _measured_convolution,
    _fake_measured_convolution,
)
input_gradient = _define(
    f"input_gradient(Tensor grad, Tensor w, Tensor passed, {_GEOMETRY}) -> Tensor",
    _input_gradient,
    lambda grad, w, passed, *geometry: _new_last(passed),
)
convolution_backward = _define(
    f"convolution_backward(Tensor grad, Tensor x, Tensor w, {_GEOMETRY}, "
    "bool[] wanted) -> Tensor[]",
    _convolution_backward,
    _fake_convolution_backward,
)


def _norm(*arguments: Any) -> tuple[Tensor, ...]:
    """The operands, the running statistics, the settings, and any known mean and variance. With
    no groups it is a batch norm."""
    tensors, groups, options, known = arguments[:6], arguments[6], arguments[7:11], arguments[11:]
    op, settings = "group_norm" if groups else "batch_norm", ((norms.KEPT, groups), options, True)
    prepare = norms.measured if known else norms.forward
    made = run(op, choice_for("norm"), prepare, tensors + known, settings)
    if type(made) is str:
        tracing.decline(op, "norm", made)
        made = fallbacks.norm(*arguments[:11])
    return _last(made[0]), *made[1:]


def _fake_norm(x: Tensor, groups: int | None) -> tuple[Tensor, ...]:
    shape = (x.shape[0], groups) if groups else (x.shape[1],)
    return _new_last(x), *[x.new_empty(shape, dtype=torch.float32) for _ in range(2)]


def _norm_backward(*arguments: Any) -> list[Tensor]:
    tensors, groups, options, wanted = arguments[:7], arguments[7], arguments[8:12], arguments[12]
    op = "group_norm_backward" if groups else "batch_norm_backward"
    made = run(
        op, choice_for("norm"), norms.backward, tensors, ((norms.KEPT, groups), options, wanted)
    )
    if type(made) is str:
        tracing.decline(op, "norm", made)
        made = fallbacks.norm_backward(*arguments)
    return [_last(gradient) for gradient in made]


def _fake_norm_backward(x: Tensor, weight: Any, bias: Any, *rest: Any) -> list[Tensor]:
    pairs = zip((x, weight, bias, x), rest[-1], strict=True)
    return [_new_last(x) if t is x else t.new_empty(t.shape) for t, is_wanted in pairs if is_wanted]


norm = _define(
    f"norm({_NORM_OPERANDS}, {_NORM_SETTINGS}, {_KNOWN}) -> (Tensor, Tensor, Tensor)",
    lambda *arguments: _norm(*arguments[:4], None, None, *arguments[4:]),
    lambda *arguments: _fake_norm(arguments[0], arguments[4]),
)
updating_norm = _define(
    f"updating_norm({_NORM_OPERANDS}, Tensor(a!) running_mean, Tensor(b!) running_var, "
    f"{_NORM_SETTINGS}, {_KNOWN}) -> (Tensor, Tensor, Tensor)",
    _norm,
    lambda *arguments: _fake_norm(arguments[0], arguments[6]),
)
norm_backward = _define(
    f"norm_backward({_NORM_OPERANDS}, Tensor mean, Tensor rstd, Tensor grad, {_NORM_SETTINGS}, "
    "bool[] wanted) -> Tensor[]",
    _norm_backward,
    _fake_norm_backward,
)


def _rows_as(operand: Tensor, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides of a dense result with its heads and rows in the operand's order."""
    batch, heads, rows, _ = operand.shape
    heads_inner = operand.stride(1) < operand.stride(2)
    inner = (width, heads * width) if heads_inner else (rows * width, width)
    return (batch, heads, rows, width), (heads * rows * width, *inner, 1)


def _in_order_of(operand: Tensor, result: Tensor) -> Tensor:
    shape, strides = _rows_as(operand, result.shape[3])
    if all(n == 1 or a == b for n, a, b in zip(shape, result.stride(), strides, strict=True)):
        return result
    count_copy()
    return result.new_empty_strided(shape, strides).copy_(result)


_forward_like_queries = functools.partial(attentions.forward, like_queries=True)


def attention_options(q: Tensor, *settings: Any) -> tuple[Any, ...]:
    return (0.0, *settings, q.dtype is torch.float32 and torch_api.matmul_may_use_tf32())


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, *settings: Any) -> tuple[Tensor, Tensor]:
    # Stock's fused kernels give no statistics in our form, so it is too late to prefer them.
    choice = choice_for("attention")._replace(backend="triton")
    options = attention_options(q, *settings)
    made = run(ATTENTION, choice, _forward_like_queries, (q, k, v, mask, None), options)
    if type(made) is str:
        tracing.decline(ATTENTION, "attention", made)
        made = attention_fallback.forward(q, k, v, mask, *settings[:2])
    return _in_order_of(q, made[0]), made[1]


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    rows = q.shape[0] * q.shape[1] * q.shape[2]
    return q.new_empty_strided(*_rows_as(q, v.shape[3])), q.new_empty(2, rows, dtype=torch.float32)


def _attention_backward(*arguments: Any) -> list[Tensor]:
    operands, saved, settings = arguments[:4], arguments[4:7], arguments[7:]
    choice = choice_for("attention")._replace(backend="triton")
    fields = (False, *attention_options(operands[0], *settings))
    op = f"{ATTENTION}_backward"
    made = run(op, choice, attentions.backward, (*operands, None, *saved), fields)
    if type(made) is str:
        tracing.decline(op, "attention", made)
        q, k, v, mask = operands
        made = attention_fallback.backward(q, k, v, mask, saved[2], *settings[:2])
    return [_in_order_of(*pair) for pair in zip(operands, made, strict=False)]


attention = _define(
    f"attention({_ATTENDED}, {_ATTENTION_SETTINGS}) -> (Tensor, Tensor)",
    _attention,
    _fake_attention,
)
attention_backward = _define(
    f"attention_backward({_ATTENDED}, Tensor out, Tensor stats, Tensor grad, "
    f"{_ATTENTION_SETTINGS}) -> Tensor[]",
    _attention_backward,
    lambda *operands: [t.new_empty_strided(*_rows_as(t, t.shape[3])) for t in operands[:3]],
)
