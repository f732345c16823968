"""A recipe bound to compiled kernels on one device, ready to launch."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stridewise.core import torch_api
from stridewise.core.errors import Unsupported
from stridewise.core.family import Candidate
from stridewise.core.recipe import Recipe
from stridewise.runtime.jit.triton_api import Launcher
from stridewise.runtime.launch.cuda_driver import DriverKernel
from stridewise.runtime.launch.cuda_graphs import replays

Ints = Sequence[int]

_SCRATCH_ALIGNMENT = 512
_serials = itertools.count(1)


class NoWorkspace(torch.OutOfMemoryError):
    """Nothing was launched, because the workspace could not be allocated."""


class Result(NamedTuple):
    """A tensor that a plan fills."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    slot: int


class Plan:
    def __init__(
        self,
        device: torch.device,
        candidate: Candidate,
        recipe: Recipe,
        launches: Sequence[tuple[Any, Launcher]],
        no_workspace: Callable[[], Plan] | None = None,
    ) -> None:
        """`launches` has each kernel with its launcher. `no_workspace` makes the plan to use when
        there is no memory for this one's workspace."""
        self.candidate, self.solver, self.copies = candidate, candidate.solver, recipe.copies
        self.workspace_bytes = 0
        self._offsets = []
        for slot, nbytes in recipe.scratch.items():
            self._offsets.append((slot, self.workspace_bytes))
            self.workspace_bytes += -(-nbytes // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        self._padding = [0] * (max(recipe.scratch, default=0) + 1)
        self._device, self._index = device, device.index
        self._launches, self._make_without_workspace = launches, no_workspace
        self._without_workspace: Plan | None = None
        may_replay = len(launches) > 1 and type(launches[0][0]) is DriverKernel
        self._serial = next(_serials) if may_replay else 0  # this plan's part of a graph's key
        # An entry calls `start(addresses, stream(0))`, which returns the plan that ran, or None for
        # this one. With a single GPU, `start` skips the test for the current device.
        self.memory: Any = self
        self.start: Any = lambda addresses, _: self.run(addresses)
        self.stream: Callable[[int], int] = int
        if device.index == 0 and torch.cuda.device_count() == 1:
            single = len(launches) == 1 and not self.workspace_bytes
            self.memory, self.stream = torch_api, torch_api.current_stream
            self.start = launches[0][1] if single else self._launch

    def run(self, addresses: Ints) -> Plan:
        """Launch on the device's current stream, and return the plan that ran.

        `addresses` has the operands' addresses in the order of their slots.
        """
        if self._is_current():
            return self._launch(addresses, torch_api.current_stream(self._index))
        if self._index is None:
            return self._launch(addresses, 0)
        with torch.cuda.device(self._index):
            return self._launch(addresses, torch_api.current_stream(self._index))

    def empty(self, shape: Ints, strides: Ints, dtype: torch.dtype) -> Tensor:
        """As `torch_api.empty`, but on the plan's device even if that is not the current one."""
        if self._is_current():
            return torch_api.empty(shape, strides, dtype)  # type: ignore[no-any-return]
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def produce(self, result: Result, addresses: list[int]) -> Tensor:
        """As `run`, after allocating the result."""
        tensor = self.memory.empty(*result[:3])
        addresses[result.slot] = tensor.data_ptr()
        self.start(addresses, self.stream(0))
        return tensor  # type: ignore[no-any-return]

    def _is_current(self) -> bool:
        return self._index is not None and bool(torch_api.current_device() == self._index)

    def _launch(self, addresses: Ints, stream: int) -> Plan:
        base = 0
        if self.workspace_bytes:
            try:
                workspace = self._allocate_workspace()
            except torch.OutOfMemoryError:
                if self._without_workspace is None and self._make_without_workspace is not None:
                    with contextlib.suppress(Unsupported):
                        self._without_workspace = self._make_without_workspace()
                if self._without_workspace is None:
                    raise NoWorkspace("there is no memory for the workspace") from None
                return self._without_workspace._launch(addresses, stream)
            base = workspace.data_ptr()
        key = None
        # The profiler cannot tell which op a graph's kernels belong to.
        if self._serial and not stream and not torch_api.is_profiling():
            key = (self._serial, base, *addresses)
            if replays.replay(key):
                return self
        filled = [*addresses, *self._padding]
        for slot, offset in self._offsets:
            filled[slot] = base + offset
        for _, launch in self._launches:
            launch(filled, stream)
        if key:
            replays.note(key, self._launches, filled)
        return self

    def _allocate_workspace(self) -> Any:
        if self._index is None:
            return torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self._device)
        return torch_api.empty((self.workspace_bytes,), (1,), torch.uint8)
