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
from torch import Tensor

from stridewise.core import torch_api, versions
from stridewise.core.torch_api import has_torch_function, may_be_checkpointed
from stridewise.runtime import settings
from stridewise.runtime.dispatch import dispatcher, recomputation
from stridewise.runtime.dispatch.operator import A, AtenKernel, Entry, Operator
from stridewise.runtime.handle import interpreting

_library = torch.library.Library("aten", "IMPL")
_installed: set[tuple[str, str]] = set()
_lock = threading.Lock()


def install(*operators: Operator[Any]) -> None:
    """Hooks the operators' ATen entry points."""
    for entry in [entry for operator in operators for entry in operator.entries]:
        override_backend(entry.aten, functools.partial(_hook, entry), entry.on_cpu)


def _hook(entry: Entry[A], stock: AtenKernel) -> AtenKernel:
    family, stock = entry.operator.family.name, entry.adapt_stock(stock)
    defaults = torch_api.defaults_of(entry.aten)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if (choice := settings.choice_here(family)) is None:
            return stock(*args, **kwargs)

        def ours() -> Any:
            raw = (*args, *[kwargs.get(name, value) for name, value in defaults[len(args) :]])
            given = entry.before(*raw) if entry.before else raw
            outputs = dispatcher.run(entry, entry.op, given, choice, stock)
            outputs = entry.after(outputs, *raw) if entry.after else outputs
            return outputs[0] if len(outputs) == 1 else tuple(outputs)

        return dispatcher.or_else(entry.op, family, ours, lambda: stock(*args, **kwargs), False)

    return kernel


def override_backend(
    name: str, make: Callable[[AtenKernel], AtenKernel], on_cpu: bool = True
) -> None:
    """Replaces an op below autograd, by what `make` makes of stock's kernel. That must return
    exactly the strides and dtypes that stock does."""

    def make_for(device: str) -> AtenKernel:
        ours = make(functools.partial(_stock_kernel(name, device), torch_api.BACKEND_KEYS[device]))

        def kernel(*args: Any, **kwargs: Any) -> Any:
            if not has_torch_function(args):
                return ours(*args, **kwargs)
            # A backward pass can bring a subclass here, which would see each look at a stride.
            with torch_api.without_torch_function():
                return ours(*args, **kwargs)

        return kernel

    for device in ("CUDA", "CPU") if on_cpu and interpreting() else ("CUDA",):
        _install(name, device, functools.partial(make_for, device), False)


def override_composite(
    name: str,
    family: str,
    ours: Callable[..., Tensor | None],
    is_random: Callable[..., bool] | None = None,
    may_keep: bool = True,
) -> None:
    """Replaces an op that is made of others, for plain eager calls only: tracers see stock.

    `ours` passes a call on by raising `Unsupported`, or by giving None if a backend op will trace
    it. `is_random` says whether a call with these arguments draws random numbers. `may_keep` says
    that `keep_channels_last` can change the layout of the op's result.
    """

    def make() -> AtenKernel:
        stock = _stock_kernel(name, "CUDA")

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            wanted = settings.active is not None and torch_api.is_plain_call(keys)
            random = is_random is not None and is_random(*args)
            if not (wanted or random or may_be_checkpointed()):
                return stock(keys, *args, **kwargs)

            def served() -> Tensor | None:
                return ours(*args, **kwargs) if args[0].is_cuda or interpreting() else None

            def followed() -> Tensor | None:
                if not (random or may_be_checkpointed()):
                    return served()
                now, arguments = settings.snapshot() if wanted else None, (*args, *kwargs.values())
                return recomputation.follow(name, arguments, now, served, random, may_keep)

            theirs = functools.partial(stock, keys, *args, **kwargs)
            return dispatcher.or_else(name, family, followed, theirs, False)

        return kernel

    _install(name, "CompositeImplicitAutograd", make, True)


def _stock_kernel(name: str, device: str) -> AtenKernel:
    try:
        return torch.library.get_kernel(f"aten::{name}", device).call_boxed
    except RuntimeError:

        def missing(*args: Any, **kwargs: Any) -> Any:
            raise NotImplementedError(f"PyTorch has no {device} kernel for aten::{name}")

        return missing


def _install(name: str, key: str, make: Callable[[], AtenKernel], with_keyset: bool) -> None:
    with _lock:
        if (name, key) in _installed or not versions.is_supported():
            return
        kernel = make()
        torch_api.hide_from_dynamo(kernel)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            _library.impl(name, kernel, key, with_keyset=with_keyset, allow_override=True)
        _installed.add((name, key))
