"""Installs kernels in PyTorch's dispatcher.

A kernel is registered once and never removed, since removing one while another thread runs the
op can crash the process. While Stridewise is disabled it passes every call on.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from stridewise.runtime import settings, torch_api
from stridewise.runtime.handle import interpreting

# An override takes stock's kernel, the dispatch keys and then the op's arguments. It returns
# NotImplemented to pass the call on.
Override = Callable[..., Any]

_library = torch.library.Library("aten", "IMPL")
_installed: set[tuple[str, str]] = set()
_lock = threading.Lock()


def override_backend(name: str, ours: Override) -> None:
    """Replace an op below autograd. It must return exactly the strides that stock does."""
    for device in ("CUDA", "CPU") if interpreting() else ("CUDA",):
        _install(name, device, device, ours)


def override_composite(name: str, ours: Override) -> None:
    """Replace an op that is made of others, for plain eager calls only: tracers see stock."""

    def guarded(stock: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        return (
            ours(stock, keys, *args, **kwargs) if torch_api.is_plain_call(keys) else NotImplemented
        )

    _install(name, "CompositeImplicitAutograd", "CUDA", guarded)


def _stock_kernel(name: str, device: str) -> Callable[..., Any]:
    try:
        return torch.library.get_kernel(f"aten::{name}", device).call_boxed
    except RuntimeError:

        def missing(*args: Any, **kwargs: Any) -> Any:
            raise NotImplementedError(f"PyTorch has no {device} kernel for aten::{name}")

        return missing


def _install(name: str, key: str, device: str, ours: Override) -> None:
    with _lock:
        if (name, key) in _installed:
            return
        stock, passing = _stock_kernel(name, device), settings.passing_threads

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if settings.active is not None and not (passing and threading.get_ident() in passing):
                result = ours(stock, keys, *args, **kwargs)
                if result is not NotImplemented:
                    return result
            return stock(keys, *args, **kwargs)

        torch_api.hide_from_dynamo(kernel)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            _library.impl(name, kernel, key, with_keyset=True, allow_override=True)
        _installed.add((name, key))
