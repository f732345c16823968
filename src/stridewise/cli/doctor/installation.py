"""Describes the installation, one line at a time."""

from __future__ import annotations

import importlib.util
import os
import platform
import tempfile
from collections.abc import Iterator

import torch

import stridewise
from stridewise.cli.bench.operators import default_plans
from stridewise.cli.doctor import self_test
from stridewise.core import versions
from stridewise.core.errors import refusal
from stridewise.ops import families
from stridewise.ops.families import selection
from stridewise.runtime import cache_files, handle, identity, libraries
from stridewise.runtime.native import activation
from stridewise.runtime.tuning.records import Store

_VARIABLES = (
    "STRIDEWISE_",
    "TRITON_",
    "MIOPEN_",
    "PYTORCH_MIOPEN_",
    "HSA_OVERRIDE_",
    "TORCH_BLAS_",
)


def describe_installation() -> Iterator[str]:
    for title, section in (
        ("Versions", _versions),
        ("Devices", _devices),
        ("Backends", _backends),
        ("Launchers", _launchers),
        ("Cache", _cache),
    ):
        yield title
        yield from (f"  {line}" for line in section())
        # On an unsupported PyTorch, the other sections have nothing to add.
        if why := refusal(versions.require_supported):
            yield f"{why}. PyTorch's own kernels are used."
            return


def _versions() -> Iterator[str]:
    build = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    yield f"stridewise {stridewise.__version__}"
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    build = build if libraries.platform() else "the CPU alone"
    yield f"torch {torch.__version__}, built for {build}"
    yield identity.compiler() if importlib.util.find_spec("triton") else handle.MISSING_TRITON
    yield from (f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLES))


def _devices() -> Iterator[str]:
    for index, arch in enumerate(libraries.visible_archs()):
        status = refusal(handle.require_supported, index) or handle.handle_for(index).driver
        card = f"{arch.name}, {arch.num_sms} compute units, waves of {arch.warp_size}"
        yield f"{index}: {card}: {status}"
        if arch.platform == "hip":
            yield "   our kernels for AMD are compile-checked, not run on hardware"
    if handle.interpreting():
        yield "CPU tensors run in Triton's interpreter"
    elif not torch.cuda.device_count():
        yield "no GPU is visible"


def _backends() -> Iterator[str]:
    for family in selection.vendors:
        yield f"{family}: using {selection.preferred(family)}"
        for name in selection.names(family):
            why = refusal(selection.require_available, family, name)
            if name not in ("auto", "vendor"):
                yield f"  {name:<10} {f'unavailable: {why}' if why else 'available'}"


def _launchers() -> Iterator[str]:
    yield f"plans run in {activation.describe()}"
    driver = "HIP" if torch.version.hip else "the CUDA driver"
    for card in (cards := self_test.distinct_cards()):
        yield f"{card.device.index}: through {driver}, {try_a_kernel(card)}"
    if not cards:
        yield "no launch was tried: that needs a GPU on which our kernels run"


def try_a_kernel(card: handle.Handle) -> str:
    """Only a launch shows that Triton, its cache and the driver work together."""
    job = families.module_of("pointwise", "cases").SELF_TEST[0]
    fault = self_test.fault_of(card, next(default_plans(job, card.arch, None)))
    return f"a test kernel FAILED: {fault}" if fault else "a test kernel gives the right values"


def _cache() -> Iterator[str]:
    folder = cache_files.cache_folder()
    try:
        tempfile.TemporaryFile(dir=next(p for p in (folder, *folder.parents) if p.exists())).close()
        yield f"{folder} (writable)"
    except OSError as error:
        yield f"{folder} (not writable: {error.strerror})"
    store, verdicts = Store(), cache_files.json_files(cache_files.verdict_folder())
    good, files = len(list(store.records())), len(cache_files.json_files(store.folder))
    yield f"{good} tuning records" + (
        f", and {files - good} that cannot be used" if files > good else ""
    )
    yield f"{len(verdicts)} spot-check verdicts"
    for path in verdicts:
        try:
            if not isinstance(verdict := cache_files.read(path), dict):
                raise TypeError("it is not a verdict")
            if verdict["fault"]:
                yield f"set aside: {', '.join(verdict['kernels'])}: {verdict['fault']}"
        except (OSError, ValueError, KeyError, TypeError):
            yield f"unreadable: {path.name}"
