"""Compiling through Triton. Only this, `triton_compat.py` and `interpreter.py` use its
internals."""

from __future__ import annotations

import functools
import json
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any

from stridewise.core import notices
from stridewise.core.errors import Unsupported
from stridewise.core.notices import warn_once
from stridewise.device.arch import Arch
from stridewise.runtime.cache_files import is_whole_elf
from stridewise.runtime.jit.variant import Variant, imported, signature

_CACHE_ERRORS = (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, StopIteration)
_PRIVATE_CACHE = threading.Lock()


class KernelError(RuntimeError):
    """A kernel that cannot be compiled for, loaded on or trusted on a device."""


def kernel_of(variant: Variant) -> Any:
    kernel = imported(variant.kernel)
    if tuple(kernel.arg_names) != variant.names:
        raise TypeError(f"{variant.kernel} takes {kernel.arg_names}, not {list(variant.names)}")
    return kernel


def compile_variant(variant: Variant, arch: Arch) -> Any:
    """Compile for `arch`, or read the result from Triton's disk cache. Needs no device."""
    try:
        try:
            compiled = _compile(variant, arch)
        except SystemError:  # Python 3.11 and 3.12 can fail so when two threads parse at once
            compiled = _compile(variant, arch)
        except _CACHE_ERRORS as error:
            compiled = _compile_privately(variant, arch, error)
    except Exception as error:
        notices.raise_if_interruption(error)
        cause: BaseException = error
        while cause.__cause__:  # Triton wraps an error once for each device function that it is in
            cause = cause.__cause__
        raise KernelError(f"{variant.kernel} does not compile for {arch.name}: {cause}") from error
    if compiled.metadata.shared > arch.shared_bytes:
        raise KernelError(
            f"{variant.kernel} needs {compiled.metadata.shared} bytes of shared memory, "
            f"and {arch.name} has {arch.shared_bytes}"
        )
    return compiled


def _compile(variant: Variant, arch: Arch) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from stridewise.runtime.jit.triton_compat import with_constant_types

    kernel, source_type = kernel_of(variant), ASTSource
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        source_type = GluonASTSource
    types, constants, attributes = signature(variant)
    types = with_constant_types(types, constants)
    source = source_type(
        kernel, dict(zip(variant.names, types, strict=True)), constants, attributes
    )
    target = GPUTarget(arch.platform, arch.capability or arch.name, arch.warp_size)
    options = {"enable_fp_fusion": True, **dict(variant.options)}  # Triton's default may change
    compiled = triton.compile(source, target=target, options=options)
    if not is_whole_elf(compiled.kernel):
        raise OSError(f"its binary of {variant.kernel} is cut short")
    if arch.platform == "cuda" and ")" not in compiled.asm.get("ptx", "").partition(".entry")[2]:
        raise OSError("it lacks a kernel's PTX, as with TRITON_STORE_BINARY_ONLY=1")
    return compiled


def _compile_privately(variant: Variant, arch: Arch, error: Exception) -> Any:
    """Triton's cache raises on a damaged entry, a full or read-only disk, and when ranks race on
    a network file system. A folder of our own has none of those troubles."""
    import triton

    warn_once(f"cannot use Triton's cache, so kernels compile anew: {error}", "triton's cache")
    with _PRIVATE_CACHE, triton.knobs.cache.scope(), triton.knobs.compilation.scope():
        triton.knobs.cache.dir = _private_folder().name
        triton.knobs.compilation.store_binary_only = False
        return _compile(variant, arch)


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="stridewise-", ignore_cleanup_errors=True)


def resource_usage(compiled: Any) -> str:
    """What cuobjdump says of an NVIDIA binary."""
    import triton

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def require_target(arch: Arch) -> None:
    """Refuses a card that only earlier Tritons can compile for. This one would print each kernel's
    whole IR before it failed."""
    import triton

    version = triton.__version__
    if arch.name.startswith("gfx103") and tuple(map(int, version.split(".")[:2])) >= (3, 9):
        raise Unsupported(
            f"Triton {version} has dropped {arch.name}, which needs Triton 3.8 or older"
        )
