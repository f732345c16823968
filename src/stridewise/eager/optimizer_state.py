"""Keeps every optimizer's state in the layout of its parameters.

A fused optimizer walks a parameter and its state in memory order, so in two layouts it pairs the
wrong elements, or raises. State is laid out when it is loaded, and before a step if a model has
been converted or the state has been replaced since the last one.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from stridewise.core.torch_api import is_ordinary, map_tensors, outside_dynamo

# For each optimizer whose state is laid out: a weak reference to one tensor of that state, or None
# if it has none. Whatever way a program has of replacing the state replaces that tensor too.
_checked = WeakIdKeyDictionary()
_converted = threading.Event()  # set once we have changed any weight's layout


@functools.cache
def install() -> None:
    """For the rest of the process, since converted weights outlive `disable()`."""
    restore = Optimizer.__setstate__

    # Every `load_state_dict` ends here, and PyTorch has no process-wide hook for it. The next step
    # would be too late if it is compiled.
    @functools.wraps(restore)
    def restore_and_match(self: Optimizer, state: dict[str, object]) -> None:
        restore(self, state)
        if "state" in state and "param_groups" in state:
            _match(self)

    Optimizer.__setstate__ = restore_and_match  # type: ignore[method-assign]
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def layouts_changed() -> None:
    """Has every optimizer looked at again before its next step."""
    _converted.set()
    _checked.clear()


def is_elementwise(value: object, parameter: Tensor, fused: bool = False) -> bool:
    """Whether the value is state with a number of its own for each element of the parameter.

    Quantised state is scaled by blocks of memory, and a piece of a flat buffer has to stay in it.
    A fused optimizer of PyTorch's has no such buffer: there, the piece is a checkpoint's.
    """
    return (
        isinstance(value, Tensor)
        and is_ordinary(value)
        and value.shape == parameter.shape
        and (value.is_floating_point() or value.is_complex())
        and value.itemsize > 1
        and (fused or value._base is None or value._base.numel() <= value.numel())
    )


def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if not _is_traced(optimizer):
        _match_if_changed(optimizer)


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if not _is_traced(optimizer):
        _accept_own_state(optimizer)


def _is_traced(optimizer: Optimizer) -> bool:
    """A compiled step follows strides and needs no graph break of ours. A fused one is never
    compiled, and breaks the graph anyway."""
    return torch.compiler.is_compiling() and not _is_fused(optimizer)


def _is_fused(optimizer: Optimizer) -> bool:
    return any(group.get("fused") for group in optimizer.param_groups)


@outside_dynamo
def _match_if_changed(optimizer: Optimizer) -> None:
    known = _checked.get(optimizer, False)
    if known is False or (known and known()) is not _first_tensor(optimizer):
        _match(optimizer)
        _note(optimizer)


@outside_dynamo
def _accept_own_state(optimizer: Optimizer) -> None:
    """State that a step has made is as its optimizer wants it."""
    known = _checked.get(optimizer, False)
    if known is not False and (known and known()) is not _first_tensor(optimizer):
        _note(optimizer)


def _note(optimizer: Optimizer) -> None:
    tensor = _first_tensor(optimizer)
    _checked[optimizer] = None if tensor is None else weakref.ref(tensor)


def _entries(optimizer: Optimizer) -> Iterator[tuple[Any, dict[Any, Any]]]:
    """A wrapper may have no state, and some optimizers keep counters beside the parameters'."""
    for parameter, entry in getattr(optimizer, "state", {}).items():
        if isinstance(entry, dict):
            yield parameter, entry


def _first_tensor(optimizer: Optimizer) -> Tensor | None:
    for _, entry in _entries(optimizer):
        for value in entry.values():
            if isinstance(value, Tensor) and value.dim():
                return value
    return None


def _match(optimizer: Optimizer) -> None:
    """Replaces tensors and changes none, since the checkpoint that was loaded may share them."""
    pytorchs = type(optimizer).__module__.startswith("torch.optim.")
    if not (pytorchs or _converted.is_set() or _is_fused(optimizer)):
        return  # the layouts are the program's own, and its optimizer may rely on them
    for parameter, entry in _entries(optimizer):
        if isinstance(parameter, Tensor) and is_ordinary(parameter) and parameter.dim() > 2:
            like = functools.partial(_like, parameter, _is_fused(optimizer))
            for name, value in entry.items():
                entry[name] = map_tensors(like, value)


def _like(parameter: Tensor, fused: bool, value: Tensor) -> Tensor:
    if not is_elementwise(value, parameter, fused) or value.stride() == parameter.stride():
        return value
    strides = torch.empty_like(parameter, device="meta").stride()  # without a slice's gaps
    if value.stride() == strides:
        return value
    with torch.inference_mode(value.is_inference()), _outside_capture(value):
        return value.new_empty_strided(value.shape, strides).copy_(value)


@contextlib.contextmanager
def _outside_capture(value: Tensor) -> Iterator[None]:
    """A captured copy would put the old state back at each replay of the CUDA graph."""
    if value.is_cuda and torch.cuda.is_current_stream_capturing():
        stream = torch.cuda.default_stream(value.device)
        value.record_stream(stream)
        with torch.cuda.stream(stream):
            yield
    else:
        yield
