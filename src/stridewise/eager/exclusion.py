"""A module that stays channels-first in a channels-last model, for the sake of `.view`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from stridewise.runtime import settings
from stridewise.runtime.tensors import is_channels_last
from stridewise.runtime.torch_api import map_tensors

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


def _channels_first(tensor: Tensor) -> Tensor:
    return (
        tensor.contiguous()
        if tensor.layout == torch.strided and is_channels_last(tensor)
        else tensor
    )


def _enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():  # a compiled graph has stock's strides anyway
        settings.exclude_here(1)
    return map_tensors(_channels_first, (args, kwargs))


def _leave(module: nn.Module, args: Any, output: Any) -> Any:
    if not torch.compiler.is_compiling():
        settings.exclude_here(-1)
    return map_tensors(_channels_first, output)
