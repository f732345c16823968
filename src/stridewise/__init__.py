"""PyTorch's GPU primitives in Python and Triton. `stridewise.enable()` switches them on."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stridewise import backends, functional
    from stridewise.blocks.switch import fuse, unfuse
    from stridewise.eager.conversion import channels_first, channels_last
    from stridewise.eager.switch import disable, enable, enabled
    from stridewise.runtime.dispatch.tracing import trace

__version__ = "0.1.0"
__all__ = [
    "backends",
    "channels_first",
    "channels_last",
    "disable",
    "enable",
    "enabled",
    "functional",
    "fuse",
    "trace",
    "unfuse",
]

# Loaded on first use, so that the command line and the compile workers start without PyTorch.
_HOMES = {
    "channels_first": "eager.conversion",
    "channels_last": "eager.conversion",
    "disable": "eager.switch",
    "enable": "eager.switch",
    "enabled": "eager.switch",
    "fuse": "blocks.switch",
    "trace": "runtime.dispatch.tracing",
    "unfuse": "blocks.switch",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'stridewise' has no attribute {name!r}")
    importlib.import_module("torch")  # whole, before any of ours: `stridewise run` enables then
    module = importlib.import_module(f"stridewise.{_HOMES.get(name, name)}")
    return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
