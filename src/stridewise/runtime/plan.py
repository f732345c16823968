"""A recipe bound to compiled kernels on one device, ready to launch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch

from stridewise.runtime import torch_api
from stridewise.runtime.family import Candidate, Unsupported
from stridewise.runtime.recipe import Recipe
from stridewise.runtime.triton_api import Launcher

_SCRATCH_ALIGNMENT = 512


class Plan:
    def __init__(
        self,
        device: torch.device,
        candidate: Candidate,
        recipe: Recipe,
        launchers: list[Launcher],
        frugal: Callable[[], Plan] | None = None,
    ) -> None:
        """`frugal` makes the plan to use when there is no memory for this one's workspace."""
        self.candidate, self.solver, self.copies = candidate, candidate.solver, recipe.copies
        self.workspace_bytes = 0
        self._offsets = []
        for slot, nbytes in recipe.scratch.items():
            self._offsets.append((slot, self.workspace_bytes))
            self.workspace_bytes += -(-nbytes // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        self._padding = [0] * (max(recipe.scratch, default=0) + 1)
        self._device, self._index = device, device.index
        self._launchers, self._make_frugal = launchers, frugal
        self._frugal: Plan | None = None

    def run(self, addresses: list[int]) -> Plan:
        """Launch on the device's current stream, and return the plan that ran.

        `addresses` has the operands' addresses in the order of their slots.
        """
        index, stream = self._index, 0
        if index is not None:
            if torch_api.current_device() != index:
                with torch.cuda.device(index):
                    return self.run(addresses)
            stream = torch_api.current_stream(index)
        if self.workspace_bytes:
            try:
                workspace = torch.empty(
                    self.workspace_bytes, dtype=torch.uint8, device=self._device
                )
            except torch.OutOfMemoryError:
                if self._frugal is None and self._make_frugal is not None:
                    with contextlib.suppress(Unsupported):
                        self._frugal = self._make_frugal()
                if self._frugal is None:
                    raise
                return self._frugal.run(addresses)
            base, addresses = workspace.data_ptr(), addresses + self._padding
            for slot, offset in self._offsets:
                addresses[slot] = base + offset
        for launch in self._launchers:
            launch(addresses, stream)
        return self
