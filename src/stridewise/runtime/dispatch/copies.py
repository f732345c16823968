"""Notices the layout copies that PyTorch, or the program itself, makes.

Every such copy goes through `aten::copy_`, also from C++. We hook that op under a dispatch key that
nothing else uses, and that only the watching thread and its backward passes switch on. So no other
op is dispatched differently, and a call outside a watch pays nothing.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.runtime import settings

Listener = Callable[[Tensor], None]

_NUMBERS = {float: torch.float64, complex: torch.complex128}
_listeners: list[Listener] = []


@contextlib.contextmanager
def watching(listener: Listener) -> Iterator[None]:
    """Calls `listener` with the source of each layout copy."""
    _install()
    _listeners.append(listener)
    try:
        with torch_api.spare_key_on():
            yield
    finally:
        _listeners.remove(listener)


@functools.cache
def _install() -> tuple[torch.library.Library, ...]:
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, torch_api.SPARE_KEY)
    torch_api.hide_from_dynamo(_copy)
    aten.impl("copy_", _copy, torch_api.SPARE_KEY, with_keyset=True)
    return others, aten


def _copy(keys: Any, target: Tensor, source: Any, *rest: Any) -> Any:
    if not isinstance(source, Tensor):  # a wrapped number arrives as a Python scalar
        source = torch.tensor(source, dtype=_NUMBERS.get(type(source)), device="cpu")
    elif settings.is_users() and _changes_layout(target, source):
        for listener in tuple(_listeners):
            listener(source)
    below = torch_api.without_spare_key(keys)
    return torch.ops.aten.copy_.default.redispatch(below, target, source, *rest)


def _changes_layout(target: Tensor, source: Tensor) -> bool:
    """Whether the copy reorders the dimensions, or does nothing but close gaps."""
    pair = (target, source)
    if not all(torch_api.is_ordinary(t) and t.layout == torch.strided for t in pair):
        return False
    if target.device != source.device or target.shape != source.shape or target.is_meta:
        return False
    dims = [dim for dim, size in enumerate(source.shape) if size > 1]
    if source.numel() == 0 or not all(map(source.stride, dims)):
        return False  # it fills the target from an expanded tensor
    if sorted(dims, key=target.stride) != sorted(dims, key=source.stride):
        return True
    return target.dtype == source.dtype and _is_dense(target) and not _is_dense(source)


def _is_dense(tensor: Tensor) -> bool:
    reach = sum([(n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True)])
    return reach + 1 == tensor.numel()
