"""The recurrent layers' ATen entry points. They are composites, above the vendor's own ops."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.core import torch_api, torch_switches
from stridewise.core.errors import require, require_valid
from stridewise.ops.rnn import layers, policy
from stridewise.ops.rnn.family import family
from stridewise.ops.rnn.problem import GATE_COUNTS
from stridewise.runtime import isolation, settings
from stridewise.runtime.dispatch import hooks, planner, tracing
from stridewise.runtime.handle import handle_for
from stridewise.runtime.native import memos
from stridewise.runtime.settings import Choice, Settings

Results = tuple[Tensor, ...] | None


@functools.cache
def _cudnns_autocast(dtype: torch.dtype, given: torch.dtype, device: torch.device) -> torch.dtype:
    """Some versions of PyTorch give cuDNN fp16, whatever autocast's dtype is."""
    with isolation.isolated(), torch.autocast("cuda", dtype), torch.no_grad():
        x = torch.zeros(1, 1, 1, device=device, dtype=given)
        w = torch.zeros(2, 1, 1, device=device, dtype=torch.float32)
        return torch.rnn_tanh(x, x, [*w], False, 1, 0.0, False, False, False)[0].dtype


def _autocast_dtype(x: Tensor, state: Sequence[Tensor]) -> torch.dtype:
    dtype = torch.get_autocast_dtype(x.device.type)
    if dtype == torch.float16 or not (x.is_cuda and torch_switches.cudnn_enabled()):
        return dtype
    if not torch.version.hip:
        return _cudnns_autocast(dtype, x.dtype, x.device)
    is_miopens = x.dtype != torch.bfloat16 and len({t.shape for t in state}) == 1
    return torch.float16 if is_miopens else dtype


def _competes_with_cudnn(x: Tensor, choice: Choice) -> bool:
    has_cudnn = x.is_cuda and not torch.version.hip and torch_switches.cudnn_enabled()
    is_auto = has_cudnn and choice.backend == "auto"
    return is_auto and not planner.is_tuned(handle_for(x.get_device()), family, choice)


def _rows(
    cell: str, x: Tensor, sizes: Sequence[int], hx: Any, weights: Sequence[Tensor], *options: Any
) -> Results:
    has_biases, count, dropout, training, bidirectional = options
    state = [hx] if isinstance(hx, Tensor) else hx
    choice = settings.choice_here("rnn")
    if choice is None or not torch_api.are_plain(x, *state, *weights):
        return None
    require(choice.backend in ("auto", "triton"), f"the rnn backend is set to {choice.backend}")
    is_autocast = torch.is_autocast_enabled(x.device.type)
    is_mixed = is_autocast and cell == "gru" and not x.is_cuda
    require(not is_mixed, "under the CPU's autocast, stock keeps a GRU's state in its own dtype")
    dtype = _autocast_dtype(x, state) if is_autocast else x.dtype
    if _competes_with_cudnn(x, choice) and state and state[-1].dim() == 3:
        trains = torch_api.is_recording(x, *state, *weights)
        policy.require_worthwhile(cell, dtype, len(sizes), state[-1].shape, trains)
    stack = layers.Stack(
        cell, sizes, has_biases, count, dropout * training, 1 + bidirectional, choice
    )
    if is_autocast:
        [x], state, weights = (
            [t.to(dtype) if t.is_floating_point() and t.itemsize <= 4 else t for t in tensors]
            for tensors in ([x], state, weights)
        )
    with torch.autocast(x.device.type, enabled=False) if is_autocast else contextlib.nullcontext():
        results = layers.run(stack, x, state, weights)
    memos.abandon()  # the core guards neither the switch of TF32 nor a packed sequence's sizes
    return results


def _padded(cell: str, x: Tensor, hx: Any, weights: Sequence[Tensor], *options: Any) -> Results:
    *others, batch_first = options
    require_valid(x.dim() == 3, "the input has the wrong rank")
    x = x.transpose(0, 1) if batch_first else x
    steps, batch, _ = x.shape
    rows = x.flatten(0, 1)
    if (results := _rows(cell, rows, [batch] * steps, hx, weights, *others)) is None:
        return None
    if tracing.is_open() and rows.data_ptr() != x.data_ptr():
        tracing.count_copy("a recurrent layer reads its input a step at a time")
    y = torch_api.reshaped_result(results[0], (steps, batch, -1))
    return y.transpose(0, 1) if batch_first else y, *results[1:]


def _packed(cell: str, x: Tensor, sizes: Tensor, *rest: Any) -> Results:
    fits = sizes.is_cpu and sizes.dtype == torch.int64 and sizes.dim() == 1 and len(sizes)
    require_valid(fits and x.dim() == 2, "it is not a packed sequence")
    return _rows(cell, x, sizes.tolist(), *rest)


def _drops(first: int, *args: Any) -> bool:
    layer_count, dropout, training = args[first : first + 3]
    return bool(layer_count > 1 and dropout and training)


def install(active: Settings, ours: bool) -> None:
    for cell in GATE_COUNTS if ours else ():
        for overload, read, first in (("input", _padded, 4), ("data", _packed, 5)):
            call, is_random = functools.partial(read, cell), functools.partial(_drops, first)
            hooks.override_composite(
                f"{cell}.{overload}", "rnn", call, is_random, may_keep=False, with_lengths=True
            )
