"""What a compiled kernel uses of a card, read from its assembly. Needs no GPU."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from stridewise.core.view import VECTOR_BYTES, cdiv
from stridewise.device.arch import Arch
from stridewise.runtime.jit import triton_api

_AMD_MATRIX = re.compile(r"\bv_(?:mfma|wmma)_\w+")
_NVIDIA_MATRIX = re.compile(r"\b(?:wgmma\.mma_async|mma)\.sync\.aligned\.m\w+")
_AMD_LOAD = re.compile(r"\b(?:buffer|global|flat)_load_(?:lds_)?(\w+)")
_AMD_WIDTHS = {"dwordx4": 16, "b128": 16, "dwordx3": 12, "b96": 12, "dwordx2": 8, "b64": 8}
_AMD_WIDTHS |= {"dword": 4, "b32": 4}
_NVIDIA_LOAD = re.compile(r"\bld\.global\S*?(?:\.v(\d))?\.[bufs](\d+)\s")
_NVIDIA_COPY = re.compile(r"\bcp\.async\.c[ag]\.shared\.global[^;]*?\], *(0x[0-9a-f]+|\d+)")
_SIMDS = 4  # in a multiprocessor, a CDNA compute unit, or an RDNA work-group processor


@dataclass
class Resources:
    matrix_instruction: str | None  # the commonest
    load_bytes: int  # the widest load from memory, of one thread; TMA counts as 16
    vector_share: float  # of the bytes in its load instructions, those in loads of 16
    registers: int  # of a thread
    spills: int  # registers; on NVIDIA, words of stack
    shared_bytes: int  # LDS
    occupancy: int  # waves on one SIMD, as registers and shared memory allow


def resources_of(compiled: Any, arch: Arch) -> Resources:
    shared, warps = compiled.metadata.shared, compiled.metadata.num_warps
    if arch.platform == "hip":
        code = compiled.asm["amdgcn"]
        registers, spills, waves = (
            int(re.findall(rf"{name}:\s+(\d+)", code)[0])
            for name in (r"\.vgpr_count", r"\.vgpr_spill_count", "; Occupancy")
        )
        loads = [
            _AMD_WIDTHS.get(k, 1 if re.search("byte|8", k) else 2) for k in _AMD_LOAD.findall(code)
        ]
        matrix, pool = _AMD_MATRIX, arch.shared_bytes * (2 if arch.warp_size == 32 else 1)
    else:
        code, usage = compiled.asm["ptx"], triton_api.resource_usage(compiled)
        registers, stack = (
            int(re.findall(rf"{name}:(\d+)", usage)[0]) for name in ("REG", "STACK")
        )
        blocks = arch.registers // (cdiv(registers, 8) * 8 * arch.warp_size * warps)
        spills, waves = stack // 4, min(cdiv(blocks * warps, _SIMDS), _most_warps(arch) // _SIMDS)
        loads = [int(count or 1) * int(bits) // 8 for count, bits in _NVIDIA_LOAD.findall(code)]
        loads += [int(size, 0) for size in _NVIDIA_COPY.findall(code)]
        loads += [16] * ("cp.async.bulk.tensor" in code)
        matrix, pool = _NVIDIA_MATRIX, arch.shared_bytes
    if shared:
        waves = min(waves, cdiv(pool // shared * warps, _SIMDS))
    commonest = [name for name, _ in Counter(matrix.findall(code)).most_common(1)]
    share = round(loads.count(VECTOR_BYTES) * VECTOR_BYTES / max(sum(loads), 1), 2)
    return Resources(
        next(iter(commonest), None), max(loads, default=0), share, registers, spills, shared, waves
    )


def _most_warps(arch: Arch) -> int:
    return 32 if arch.capability == 75 else 64 if arch.capability in (80, 90, 100) else 48
