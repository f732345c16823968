"""Loads and launches Triton's NVIDIA binaries through the CUDA driver.

Going to the driver gives TMA descriptors that Triton's launcher cannot make (a box chosen at run
time, element strides, TF32 rounding), packs a launch's fixed arguments once, and needs no C
compiler.
"""

from __future__ import annotations

import ctypes
import functools
import re
import struct
import sys
import threading
from collections.abc import Sequence
from ctypes import byref, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from stridewise.runtime.recipe import TensorMap
from stridewise.runtime.triton_api import KernelError, Launcher
from stridewise.runtime.variant import Lowered, Variant
from stridewise.runtime.view import ITEM_BYTES, VECTOR_BYTES, View

# Values of the enumerations in cuda.h.
_INVALID_CONTEXT = 201
_MAX_DYNAMIC_SHARED_BYTES = 8
_MAP_TYPES = {"fp16": 6, "fp32": 7, "bf16": 9, "tf32": 11}
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_L2_PROMOTION_128_BYTES = 2
_MAP_BYTES = 128
_START_EARLY = struct.pack("i4xi60x", 6, 1)  # programmatic stream serialization, as an attribute

_FORMATS = {"i32": "i4x", "u32": "I4x", "i64": "q", "fp32": "f4x"}  # each padded to 8 bytes


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.c_char_p),
        ("attribute_count", c_uint),
    )


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _check(status: int, action: str, error: type[Exception] = RuntimeError) -> None:
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise error(f"CUDA error while {action}: {(text.value or b'unknown').decode()}")


def _ensure_context(device: int) -> None:
    """A thread on which PyTorch has launched nothing yet has no current context."""
    context, handle = c_void_p(), c_int()
    _check(_driver().cuCtxGetCurrent(byref(context)), "reading the context")
    if not context:
        _check(_driver().cuDeviceGet(byref(handle), device), "opening the device")
        _check(_driver().cuDevicePrimaryCtxRetain(byref(context), handle), "opening the context")
        _check(_driver().cuCtxSetCurrent(context), "setting the context")


def parameter_sizes(compiled: Any) -> list[int]:
    """The size in bytes of each parameter that the kernel's PTX declares."""
    ptx = compiled.asm["ptx"]
    start = ptx.index(".entry")
    declared = re.findall(
        r"\.param [^,]*?\.[bufs](\d+) [^,\[]*(?:\[(\d+)\])?", ptx[start : ptx.index(")", start)]
    )
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


def expected_sizes(variant: Variant) -> list[int]:
    """The parameters that `bind` passes.

    Triton follows a descriptor with its sizes and strides, and ends with two scratch pointers.
    Our kernels read none of those.
    """

    def visit(kind: Any) -> list[int]:
        if isinstance(kind, tuple):
            return [size for inner in kind for size in visit(inner)]
        if kind.startswith("tensordesc"):
            rank = kind.partition("]")[0].count(",") + 1
            return [_MAP_BYTES] + [4] * rank + [8] * rank
        return [] if kind == "constexpr" else [8 if kind == "i64" or kind[0] == "*" else 4]

    return [*visit(variant.types), 8, 8]


def check_interface(compiled: Any, variant: Variant) -> None:
    scratch = compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size
    if scratch or parameter_sizes(compiled) != expected_sizes(variant):
        raise KernelError(f"this Triton passes the arguments of {variant.kernel} in an unknown way")


class DriverKernel:
    """A compiled kernel loaded on `device`, which must be the current one."""

    def __init__(self, compiled: Any, variant: Variant, device: int) -> None:
        check_interface(compiled, variant)
        _ensure_context(device)
        driver, module, self._function = _driver(), c_void_p(), c_void_p()
        self._device, self._action = device, f"launching {variant.kernel}"
        self._threads, self._shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
        self._chained = "griddepcontrol.wait" in compiled.asm["ptx"]
        action, name = f"loading {variant.kernel}", compiled.metadata.name.encode()
        _check(driver.cuModuleLoadData(byref(module), compiled.asm["cubin"]), action, KernelError)
        _check(driver.cuModuleGetFunction(byref(self._function), module, name), action, KernelError)
        status = driver.cuFuncSetAttribute(self._function, _MAX_DYNAMIC_SHARED_BYTES, self._shared)
        _check(status, action, KernelError)

    def bind(self, lowered: Lowered) -> Launcher:
        # One 8-byte word for each value, then a word of zeros for the unread parameters.
        words = (c_uint64 * (len(lowered.values) + 1))()
        base = ctypes.addressof(words)
        zeros = base + 8 * len(lowered.values)
        layout, numbers, places, pointers, maps = "=", [], [], [], []
        for index, (kind, value) in enumerate(lowered.values):
            if type(value) is TensorMap:
                maps.append(_EncodedMap(value, self._device))
                places += [maps[-1].place] + [zeros] * (2 * len(value.sizes))
                layout += "8x"
                continue
            places.append(base + 8 * index)
            if type(value) is View:
                pointers.append((index, value.slot))
                layout += "8x"
            else:
                numbers.append(value)
                layout += _FORMATS[kind]
        struct.pack_into(layout, words, 0, *numbers)
        table = struct.pack(f"{len(places) + 2}P", *places, zeros, zeros)
        config = _LaunchConfig((lowered.grid, 1, 1), (self._threads, 1, 1), self._shared)
        if self._chained:
            config.attributes, config.attribute_count = _START_EARLY, 1
        submit = functools.partial(
            _driver().cuLaunchKernelEx, byref(config), self._function, table, None
        )
        lock = threading.Lock()  # the driver copies the arguments before it returns

        def launch(addresses: Sequence[int], stream: int) -> None:
            with lock:
                for index, slot in pointers:
                    words[index] = addresses[slot]
                for encoded in maps:
                    if addresses[encoded.slot] != encoded.address:
                        encoded.point_at(addresses[encoded.slot])
                config.stream = stream
                status = submit()
                if status:
                    if status == _INVALID_CONTEXT:
                        _ensure_context(self._device)
                        status = submit()
                    _check(status, self._action)

        launch.words = words  # type: ignore[attr-defined]  # `table` points into it
        return launch


class _EncodedMap:
    """A CUtensorMap, encoded again whenever its tensor moves."""

    def __init__(self, source: TensorMap, device: int) -> None:
        self._memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.place = -(-ctypes.addressof(self._memory) // _MAP_BYTES) * _MAP_BYTES
        self.slot, self.address, self._device = source.slot, 0, device
        rank, item = len(source.sizes), ITEM_BYTES[source.dtype]
        extents = [n * step for n, step in zip(source.box, source.steps, strict=True)]
        self._target = c_void_p()
        self._encode = functools.partial(
            _driver().cuTensorMapEncodeTiled,
            c_void_p(self.place),
            _MAP_TYPES["tf32" if source.tf32 else source.dtype],
            rank,
            self._target,
            struct.pack(f"{rank}Q", *source.sizes),
            struct.pack(f"{rank - 1}Q", *[s * item or VECTOR_BYTES for s in source.strides[1:]]),
            struct.pack(f"{rank}I", *extents),
            struct.pack(f"{rank}I", *source.steps),
            0,  # not interleaved
            _SWIZZLES[source.swizzle_bytes],
            _L2_PROMOTION_128_BYTES,
            0,  # elements out of range read as zero
        )

    def point_at(self, address: int) -> None:
        self._target.value = address
        if self._encode():
            _ensure_context(self._device)
            _check(self._encode(), "encoding a TMA descriptor")
        self.address = address
