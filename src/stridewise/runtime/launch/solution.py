"""A recipe bound to compiled kernels on one device, ready to launch."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.family import Candidate
from stridewise.core.recipe import Recipe, Scalar
from stridewise.core.view import cdiv
from stridewise.runtime.launch.parameters import BoundKernel, Scalars

_SCRATCH_ALIGNMENT = 512


def allocate(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Every output and workspace comes from here. `device` is the current one."""
    return torch_api.empty[device.type](shape, strides, dtype)


def stream_of(device: torch.device) -> int:
    return 0 if device.index is None else int(torch_api.current_stream(device.index))


class Solution:
    def __init__(
        self,
        device: torch.device,
        candidate: Candidate,
        recipe: Recipe,
        launches: Sequence[BoundKernel],
    ) -> None:
        self.device, self.candidate, self.launches = device, candidate, launches
        self.copies, self.workspace_bytes = recipe.copies, 0
        self.offsets: dict[int, int] = {}  # within the workspace, by slot
        for slot, nbytes in recipe.scratch.items():
            self.offsets[slot] = self.workspace_bytes
            self.workspace_bytes += cdiv(nbytes, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        self._padding = [0] * (max(recipe.scratch, default=0) + 1)

    def launch(self, addresses: Sequence[int], workspace: int, scalars: Scalars) -> None:
        """Launches on the current stream of the device, which must be the current one.

        `addresses` has the operands' addresses in the order of their slots.
        """
        stream = stream_of(self.device)
        filled = [*addresses, *self._padding]
        for slot, offset in self.offsets.items():
            filled[slot] = workspace + offset
        for bound in self.launches:
            bound.launch(filled, scalars, stream)

    def run(self, addresses: Sequence[int]) -> None:
        """Launches a trial, which has no plan to allocate the workspace or to give the scalars."""
        index, nbytes = self.device.index, self.workspace_bytes
        with contextlib.nullcontext() if index is None else torch.cuda.device(index):
            workspace = allocate((nbytes,), (1,), torch.uint8, self.device) if nbytes else None
            scalars: Scalars = defaultdict(Scalar("").__float__)
            self.launch(addresses, 0 if workspace is None else workspace.data_ptr(), scalars)


class Step(NamedTuple):
    """A solution within a plan."""

    solution: Solution
    operands: tuple[int | None, ...]  # for each slot, the value whose address fills it
    shifts: Mapping[int, int] = {}  # bytes to add to that address, by slot
