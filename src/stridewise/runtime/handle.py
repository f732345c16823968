"""One handle for each device: its architecture, its loaded kernels and its plans."""

from __future__ import annotations

import functools
import importlib.util
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from stridewise.core import notices, versions
from stridewise.core.errors import Unsupported
from stridewise.core.family import Candidate
from stridewise.core.recipe import Recipe
from stridewise.device import arch as archs
from stridewise.runtime import isolation
from stridewise.runtime.jit import triton_api
from stridewise.runtime.jit.triton_api import KernelError
from stridewise.runtime.jit.variant import Lowered, Variant, lower
from stridewise.runtime.launch import cuda_driver
from stridewise.runtime.launch.plan import Plan
from stridewise.runtime.tuning.records import Store

CPU = -1  # the index that `Tensor.get_device` gives a CPU tensor
CACHE_ENTRIES = 4096
_NOTICE_SECONDS = 3.0

MISSING_TRITON = (
    "Triton is not installed. Install the one that goes with your PyTorch: `triton` for NVIDIA on "
    "Linux, the one from PyTorch's ROCm index for AMD, or `triton-windows`"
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
    """A handle holds no tensor or stream, and few kernels, since sizes are not compiled in."""

    def __init__(self, device: torch.device, arch: archs.Arch) -> None:
        self.device, self.arch = device, arch
        self.calls = Cache()  # a call's arguments -> what to launch
        self.kernels: dict[Variant, Any] = {}  # a loaded kernel, or why there is none
        self.checked: set[Variant] = set()
        self.faults: dict[tuple[Variant, ...], str] = {}
        self.compile_seconds, self.checks_run = 0.0, 0
        self.lock = threading.RLock()  # for compiling, checking and tuning; never for a launch

    @functools.cached_property
    def store(self) -> Store:
        return Store()

    @functools.cached_property
    def driver(self) -> str:
        """The card's name and its driver's version, by which verdicts are stored."""
        if self.device.type != "cuda":
            return self.arch.name
        version = torch.version.hip or cuda_driver.version()
        return f"{torch.cuda.get_device_name(self.device)}, {self.arch.platform} {version}"

    def capturing(self) -> bool:
        if self.device.type != "cuda":
            return False
        with torch.cuda.device(self.device):
            return torch.cuda.is_current_stream_capturing()

    def fingerprint(self, variant: Variant) -> str:
        """Names the binary of a loaded kernel."""
        return str(self.kernels[variant].fingerprint)

    def lower(self, recipe: Recipe) -> list[Lowered]:
        return [lower(launch, self.arch.platform) for launch in recipe.launches]

    def bind(
        self,
        candidate: Candidate,
        recipe: Recipe,
        launches: Sequence[Lowered] | None = None,
        no_workspace: Callable[[], Plan] | None = None,
    ) -> Plan:
        """Compile and load what the recipe needs, unchecked. Raises `KernelError`."""
        bound = []
        launches = launches or self.lower(recipe)
        for launch in launches:
            kernel = self.kernels.get(launch.variant)
            if kernel is None:
                self.load(other.variant for other in launches)
                kernel = self.kernels[launch.variant]
            if type(kernel) is str:
                raise KernelError(kernel)
            if launch.grid:
                bound.append((kernel, kernel.bind(launch)))
        return Plan(self.device, candidate, recipe, bound, no_workspace)

    def load(self, variants: Iterable[Variant]) -> None:
        """Compile the new variants in parallel, and load them."""
        with self.lock:
            new = [variant for variant in dict.fromkeys(variants) if variant not in self.kernels]
            start = time.monotonic()
            with warnings.catch_warnings():  # Triton's edits to the filters leak from threads
                jobs = _in_parallel([functools.partial(self._compile, v) for v in new])
            for variant, job in zip(new, jobs, strict=True):
                try:
                    self.kernels[variant] = self._open(job(), variant)
                except KernelError as error:
                    self.kernels[variant] = str(error)
            self.compile_seconds += time.monotonic() - start
        if self.compile_seconds > _NOTICE_SECONDS and self.arch.platform != "interpreter":
            notices.tell_once("compiling kernels for this GPU. They are cached for later runs.")

    def _compile(self, variant: Variant) -> Any:
        if self.arch.platform == "interpreter":
            return None
        return triton_api.compile_variant(variant, self.arch)

    def _open(self, compiled: Any, variant: Variant) -> Any:
        if self.arch.platform == "interpreter":
            from stridewise.runtime.launch.interpreter import InterpretedKernel

            return InterpretedKernel(variant)
        with torch.cuda.device(self.device), isolation.relaxed_capture():
            if self.arch.platform == "cuda":
                return cuda_driver.DriverKernel(compiled, variant, self.device.index)
            return triton_api.TritonKernel(compiled)


def _in_parallel(jobs: Sequence[Callable[[], Any]]) -> Sequence[Callable[[], Any]]:
    """Runs the jobs in threads, and gives functions that return or raise as they did."""
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return [pool.submit(job).result for job in jobs]
    except RuntimeError:  # Python starts no threads once the main one has ended
        return jobs


def arch_of(index: int) -> archs.Arch:
    card: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return archs.amd(card.gcnArchName, card.multi_processor_count)
    capability = 10 * card.major + card.minor
    return archs.nvidia(capability, card.multi_processor_count, card.shared_memory_per_block_optin)


def unsupported_reason(index: int) -> str | None:
    """Why our kernels cannot run on a device, if they cannot."""
    if why := versions.unsupported_reason():
        return why
    if index == CPU and not interpreting():
        return "the tensor is not on a GPU"
    if index != CPU and interpreting():
        return "with TRITON_INTERPRET=1 our kernels take CPU tensors only"
    if importlib.util.find_spec("triton") is None:
        return MISSING_TRITON
    if index == CPU:
        return None
    arch = arch_of(index)
    if not arch.is_supported:
        return f"Triton does not support the architecture {arch.name}"
    if arch.platform != "hip":
        return None
    return triton_api.dropped_target(arch) or triton_api.launcher_unsupported_reason()


_handles: dict[int, Handle | str] = {}
known_calls: dict[int, Cache] = {}  # each handle's `calls`, by device, to save a lookup


def handle_for(index: int | None = None) -> Handle:
    """The handle of the device with this PyTorch index; by default, of the current device.

    Raises `Unsupported` for a device on which our kernels cannot run.
    """
    if index is None:
        index = CPU if interpreting() else torch.cuda.current_device()
    handle = _handles.get(index) or _handles.setdefault(index, _make_handle(index))
    if isinstance(handle, str):
        raise Unsupported(handle)
    known_calls[index] = handle.calls
    return handle


def forget_handles() -> None:
    _handles.clear()
    known_calls.clear()


def _make_handle(index: int) -> Handle | str:
    try:
        if why := unsupported_reason(index):
            if index != CPU or interpreting():
                notices.warn_once(f"{why}. PyTorch's own kernels are used.")
            return why
        with isolation.without_torch_function():
            if index == CPU:
                return Handle(torch.device("cpu"), archs.INTERPRETER)
            return Handle(torch.device("cuda", index), arch_of(index))
    except Exception as error:
        return notices.warn_of(error, "examining the device", "PyTorch's own kernels are used.")


if hasattr(os, "register_at_fork"):  # a child inherits neither GPU contexts nor unlocked locks
    os.register_at_fork(after_in_child=forget_handles)
