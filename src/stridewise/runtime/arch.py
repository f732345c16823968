"""What the planner knows about a device."""

from __future__ import annotations

from typing import NamedTuple


class Arch(NamedTuple):
    name: str  # "sm_90", "gfx942" or "interpreter"
    platform: str  # "cuda", "hip" or "interpreter"
    generation: str  # names the set of tiles that suits it
    units: int  # multiprocessors or compute units
    wave: int  # threads in a warp
    shared_bytes: int  # shared memory (LDS) that one block may use
    registers: int = 1 << 16  # of 32 bits, in one unit

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, as in 90; otherwise 0."""
        return int(self.name[3:]) if self.platform == "cuda" else 0

    @property
    def is_supported(self) -> bool:
        """By Triton: from Turing, CDNA 1 and RDNA 2 on."""
        if self.platform == "hip":
            return self.name not in ("gfx803", "gfx900", "gfx906") and self.name[:6] != "gfx101"
        return self.platform != "cuda" or self.capability >= 75

    @property
    def has_tf32(self) -> bool:
        return self.capability >= 80 or self.name == "gfx942"


INTERPRETER = Arch("interpreter", "interpreter", "interpreter", 1, 32, 1 << 30)


def nvidia(capability: int, units: int, shared_bytes: int) -> Arch:
    generation = "hopper" if capability == 90 else "ampere"
    return Arch(f"sm_{capability}", "cuda", generation, units, 32, shared_bytes)


def amd(name: str, units: int) -> Arch:
    """`name` may carry feature flags, as in "gfx942:sramecc+:xnack-"."""
    name = name.split(":")[0]
    if name.startswith("gfx9"):
        shared = (160 if name == "gfx950" else 64) << 10
        return Arch(name, "hip", "cdna", units, 64, shared, 1 << 17)
    return Arch(name, "hip", "rdna", units, 32, 64 << 10)


# Cards to compile for on a machine that has none: H100 SXM, MI300X and RX 7900 XTX.
TARGETS = {
    arch.name: arch for arch in (nvidia(90, 132, 227 << 10), amd("gfx942", 304), amd("gfx1100", 96))
}
