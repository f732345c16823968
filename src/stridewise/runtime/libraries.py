"""A vendor's library: whether it can be used, and which of PyTorch's switches select it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from stridewise.core.errors import require
from stridewise.device.arch import Arch
from stridewise.runtime import handle


class Switch(NamedTuple):
    """One of PyTorch's process-wide settings."""

    get: Callable[[], object]
    set: Callable[[Any], object]


class Library(NamedTuple):
    platform: str  # "cuda", "hip", or "" for both
    switches: Mapping[Switch, object]
    is_built: Callable[[], bool] = lambda: True  # asked only on the right platform
    build_flag: str = ""
    supports: Callable[[Arch], bool] = lambda arch: True
    needs: str = ""  # the architectures that it supports, in words


def platform() -> str | None:
    """What this PyTorch was built for."""
    return "hip" if torch.version.hip else "cuda" if torch.version.cuda else None


def tf32_is_on(arch: Arch) -> bool:
    """Whether the vendor's libraries use TF32 on this card when PyTorch allows it."""
    overridden = os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() == "0"
    return arch.has_tf32 and not (overridden and arch.platform == "cuda")


def visible_archs() -> list[Arch]:
    return [handle.arch_of(index) for index in range(torch.cuda.device_count())]


def require_usable(library: Library) -> None:
    """Lists each unmet condition. Switches are process-wide, so every visible GPU must pass."""
    archs, failed = visible_archs(), []
    unfit = [f"device {i} is {a.name}" for i, a in enumerate(archs) if not library.supports(a)]
    flag = f" ({library.build_flag})" if library.build_flag else ""
    if platform() is None or library.platform not in ("", platform()):
        needed = {"cuda": "CUDA", "hip": "ROCm", "": "CUDA or ROCm"}[library.platform]
        failed.append(f"this PyTorch was not built with it{flag}: it is not a {needed} build")
    elif not unfit and archs and not library.is_built():
        failed.append(f"this PyTorch was not built with it{flag}")
    if not archs:
        failed.append("no GPU is visible")
    elif unfit:
        failed.append(f"its architectures are {library.needs}, and {', '.join(unfit)}")
    require(not failed, "; ".join(failed))


def accepts(switch: Switch, value: object, name: str) -> bool:
    """Whether PyTorch takes `value` and reads it back as `name`. Some builds show no other way
    whether they have a library."""
    earlier = switch.get()
    try:
        switch.set(value)
        return name in str(switch.get()).lower()
    except RuntimeError:
        return False
    finally:
        switch.set(earlier)
