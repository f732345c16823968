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

from stridewise.core import torch_api, versions
from stridewise.core.torch_api import has_torch_function, may_be_checkpointed
from stridewise.runtime import settings
from stridewise.runtime.dispatch import recomputation
from stridewise.runtime.handle import interpreting

# Takes stock's kernel and returns ours, which passes on by itself whatever it does not take.
MakeKernel = Callable[..., Callable[..., Any]]
Test = Callable[[tuple[Any, ...], dict[str, Any]], bool]  # of a call's arguments

_library = torch.library.Library("aten", "IMPL")
_installed: set[tuple[str, str]] = set()
_lock = threading.Lock()


def override_backend(name: str, make: MakeKernel, *others: str, on_cpu: bool = True) -> None:
    """Replace an op below autograd. It must return exactly the strides and dtypes that stock does.

    `make` also gets stock's kernels for the `others`, which must not be replaced yet. `on_cpu` says
    that the CPU has such a backend op too, which the interpreter then takes.
    """
    for device in ("CUDA", "CPU") if on_cpu and interpreting() else ("CUDA",):
        _install(
            name, device, functools.partial(_backend_kernel, make, device, name, *others), False
        )


def _backend_kernel(make: MakeKernel, device: str, *names: str) -> Callable[..., Any]:
    keys = torch_api.BACKEND_KEYS[device]
    ours = make(*[functools.partial(_stock_kernel(name, device), keys) for name in names])

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not has_torch_function(args):
            return ours(*args, **kwargs)
        # A backward pass can bring a subclass here, which would see each look at a stride.
        with torch_api.without_torch_function():
            return ours(*args, **kwargs)

    return kernel


def override_composite(
    name: str,
    ours: Callable[..., Any],
    refuses: Test | None = None,
    is_random: Test | None = None,
    may_keep: bool = True,
) -> None:
    """Replace an op that is made of others, for plain eager calls only: tracers see stock.

    `ours` returns NotImplemented to pass a call on. `refuses` is a quicker way to that, and is
    asked of every call, plain or not. `is_random` says whether a call draws random numbers.
    `may_keep` says that `keep_channels_last` can change the layout of the op's result.
    """

    def make() -> Callable[..., Any]:
        stock = _stock_kernel(name, "CUDA")

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            wanted = settings.active is not None and not (refuses and refuses(args, kwargs))
            wanted = wanted and torch_api.is_plain_call(keys)
            random = is_random is not None and is_random(args, kwargs)
            if random or may_be_checkpointed():
                now = settings.snapshot() if wanted else None
                call = functools.partial(ours, *args, **kwargs)
                result = recomputation.follow(
                    name, (*args, *kwargs.values()), now, call, random, may_keep
                )
            else:
                result = ours(*args, **kwargs) if wanted else NotImplemented
            return stock(keys, *args, **kwargs) if result is NotImplemented else result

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
        if (name, key) in _installed or versions.unsupported_reason():
            return
        kernel = make()
        torch_api.hide_from_dynamo(kernel)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            _library.impl(name, kernel, key, with_keyset=with_keyset, allow_override=True)
        _installed.add((name, key))
