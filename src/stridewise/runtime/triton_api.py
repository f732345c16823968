"""Compiling and launching through Triton. With `interpreter.py`, the only user of its internals."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.runtime.arch import Arch
from stridewise.runtime.variant import Lowered, Variant, nest
from stridewise.runtime.view import View

Launcher = Callable[[Sequence[int], int], None]  # (address of each slot, stream)


class KernelError(RuntimeError):
    """A kernel that cannot be compiled for, loaded on or trusted on a device."""


def kernel_of(variant: Variant) -> Any:
    module, name = variant.kernel.split(":")
    kernel = getattr(importlib.import_module(module), name)
    if tuple(kernel.arg_names) != variant.names:
        raise TypeError(f"{variant.kernel} takes {kernel.arg_names}, not {list(variant.names)}")
    return kernel


def compile_variant(variant: Variant, arch: Arch) -> Any:
    """Compile for `arch`, or read the result from Triton's disk cache. Needs no device."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    attributes: dict[tuple[int, ...], list[list[Any]]] = {}
    for path, name, value in variant.hints:
        attributes.setdefault(path, []).append([name, value])
    signature = dict(zip(variant.names, variant.types, strict=True))
    chip = int(arch.name[3:]) if arch.platform == "cuda" else arch.name
    try:
        kernel, source_type = kernel_of(variant), ASTSource
        if kernel.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource

            source_type = GluonASTSource
        source = source_type(kernel, signature, dict(variant.constants), attributes)
        target = GPUTarget(arch.platform, chip, arch.wave)
        compiled = triton.compile(source, target=target, options=dict(variant.options))
    except Exception as error:
        raise KernelError(f"{variant.kernel} does not compile for {arch.name}: {error}") from error
    if compiled.metadata.shared > arch.shared_bytes:
        raise KernelError(
            f"{variant.kernel} needs {compiled.metadata.shared} bytes of shared memory, "
            f"and {arch.name} has {arch.shared_bytes}"
        )
    return compiled


def precompile(variant: Variant, arch: Arch) -> str | None:
    """Compile into the disk cache. Returns why that failed, if it did."""
    try:
        compile_variant(variant, arch)
    except KernelError as error:
        return str(error)
    return None


class TritonKernel:
    """A compiled kernel loaded on the current device by Triton, for any vendor."""

    def __init__(self, compiled: Any) -> None:
        try:
            self._run = compiled.run  # loads the binary and builds the launcher
        except Exception as error:
            raise KernelError(f"{compiled.name} does not load: {error}") from error
        self._compiled = compiled

    def bind(self, lowered: Lowered) -> Launcher:
        arguments = nest(lowered.variant, [value for _, value in lowered.values])
        pointers = [(i, a.slot) for i, a in enumerate(arguments) if type(a) is View]
        run, grid = self._run, lowered.grid
        fixed = (self._compiled.function, self._compiled.packed_metadata, None, None, None)

        def launch(addresses: Sequence[int], stream: int) -> None:
            filled = arguments.copy()
            for index, slot in pointers:
                filled[index] = addresses[slot]
            run(grid, 1, 1, stream, *fixed, *filled)

        return launch
