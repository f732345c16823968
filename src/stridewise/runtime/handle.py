"""One handle for each device: its architecture, its loaded kernels and its plans."""

from __future__ import annotations

import functools
import importlib.util
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from stridewise.runtime import arch as archs
from stridewise.runtime.cuda_driver import DriverKernel
from stridewise.runtime.family import Candidate, Unsupported
from stridewise.runtime.plan import Plan
from stridewise.runtime.recipe import Recipe
from stridewise.runtime.triton_api import KernelError, TritonKernel, compile_variant
from stridewise.runtime.variant import Variant, lower

CPU = -1  # the index that `Tensor.get_device` gives a CPU tensor
CACHE_ENTRIES = 4096

MISSING_TRITON = (
    "Triton is not installed. Install the one that goes with your PyTorch: `triton` for NVIDIA on "
    "Linux, `triton-rocm` from PyTorch's ROCm index for AMD, or `triton-windows`"
)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


class Cache(dict[Any, Any]):
    """A dictionary that forgets its oldest entries."""

    def remember(self, key: Any, value: Any) -> Any:
        if len(self) >= CACHE_ENTRIES:
            for old in list(self)[: CACHE_ENTRIES // 4 + 1]:
                self.pop(old, None)
        self[key] = value
        return value


class Handle:
    def __init__(self, device: torch.device, arch: archs.Arch) -> None:
        self.device, self.arch = device, arch
        self.calls = Cache()  # for the families: a call's arguments -> what to launch
        self._kernels: dict[Variant, Any] = {}  # a loaded kernel, or why there is none
        self._lock = threading.RLock()

    def bind(
        self, candidate: Candidate, recipe: Recipe, frugal: Callable[[], Plan] | None = None
    ) -> Plan:
        """Compile and load what the recipe needs. Raises `KernelError`."""
        launches = [lower(launch, self.arch.platform) for launch in recipe.launches]
        kernels = self._load([launch.variant for launch in launches])
        launchers = [kernel.bind(launch) for kernel, launch in zip(kernels, launches, strict=True)]
        return Plan(self.device, candidate, recipe, launchers, frugal)

    def _load(self, variants: list[Variant]) -> list[Any]:
        kernels = [self._kernels.get(variant) for variant in variants]
        if None in kernels:
            with self._lock:
                self._load_new(v for v in dict.fromkeys(variants) if v not in self._kernels)
            kernels = [self._kernels[variant] for variant in variants]
        for kernel in kernels:
            if isinstance(kernel, str):
                raise KernelError(kernel)
        return kernels

    def _load_new(self, variants: Iterable[Variant]) -> None:
        if self.arch.platform == "interpreter":
            from stridewise.runtime.interpreter import InterpretedKernel

            self._kernels.update({variant: InterpretedKernel(variant) for variant in variants})
            return
        with ThreadPoolExecutor() as pool, torch.cuda.device(self.device):
            jobs = {v: pool.submit(compile_variant, v, self.arch) for v in variants}
            for variant, job in jobs.items():
                try:
                    self._kernels[variant] = self._open(job.result(), variant)
                except KernelError as error:
                    self._kernels[variant] = str(error)

    def _open(self, compiled: Any, variant: Variant) -> DriverKernel | TritonKernel:
        if self.arch.platform == "cuda":
            return DriverKernel(compiled, variant, self.device.index)
        return TritonKernel(compiled)


def arch_of(index: int) -> archs.Arch:
    card = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return archs.amd(card.gcnArchName, card.multi_processor_count)
    capability = 10 * card.major + card.minor
    return archs.nvidia(capability, card.multi_processor_count, card.shared_memory_per_block_optin)


@functools.cache
def handle_for(index: int) -> Handle:
    """Raises `Unsupported` for a device on which our kernels cannot run."""
    if index == CPU and not interpreting():
        raise Unsupported("the tensor is not on a GPU")
    if index != CPU and interpreting():
        raise Unsupported("with TRITON_INTERPRET=1 our kernels take CPU tensors only")
    if importlib.util.find_spec("triton") is None:
        raise Unsupported(MISSING_TRITON)
    if index == CPU:
        return Handle(torch.device("cpu"), archs.INTERPRETER)
    return Handle(torch.device("cuda", index), arch_of(index))
