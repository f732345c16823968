"""A module that stays channels-first in a channels-last model, for the sake of `.view`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from stridewise.core.tensors import is_channels_last
from stridewise.core.torch_api import map_tensors
from stridewise.eager import guards, optimizer_state
from stridewise.runtime import settings

_HOOKS = "_stridewise_excluded"


def mark(module: nn.Module, excluded: bool) -> None:
    for hook in module.__dict__.pop(_HOOKS, ()):
        hook.remove()
    if excluded:
        hooks = (
            module.register_forward_pre_hook(_enter, with_kwargs=True, prepend=True),
            module.register_forward_hook(_leave, always_call=True),
        )
        module.__dict__[_HOOKS] = hooks


def _channels_first(value: Any) -> Any:
    """Of a tensor or a tuple. A list or dictionary may be there for the module to fill."""
    if type(value) is tuple:
        return tuple([_channels_first(item) for item in value])
    strided = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
    return value.contiguous() if strided and is_channels_last(value) else value


def _enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():  # a compiled graph has stock's strides anyway
        settings.exclude_here(1)
    return _channels_first(args), {name: _channels_first(value) for name, value in kwargs.items()}


def _leave(module: nn.Module, args: Any, output: Any) -> Any:
    if not torch.compiler.is_compiling():
        settings.exclude_here(-1)
    return map_tensors(_channels_first, output)


# Unpickling a model with an excluded module imports this one, and runs nothing else of ours.
guards.install()
optimizer_state.install()
