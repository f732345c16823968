"""Loads and launches Triton's NVIDIA binaries through the CUDA driver.

Going to the driver gives TMA descriptors that Triton's launcher cannot make (a box chosen at run
time, element strides, TF32 rounding), packs a launch's fixed arguments once, and needs no C
compiler.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import re
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from stridewise.core.recipe import Scalar, TensorMap
from stridewise.core.view import ITEM_BYTES, VECTOR_BYTES
from stridewise.runtime.jit.triton_api import KernelError, Launcher, Scalars
from stridewise.runtime.jit.variant import Lowered, Variant, value_types

# Values of the enumerations in cuda.h.
_INVALID_CONTEXT = 201
_MAX_DYNAMIC_SHARED_BYTES = 8
_MAP_TYPES = {"fp16": 6, "fp32": 7, "bf16": 9, "tf32": 11}
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_L2_PROMOTIONS = {128: 2, 256: 3}
_MAP_BYTES = 128

# A CUlaunchConfig: the grid, the block and the shared bytes; then the stream, and no attributes.
_CONFIG, _STREAM_WORD = "7I4x8x16x", 4
# A CUDA_KERNEL_NODE_PARAMS: the function, the start of that config, and the parameters.
_NODE = struct.Struct("P28sPP")
_FORMATS = {"i32": "i", "u32": "I", "i64": "q", "fp32": "f"}
_PARAMETER_BUFFER, _PARAMETER_BUFFER_SIZE = 1, 2


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def check(status: int, action: str, error: type[Exception] = RuntimeError) -> None:
    if status:
        text = ctypes.c_char_p()
        driver().cuGetErrorString(status, byref(text))
        raise error(f"CUDA error while {action}: {(text.value or b'unknown').decode()}")


def _ensure_context(device: int) -> None:
    """A thread on which PyTorch has launched nothing yet has no current context."""
    context, handle = c_void_p(), c_int()
    check(driver().cuCtxGetCurrent(byref(context)), "reading the context")
    if not context:
        check(driver().cuDeviceGet(byref(handle), device), "opening the device")
        check(driver().cuDevicePrimaryCtxRetain(byref(context), handle), "opening the context")
        check(driver().cuCtxSetCurrent(context), "setting the context")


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

    Triton adds sizes and strides after each descriptor, and two scratch pointers at the end.
    Our kernels read none of those.
    """

    sizes = []
    for kind in value_types(variant):
        if rank := _descriptor_rank(kind):
            sizes += [_MAP_BYTES] + [4] * rank + [8] * rank
        else:
            sizes.append(8 if kind == "i64" or kind[0] == "*" else 4)
    return [*sizes, 8, 8]


def _descriptor_rank(kind: str) -> int:
    return kind.partition("]")[0].count(",") + 1 if kind.startswith("tensordesc") else 0


def version() -> str:
    number = c_int()
    check(driver().cuDriverGetVersion(byref(number)), "reading the driver's version")
    return f"{number.value // 1000}.{number.value % 1000 // 10}"


def check_interface(compiled: Any, variant: Variant) -> None:
    scratch = compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size
    if scratch or parameter_sizes(compiled) != expected_sizes(variant):
        raise KernelError(f"this Triton passes the arguments of {variant.kernel} in an unknown way")
    threads = re.search(r"\.(?:reqntid|maxntid) (\d+)", compiled.asm["ptx"])
    if threads and int(threads[1]) != 32 * compiled.metadata.num_warps:
        raise KernelError(f"this Triton counts the warps of {variant.kernel} in an unknown way")


class DriverKernel:
    """A compiled kernel loaded on `device`, which must be the current one.

    Its solutions share one block of arguments, which the driver copies before a launch returns.
    """

    def __init__(self, compiled: Any, variant: Variant, device: int) -> None:
        check_interface(compiled, variant)
        _ensure_context(device)
        cuda, module, function = driver(), c_void_p(), c_void_p()
        self.fingerprint, self._device, self._name = compiled.hash, device, variant.kernel
        shared, action = compiled.metadata.shared, f"loading {variant.kernel}"
        for call, *arguments in (
            (cuda.cuModuleLoadData, byref(module), compiled.asm["cubin"]),
            (cuda.cuModuleGetFunction, byref(function), module, compiled.metadata.name.encode()),
            (cuda.cuFuncSetAttribute, function, _MAX_DYNAMIC_SHARED_BYTES, shared),
        ):
            check(call(*arguments), action, KernelError)

        self._shape = (1, 1, 32 * compiled.metadata.num_warps, 1, 1, shared)
        self._lay_out(value_types(variant), function)

    def _lay_out(self, types: list[str], function: c_void_p) -> None:
        """Lays out the argument block: the launch's config, then all parameters but descriptors."""
        codes = ["Q" if kind[0] == "*" else _FORMATS.get(kind, "") for kind in types]
        offsets = [
            struct.calcsize(_CONFIG + "".join(codes[:i]) + f"0{code or 'x'}")
            for i, code in enumerate(codes)
        ]
        self._pointers = [(i, offsets[i] // 8) for i, kind in enumerate(types) if kind[0] == "*"]
        self._floats = [(i, offsets[i] // 4) for i, kind in enumerate(types) if kind == "fp32"]
        self._numbers = operator.itemgetter(*[i for i, t in enumerate(types) if t in _FORMATS])
        # Addresses are left blank, and so are the two null pointers at the end.
        self._fixed = struct.Struct(_CONFIG + "".join(codes).replace("Q", "0Q8x") + "0Q16x")
        self._block = (c_uint64 * (self._fixed.size // 8))()
        self._bytes = memoryview(self._block).cast("B")
        base = ctypes.addressof(self._block)
        start, zeros = base + struct.calcsize(_CONFIG), base + self._fixed.size - 8
        places: list[int] = []
        self._maps: list[tuple[int, int]] = []  # (position among values, among parameters)
        for index, kind in enumerate(types):
            if _descriptor_rank(kind):
                self._maps.append((index, len(places)))
            places += [base + offsets[index]] + [zeros] * (2 * _descriptor_rank(kind))
        self._table = (c_void_p * (len(places) + 2))(*places, zeros, zeros)
        # Without descriptors the parameters go as one buffer, which is quicker.
        self._size = c_uint64(base + self._fixed.size - start)
        size = ctypes.addressof(self._size)
        self._buffer = (c_void_p * 5)(_PARAMETER_BUFFER, start, _PARAMETER_BUFFER_SIZE, size, 0)
        parameters = (byref(self._table), None) if self._maps else (None, byref(self._buffer))
        launch = driver().cuLaunchKernelEx
        self._submit = functools.partial(launch, byref(self._block), function, *parameters)
        self._function, self._lock = function, threading.Lock()

    def bind(self, lowered: Lowered) -> Launcher:
        values = lowered.values
        numbers = self._numbers([0.0 if type(value) is Scalar else value for value in values])
        fixed = self._fixed.pack(lowered.grid, *self._shape, *numbers)
        named = [(word, values[i].name) for i, word in self._floats if type(values[i]) is Scalar]
        pointers = [(word, values[index].slot) for index, word in self._pointers]
        maps = [(place, _EncodedMap(values[index], self._device)) for index, place in self._maps]
        block, words, floats = self._bytes, self._bytes.cast("Q"), self._bytes.cast("f")
        table, lock = self._table, self._lock

        def launch(
            addresses: Sequence[int],
            scalars: Scalars,
            stream: int,
            submit: Callable[[], int] = self._submit,
        ) -> None:
            with lock:
                block[:] = fixed
                words[_STREAM_WORD] = stream
                for word, slot in pointers:
                    words[word] = addresses[slot]
                for word, name in named:
                    floats[word] = scalars[name]
                for place, encoded in maps:
                    if addresses[encoded.slot] != encoded.address:
                        encoded.point_at(addresses[encoded.slot])
                    table[place] = encoded.place
                if status := submit():
                    if status == _INVALID_CONTEXT:
                        _ensure_context(self._device)
                        status = submit()
                    check(status, f"launching {self._name}")

        return launch

    def add_node(self, graph: c_void_p, last: c_void_p) -> int:
        """A `submit` that adds a graph node after `last`, and sets `last` to the new node."""
        table, before = ctypes.addressof(self._table), (c_void_p * 1)(last)
        node = _NODE.pack(self._function.value, bytes(self._bytes), table, 0)
        add = driver().cuGraphAddKernelNode
        return int(add(byref(last), graph, before, c_size_t(bool(last)), node))


_MapMemory = ctypes.c_char * (2 * _MAP_BYTES)


class _EncodedMap:
    """A CUtensorMap, which is updated when its tensor's address changes."""

    def __init__(self, source: TensorMap, device: int) -> None:
        self._memory = _MapMemory()
        self.place = -(-ctypes.addressof(self._memory) // _MAP_BYTES) * _MAP_BYTES
        self.slot, self.address, self._device = source.slot, 0, device
        self._head, self._tail = _encoding(source)
        self._replace = _replace_address()

    def point_at(self, address: int) -> None:
        """This is a hot path: layers of one shape share a plan, so the address keeps changing."""
        if not self.address or self._replace(self.place, address):
            self._encode(address)
        self.address = address

    def _encode(self, address: int) -> None:
        encode = driver().cuTensorMapEncodeTiled
        arguments = (c_void_p(self.place), *self._head, c_void_p(address), *self._tail)
        if encode(*arguments):
            _ensure_context(self._device)
            check(encode(*arguments), "encoding a TMA descriptor")


@functools.cache
def _replace_address() -> Any:
    replace = driver().cuTensorMapReplaceAddress
    replace.argtypes = (c_void_p, c_void_p)
    return replace


@functools.lru_cache(256)
def _encoding(source: TensorMap) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The arguments of cuTensorMapEncodeTiled before and after the tensor's address."""
    rank, item = len(source.sizes), ITEM_BYTES[source.dtype]
    return (_MAP_TYPES["tf32" if source.tf32 else source.dtype], rank), (
        struct.pack(f"{rank}Q", *source.sizes),
        struct.pack(f"{rank - 1}Q", *[s * item or VECTOR_BYTES for s in source.strides[1:]]),
        struct.pack(f"{rank}I", *map(operator.mul, source.box, source.steps)),
        struct.pack(f"{rank}I", *source.steps),
        0,  # not interleaved
        _SWIZZLES[source.swizzle_bytes],
        _L2_PROMOTIONS[source.fetch_bytes],
        0,  # elements out of range read as zero
    )
