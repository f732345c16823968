"""Attention and its backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from math import inf, isfinite, prod
from typing import cast

import torch
from torch import Tensor

from stridewise.core import torch_switches
from stridewise.core.errors import Unsupported, require, require_valid
from stridewise.core.tensors import Output, expanded_view, require_alike, view_of
from stridewise.core.view import View, dense_strides
from stridewise.device.arch import Arch
from stridewise.ops.attention import fallback, policy
from stridewise.ops.attention import problem as slots
from stridewise.ops.attention.family import family
from stridewise.ops.attention.problem import MAX_HEAD_DIM, AttentionProblem
from stridewise.ops.attention.signature import OP, AttentionArgs, AttentionGradArgs
from stridewise.ops.common.walks import merge_dimensions
from stridewise.runtime.dispatch import dispatcher, tracing
from stridewise.runtime.dispatch.autograd import Differentiable, Run, runs_plainly
from stridewise.runtime.dispatch.operator import Call, Explicit, Planner, Task
from stridewise.runtime.launch.plan import Outputs
from stridewise.runtime.libraries import tf32_is_on
from stridewise.runtime.settings import Choice


def _switches() -> Hashable:
    return (
        torch_switches.matmul_may_use_tf32(),
        torch.is_grad_enabled(),
        torch_switches.attention_order(),
    )


class Attention(Differentiable[AttentionArgs, AttentionGradArgs]):
    """Gives the output, the softmax's statistics and the dropout's seed. The seed is drawn on the
    device, so that each replay of a CUDA graph has its own."""

    family = family
    inputs = ("q", "k", "v", "mask")
    switches = staticmethod(_switches)
    fallback = staticmethod(fallback.forward)

    def refuse_early(self, args: AttentionArgs, arch: Arch, tuned: bool) -> None:
        if not tuned:
            masked_groups = args.options.grouped and args.mask is not None
            short = arch.profile.max_short_attention_volume
            policy.refuse_early(args.q, args.k, args.v, masked_groups, short)

    def describe(self, args: AttentionArgs, arch: Arch) -> Call:
        problem, out, stats = _forward(args, arch)
        seed = Output((1,), torch.int64, fill="random") if problem.seed else None
        operands = _inputs(args) | {slots.SEED: seed, slots.OUT: out, slots.STATS: stats}
        return Call([out, stats, seed], [Task(family, problem, operands)])

    def plan(self, args: AttentionArgs, planner: Planner) -> Call:
        """Solves the backward pass too, since stock cannot run that after our forward pass."""
        call, choice = self.describe(args, planner.arch), planner.choice
        (forward,) = tasks = list(call.tasks)
        if args.training:
            problem = cast(AttentionProblem, forward.problem)
            grad = problem.out._replace(slot=slots.GRAD)
            of_mask = args.mask is not None and args.mask.requires_grad
            backward = _backward(args, problem._replace(grad=grad), of_mask, {})
            tasks = [*backward.tasks, forward]
        first = cast(AttentionProblem, tasks[0].problem)
        if choice.backend == "auto" and family.vendor_is_faulty(first, planner.arch):
            choice = choice._replace(backend="triton")  # a faulty backward pass decides both
        for task in tasks:  # the likelier refusal comes first, before anything is compiled
            planner.solve(task, choice)
        return call

    def save(self, args: AttentionArgs, outputs: Outputs) -> AttentionGradArgs:
        rest = [*outputs, None, ()]  # the gradient and `wanted` come later
        return AttentionGradArgs(args.q, args.k, args.v, args.mask, args.options, *rest)  # type: ignore[arg-type]

    def backward(
        self, saved: AttentionGradArgs, grad: Tensor, wanted: Sequence[bool], run: Run
    ) -> Outputs:
        return run(ATTENTION_BACKWARD, saved._replace(grad=grad, wanted=tuple(wanted)))


class AttentionBackward(Explicit[AttentionGradArgs]):
    """Gives the gradients of q, k and v, and that of the mask if it is wanted."""

    family = family
    switches = staticmethod(_switches)

    def describe(self, args: AttentionGradArgs, arch: Arch) -> Call:
        require(args.stats.is_contiguous(), "the saved statistics were rearranged")
        problem, _, _ = _forward(args, arch)
        problem = problem._replace(
            out=_as_4d(args, view_of(args.out, slots.OUT)),
            stats=view_of(args.stats, slots.STATS),
            grad=_as_4d(args, view_of(args.grad, slots.GRAD)),
        )
        saved = {slots.SEED: args.seed, slots.OUT: args.out, slots.STATS: args.stats}
        return _backward(args, problem, args.wanted[-1], {**saved, slots.GRAD: args.grad})

    def fallback(self, args: AttentionGradArgs) -> Outputs:
        if args.options.like_operands:
            return fallback.backward(args)
        if runs_plainly(args):  # a gradient in the output's layout is known to have kernels
            tracing.count_copy("our kernels cannot read the gradient in its own layout")
            copied = args._replace(grad=torch.empty_like(args.out).copy_(args.grad))
            with contextlib.suppress(Unsupported):
                return dispatcher.attempt(self, f"{OP}_backward", copied, Choice("triton"))
        return fallback.by_autograd(args)


ATTENTION, ATTENTION_BACKWARD = Attention(AttentionArgs), AttentionBackward(AttentionGradArgs)

Args = AttentionArgs | AttentionGradArgs
Operands = dict[int, Tensor | Output | None]


def _inputs(args: Args) -> Operands:
    return {slots.Q: args.q, slots.K: args.k, slots.V: args.v, slots.MASK: args.mask}


def _forward(args: Args, arch: Arch) -> tuple[AttentionProblem, Output, Output]:
    _check(args)
    q, k, v, mask, options = args.q, args.k, args.v, args.mask, args.options
    leading, key_leading = _leading(q, k, options.grouped)

    def view(tensor: Tensor, slot: int, *shape: int) -> View:
        return _as_4d(args, expanded_view(tensor, slot, shape))

    rows, library = (*leading, q.shape[-2]), stocks_library(args)
    shape = (*rows, v.shape[-1])
    order = list(dense_strides(shape, False) if library in ("MATH", "EFFICIENT") else q.stride())
    if library == "EFFICIENT":
        order[-3], order[-2] = 1, 2
    out = like_operand(q, v.shape[-1]) if options.like_operands else _like(shape, order, q.dtype)
    stats = Output((2, prod(rows)), torch.float32)
    # Only the math backend follows PyTorch's setting. The fused ones keep fp32's accuracy.
    tf32 = q.dtype == torch.float32 and library == "MATH" and torch_switches.matmul_may_use_tf32()
    problem = AttentionProblem(
        view(q, slots.Q, *leading, *q.shape[-2:]),
        view(k, slots.K, *key_leading, *k.shape[-2:]),
        view(v, slots.V, *key_leading, *v.shape[-2:]),
        None if mask is None else view(mask, slots.MASK, *rows, k.shape[-2]),
        Output((1,), torch.int64).view(slots.SEED) if options.dropout else None,
        _as_4d(args, out.view(slots.OUT)),
        stats.view(slots.STATS),
        causal=options.causal,
        scale=q.shape[-1] ** -0.5 if options.scale is None else float(options.scale),
        dropout=options.dropout,
        tf32=tf32 and tf32_is_on(arch),
        library=library,
    )
    return problem, out, stats


def _backward(args: Args, problem: AttentionProblem, of_mask: bool, saved: Operands) -> Call:
    """Autograd sums the gradient of a broadcast q, k or v."""
    q, mask = args.q, args.mask
    leading, key_leading = _leading(q, args.k, True)

    def like(t: Tensor, first: Sequence[int]) -> Output:
        if args.options.like_operands:
            return like_operand(t, t.shape[-1])
        return _like((*first, *t.shape[-2:]), t.stride(), t.dtype)

    results = [like(q, leading), like(args.k, key_leading), like(args.v, key_leading), None]
    gradients = dict(zip((slots.DQ, slots.DK, slots.DV, slots.DMASK), results, strict=True))
    if of_mask and mask is not None:
        shape = (*(1,) * (q.dim() - mask.dim()), *mask.shape)
        shape = shape if prod(shape[:-3]) == 1 else (*leading[:-1], *shape[-3:])
        gradients[slots.DMASK] = Output(shape, mask.dtype)
    dq, dk, dv, dmask = [_as_4d(args, g.view(slot)) if g else None for slot, g in gradients.items()]
    problem = problem._replace(dq=dq, dk=dk, dv=dv, dmask=dmask)
    operands = _inputs(args) | saved | gradients
    return Call(list(gradients.values()), [Task(family, problem, operands)])


def stocks_library(args: Args) -> str:
    dropout, causal, scale, grouped, _ = args.options
    return torch_switches.attention_backend(
        args.q, args.k, args.v, args.mask, dropout, causal, scale, grouped
    )


def _check(args: Args) -> None:
    q, k, v, mask, options = args.q, args.k, args.v, args.mask, args.options
    require_alike(q, k, v)
    require(q.dim() == k.dim() == v.dim() >= 2 + options.grouped, "the ranks differ, or are low")
    require_valid(q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2], "the sizes differ")
    require(k.shape[:-2] == v.shape[:-2], "the keys' and the values' leading sizes differ")
    require(all(t is None or t.numel() for t in (q, k, v, mask)), "an operand is empty")
    require(max(q.shape[-1], v.shape[-1]) <= MAX_HEAD_DIM, f"the head size is over {MAX_HEAD_DIM}")
    require(0 <= options.dropout < 1, "the dropout probability is not in [0, 1)")
    scale = options.scale
    require(scale is None or (isfinite(scale) and abs(scale) < 1e30), "the scale is out of range")
    if mask is not None:
        require(not options.causal, "there is both a mask and is_causal")
        fits = mask.dim() >= 2 and mask.dtype in (torch.bool, torch.float32, q.dtype)
        require_valid(fits and mask.device == q.device, "the mask's rank, dtype or device")


def _leading(q: Tensor, k: Tensor, grouped: bool) -> tuple[tuple[int, ...], ...]:
    """The broadcast sizes before the last two dimensions: those of q, and those of k and v."""
    if q.dim() == 2:
        return (), ()
    batch, heads, key_heads = tuple(map(max, q.shape[:-3], k.shape[:-3])), q.shape[-3], k.shape[-3]
    shared = heads % key_heads == 0 if grouped else key_heads in (1, heads)
    require(shared, "the keys' heads do not divide the queries' as the call allows")
    return (*batch, heads), (*batch, key_heads)


def _as_4d(args: Args, view: View) -> View:
    """An operand as [batch, heads, length, head_dim]."""
    shape, strides = (1, 1, *view.shape), (0, 0, *view.strides)
    (batch, *others) = merge_dimensions(shape[:-3], strides[:-3])
    require(not others, "one stride cannot walk the batch dimensions")
    view = view._replace(shape=(batch[0], *shape[-3:]), strides=(batch[1], *strides[-3:]))
    # The first of three dimensions may be the batch, and not the heads.
    return view.swapped() if args.q.dim() == 3 and len(args.q) == len(args.k) else view


def _like(shape: Sequence[int], order: Sequence[int], dtype: torch.dtype) -> Output:
    """A dense result with contiguous rows, whose other dimensions follow the strides `order`."""
    strides, stride = [1] * len(shape), shape[-1]
    for dim in sorted(range(len(shape) - 1), key=lambda d: (order[d] or inf, -d)):
        strides[dim], stride = stride, stride * shape[dim]
    return Output(shape, dtype, strides)


def like_operand(operand: Tensor, head_dim: int) -> Output:
    """A dense 4-D result with its heads and rows in the operand's order. Sizes may be symbolic."""
    batch, heads, rows, _ = operand.shape
    heads_inner = operand.stride(1) < operand.stride(2)
    inner = (head_dim, heads * head_dim) if heads_inner else (rows * head_dim, head_dim)
    return Output(
        (batch, heads, rows, head_dim), operand.dtype, (heads * rows * head_dim, *inner, 1)
    )
