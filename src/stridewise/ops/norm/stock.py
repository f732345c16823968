"""The layouts and dtypes of stock's norms, where they depend on the device or on the version."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stridewise.core.tensors import CHANNELS_LAST_BY_RANK, looks_channels_last
from stridewise.runtime import isolation
from stridewise.runtime.native import memos


class _GroupNorm(NamedTuple):
    keeps_channels_last: bool
    saves_fp32: bool  # whether it saves fp32 statistics for a 16-bit input


@functools.cache
def _group_norm_on(device: torch.device) -> _GroupNorm:
    """Probes PyTorch's group norm, since its behaviour differs between versions."""
    with isolation.isolated():
        x = torch.zeros(1, 2, 2, 2, dtype=torch.float16, device=device)
        y = torch.group_norm(x.movedim(-1, 1), 1)
        mean = torch.native_group_norm(x, None, None, 1, 2, 4, 1, 1e-5)[1]
    return _GroupNorm(y.stride(1) == 1, mean.dtype == torch.float32)


def suggested_format(x: Tensor) -> torch.memory_format:
    """As `Tensor::suggest_memory_format`."""
    if x.dim() in CHANNELS_LAST_BY_RANK and x.stride(1) <= x.stride(-1) and looks_channels_last(x):
        return CHANNELS_LAST_BY_RANK[x.dim()]
    return torch.contiguous_format


def group_norm_format(x: Tensor) -> torch.memory_format:
    """The layout that group norm gives its results, and into which it first copies its input."""
    suggested = suggested_format(x)
    if suggested == torch.contiguous_format or _group_norm_on(x.device).keeps_channels_last:
        return suggested
    return torch.contiguous_format


def group_norm_saves_fp32(x: Tensor) -> bool:
    return _group_norm_on(x.device).saves_fp32


def rounded(statistics: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Rounds to the 16-bit dtype that stock saves, so that either side can take the backward pass.
    `unrounded` finds the fp32 originals for as long as the first copy's storage lives."""
    copies = [statistic.to(dtype) for statistic in statistics]
    memory: Any = copies[0].untyped_storage()
    memory.stridewise_fp32 = {_identity(*copies): statistics}
    return copies


def unrounded(mean: Tensor | None, rstd: Tensor | None) -> Sequence[Tensor | None]:
    if mean is None or rstd is None or mean.dtype == torch.float32:
        return mean, rstd
    memos.abandon()  # no guard tells whether these have originals
    originals: dict[object, Sequence[Tensor | None]]
    originals = getattr(mean.untyped_storage(), "stridewise_fp32", {})
    return originals.get(_identity(mean, rstd), (mean, rstd))


def _identity(*tensors: Tensor) -> object:
    return tuple([(tensor.data_ptr(), tensor.shape) for tensor in tensors])
