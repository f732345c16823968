"""What the planner knows about a device."""

from __future__ import annotations

import re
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


# To stand in for a card that is not there. A real one reports its own.
_TYPICAL_UNITS = {"sm_80": 108, "sm_86": 84, "sm_89": 128, "sm_90": 132, "gfx90a": 104}
_TYPICAL_UNITS |= {"gfx942": 304, "gfx950": 256, "gfx1030": 80, "gfx1100": 96, "gfx1151": 40}
_TYPICAL_UNITS |= {"gfx1200": 32}
_SHARED_KIB = {75: 64, 80: 163, 90: 227, 100: 227}


def named(name: str, units: int | None = None) -> Arch:
    """A typical card of an architecture. Raises `ValueError` for one that we cannot compile for."""
    plain = name.strip().lower().split(":")[0]
    units = units or _TYPICAL_UNITS.get(plain, 64)
    if re.fullmatch(r"sm_[1-9][0-9]{1,2}", plain):
        capability = int(plain[3:])
        arch = nvidia(capability, units, _SHARED_KIB.get(capability, 99) << 10)
    elif re.fullmatch(r"gfx(?:[6-9]|1[0-9])[0-9][0-9a-f]", plain):
        arch = amd(plain, units)
    else:
        raise ValueError(f"unknown architecture {name!r}: name one as in gfx950 or sm_89")
    if not arch.is_supported:
        raise ValueError(f"Triton does not support the architecture {arch.name}")
    return arch


TARGETS = {name: named(name) for name in ("sm_90", "gfx942", "gfx1100")}  # that tests compile for
