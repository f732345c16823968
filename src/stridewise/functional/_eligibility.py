"""What the dispatcher would see to, had a call come through it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stridewise.ops.families import selection
from stridewise.runtime import settings, torch_api
from stridewise.runtime.handle import interpreting


def may_be_ours(x: Tensor, w: Tensor, *optional: Tensor | None) -> bool:
    """Whether the call is eager, on plain floating-point tensors of a device that we serve."""
    if torch.compiler.is_compiling() or not torch_api.are_plain(x, w, *optional):
        return False
    if x is None or w is None:
        return False
    on_device = x.is_cuda or (x.is_cpu and interpreting())
    return on_device and w.device == x.device and x.is_floating_point()


def autocast(*tensors: Tensor | None) -> tuple[Any, ...]:
    """As autocast passes them to a matrix product. The first is present."""
    device = tensors[0].device.type  # type: ignore[union-attr]
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t
        for t in tensors
    )


def choice_for(family: str) -> settings.Choice:
    """Also while Stridewise is disabled."""
    return settings.choices.get(family) or selection.choice(family)
