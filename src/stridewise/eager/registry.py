"""Installs kernels in PyTorch's dispatcher.

A kernel is registered once and never removed, since removing one while another thread runs the
op can crash the process. While Stridewise is disabled it passes every call on.
"""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from stridewise.runtime import settings, torch_api
from stridewise.runtime.handle import interpreting

# Takes stock's kernel and returns ours, which passes on by itself whatever it does not take.
MakeKernel = Callable[..., Callable[..., Any]]

_library = torch.library.Library("aten", "IMPL")
_installed: set[tuple[str, str]] = set()
_lock = threading.Lock()


def override_backend(name: str, make: MakeKernel, *others: str) -> None:
    """Replace an op below autograd. It must return exactly the strides that stock does.

    `make` also gets stock's kernels for the `others`, which must not be replaced yet.
    """
    for device in ("CUDA", "CPU") if interpreting() else ("CUDA",):
        _install(
            name, device, functools.partial(_backend_kernel, make, device, name, *others), False
        )


def _backend_kernel(make: MakeKernel, device: str, *names: str) -> Callable[..., Any]:
    keys = torch_api.BACKEND_KEYS[device]
    return make(*[functools.partial(_stock_kernel(name, device), keys) for name in names])


def override_composite(
    name: str, ours: Callable[..., Any], refuses: Callable[..., bool] | None = None
) -> None:
    """Replace an op that is made of others, for plain eager calls only: tracers see stock.

    `ours` returns NotImplemented to pass a call on. `refuses(args, kwargs)` is a quicker way to
    that, and is asked of every call, plain or not.
    """

    def make() -> Callable[..., Any]:
        stock = _stock_kernel(name, "CUDA")

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            wanted = settings.active is not None and not (refuses and refuses(args, kwargs))
            if wanted and torch_api.is_plain_call(keys):
                result = ours(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            return stock(keys, *args, **kwargs)

        return kernel

    _install(name, "CompositeImplicitAutograd", make, True)


def _stock_kernel(name: str, device: str) -> Callable[..., Any]:
    try:
        return torch.library.get_kernel(f"aten::{name}", device).call_boxed
    except RuntimeError:

        def missing(*args: Any, **kwargs: Any) -> Any:
            raise NotImplementedError(f"PyTorch has no {device} kernel for aten::{name}")

        return missing


def _install(name: str, key: str, make: Callable[[], Any], with_keyset: bool) -> None:
    with _lock:
        if (name, key) in _installed:
            return
        kernel = make()
        torch_api.hide_from_dynamo(kernel)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            _library.impl(name, kernel, key, with_keyset=with_keyset, allow_override=True)
        _installed.add((name, key))
