"""Gives stock's layouts to an `inference_mode` block that begins inside a checkpoint.

Both passes of a checkpoint need one layout, since dropout draws its mask in memory order. Inference
mode hides from a call that it is in an autograd function, so only the block's start can tell.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch

from stridewise.core import torch_api
from stridewise.runtime import settings

_EXCLUDES = "_stridewise_excludes"


@functools.cache
def install() -> None:
    """Wraps `torch.inference_mode` for good, since a recomputation may come after `disable()`."""
    enter, leave = torch.inference_mode.__enter__, torch.inference_mode.__exit__
    # We cannot see the end of a block that began before the wrapping. Its thread therefore keeps
    # stock's layouts until it begins another block.
    unended = set[int]()
    if torch.is_inference_mode_enabled() and torch_api.is_called_by_autograd_function():
        unended.add(threading.get_ident())
        settings.exclude_here(1)

    @functools.wraps(enter)
    def enter_and_exclude(self: torch.inference_mode) -> None:
        if threading.get_ident() in unended and not torch.is_inference_mode_enabled():
            unended.clear()
            settings.exclude_here(-1)
        if torch_api.may_be_checkpointed():
            vars(self)[_EXCLUDES] = True
            settings.exclude_here(1)
        enter(self)

    @functools.wraps(leave)
    def leave_and_include(self: torch.inference_mode, *error: Any) -> None:
        leave(self, *error)
        if vars(self).pop(_EXCLUDES, False):
            settings.exclude_here(-1)

    torch_api.hide_from_dynamo(enter_and_exclude)
    torch_api.hide_from_dynamo(leave_and_include)
    torch.inference_mode.__enter__ = enter_and_exclude  # type: ignore[method-assign]
    torch.inference_mode.__exit__ = leave_and_include  # type: ignore[method-assign, assignment]
