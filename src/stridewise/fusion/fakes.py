"""PyTorch's fake tensors, which stand for a graph's values. Their names are private."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import statically_known_true

_torch: Any = torch


def new_mode() -> Any:
    """Its ops never run a real kernel."""
    return FakeTensorMode(allow_fallback_kernels=False, static_shapes=True)


def is_plain(value: Any) -> bool:
    """Whether it stands for an ordinary tensor, whose sizes do not depend on data."""
    if type(value) is not FakeTensor or value.layout != torch.strided:
        return False
    sizes = [*value.shape, *value.stride()]
    return all(isinstance(n, int) or n.node.hint is not None for n in sizes)


def is_plain_or_number(value: Any) -> bool:
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return value.node.hint is not None
    return is_plain(value)


def hints(sizes: Iterable[Any]) -> tuple[int, ...]:
    """Their values in the call that is being compiled. Asking adds no guard."""
    return tuple([n if isinstance(n, int) else int(n.node.hint) for n in sizes])


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """In every call that the graph will serve."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


def shares_memory(first: Any, second: Any) -> bool:
    return type(second) is FakeTensor and bool(_torch._C._is_alias_of(first, second))


def on_fakes(function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    fake = next(t for t in arguments if isinstance(t, FakeTensor))
    with fake.fake_mode:
        return function(*arguments, **named)


@contextlib.contextmanager
def on_real_tensors() -> Iterator[None]:
    with unset_fake_temporarily():
        yield
