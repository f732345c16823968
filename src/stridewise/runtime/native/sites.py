"""Lets the core serve a call that is no op of PyTorch's: one of `functional`, or a backward pass.

A site is a number that stands for a function and for all its arguments but the tensors. One op
takes a site and tensors, and is hooked as any other.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.runtime.native import activation, core
from stridewise.runtime.native.activation import SITES_OP, Hook
from stridewise.runtime.native.core import Kind

Results = Sequence[Tensor | None]

_MAX_TENSORS, _MAX_RESULTS = 10, 4
_MAX_SITES = 4096  # of each of the two sorts
_library = torch.library.Library("stridewise_core", "FRAGMENT")

# A backward pass may come at any time, so its site is permanent. These have positive numbers.
_permanent: dict[Hashable, int] = {}
_functions: dict[int, Callable[..., Results]] = {}
_serials = itertools.count(1)
_pending = threading.local()  # `call` is the explicit call that this thread is making


def permanent(key: tuple[object, ...], function: Callable[..., Results]) -> int | None:
    """The site of a function of tensors, which is not given its last ones if they are None. There
    is none once there are too many."""
    _install()
    if key not in _permanent and len(_permanent) < _MAX_SITES:
        _functions[site := next(_serials)] = function
        _permanent[key] = site
    return _permanent.get(key)


def call(
    function: Callable[..., object],
    key: Hashable,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: int = 1,
) -> object:
    """`function(*args, **kwargs)`, through the core. `key` is whatever else decides its memo."""
    if core.library is None:
        activation.start()
        activation.poll()
        return function(*args, **kwargs)
    values = [*args, *kwargs.values()]
    tensors = [value for value in values if isinstance(value, Tensor)]
    unusual = torch_api.has_torch_function(values) or torch_api.any_has_names(tensors)
    if unusual or not 0 < len(tensors) <= _MAX_TENSORS:
        return function(*args, **kwargs)
    # As text, 1 differs from 1.0 and from True, and a list can be hashed.
    others = repr([... if isinstance(value, Tensor) else value for value in values])
    _pending.call = functools.partial(function, *args, **kwargs)
    try:
        returned = _install()(_explicit(function, key, others, *kwargs), *tensors)
        return returned[0] if results == 1 else returned[:results]
    finally:
        _pending.call = None


@functools.lru_cache(_MAX_SITES)
def _explicit(*key: Hashable) -> int:
    return -next(_serials)


def _serve(site: int, *tensors: Tensor | None) -> Results:
    results = _pending.call() if site < 0 else _functions[site](*tensors)
    results = [results] if isinstance(results, Tensor) else results
    return *results, *[None] * (_MAX_RESULTS - len(results))


def _hook() -> Hook:
    tensors = ", ".join(f"Tensor? t{i}=None" for i in range(_MAX_TENSORS))
    _library.define(f"call(int site, {tensors}) -> ({', '.join(['Tensor'] * _MAX_RESULTS)})")
    return Hook(SITES_OP, "CPU", Kind.ALWAYS_ON, _serve, plain_only=True)


@functools.cache
def _install() -> Callable[..., Sequence[Tensor]]:
    """Gives the op's kernel, which is called directly, so that no mode or transform sees the op."""
    activation.register(SITES_OP, "CPU", _hook)
    return torch_api.kernel_of(SITES_OP, "CPU")
