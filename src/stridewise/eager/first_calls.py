"""Acts on each module of a program when it is first called, and costs its later calls nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from stridewise.core import notices, torch_modules
from stridewise.core.torch_modules import CALL_OVERRIDE
from stridewise.runtime import settings

_actions: list[Callable[[nn.Module], None]] = []


def add(action: Callable[[nn.Module], None]) -> None:
    """An action may give the module a call of its own, under `CALL_OVERRIDE`."""
    _actions.append(action)
    setattr(nn.Module, CALL_OVERRIDE, _first_call)


def _first_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not settings.is_users():
        return torch_modules.call_unfused(module, *args, **kwargs)
    for action in _actions:
        with notices.dispensable("preparing a module"):
            action(module)
    own = vars(module).setdefault(CALL_OVERRIDE, None)
    return own(*args, **kwargs) if own else torch_modules.call_unfused(module, *args, **kwargs)
