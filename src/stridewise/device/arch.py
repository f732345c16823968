"""What the planner knows about a device. `docs/cards.md` names the source of each figure."""

from __future__ import annotations

import re
from typing import NamedTuple

from stridewise.device.profile import Profile, profile_for

PLAIN = "plain"  # the generation of a card that we do not know

# For each generation, the config tables that are searched for its tiles, in order.
TABLE_SEARCH_ORDER = {
    "hopper": ("hopper",),
    "ampere": ("ampere", PLAIN),
    "cdna2": ("cdna2", "cdna", PLAIN),
    "cdna3": ("cdna3", "cdna", PLAIN),
    "cdna4": ("cdna4", "cdna", PLAIN),
    "rdna3": ("rdna3", "rdna", PLAIN),
    "rdna4": ("rdna4", "rdna", PLAIN),
    PLAIN: (PLAIN,),
    "interpreter": ("interpreter",),
}


class Arch(NamedTuple):
    """An SM is what runs a block. On AMD it is a CDNA compute unit, or an RDNA work-group
    processor (two compute units). PyTorch counts the same things, and each has four SIMDs."""

    name: str  # "sm_90", "gfx942" or "interpreter"
    platform: str  # "cuda", "hip" or "interpreter"
    generation: str  # a key of TABLE_SEARCH_ORDER
    num_sms: int
    warp_size: int  # threads in a warp
    shared_bytes: int  # shared memory (LDS) that one block may use
    profile: Profile
    registers: int = 1 << 16  # 32-bit registers in one SM
    num_xcds: int = 1  # AMD's dies: each has its own L2, and blocks go to them round-robin
    matrix: tuple[int, int, int] | None = None  # the 16-bit matrix instruction's M, N and K

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, as in 90; otherwise 0."""
        return int(self.name[3:]) if self.platform == "cuda" else 0

    @property
    def is_supported(self) -> bool:
        """Whether Triton supports the card: Turing, CDNA 1, RDNA 2 or later."""
        if self.platform == "hip":
            return not re.fullmatch(r"gfx(?:[678]..|90[02469c]|101.)", self.name)
        return self.platform != "cuda" or self.capability >= 75

    @property
    def is_known(self) -> bool:
        return self.name in _CHIPS

    @property
    def is_timed(self) -> bool:
        """Whether our kernels were timed against the vendor's, on this card or on its like."""
        return bool(self.profile.name)

    @property
    def dram_bytes_per_us(self) -> float:
        """The memory bandwidth that the GEMM and convolution cost models assume."""
        return self.profile.gemm_dram_bytes_per_sm_us * self.num_sms

    @property
    def has_tf32(self) -> bool:
        return self.capability >= 80 or self.name == "gfx942"


class _Chip(NamedTuple):
    generation: str
    num_sms: int  # a typical card's count, for planning without the card
    shared_kib: int
    register_kib: int = 256
    matrix: tuple[int, int, int] | None = None
    sms_per_xcd: int = 0


_MMA, _MFMA, _WMMA = (16, 8, 16), (16, 16, 16), (16, 16, 16)
_CHIPS = {
    "sm_75": _Chip(PLAIN, 40, 64),  # Triton leaves its tensor cores idle
    "sm_80": _Chip("ampere", 108, 163, matrix=_MMA),
    "sm_86": _Chip("ampere", 84, 99, matrix=_MMA),
    "sm_87": _Chip("ampere", 16, 163, matrix=_MMA),
    "sm_89": _Chip("ampere", 128, 99, matrix=_MMA),
    "sm_90": _Chip("hopper", 132, 227, matrix=(64, 256, 16)),
    "sm_100": _Chip("ampere", 148, 227, matrix=_MMA),
    "sm_103": _Chip("ampere", 148, 227, matrix=_MMA),
    "sm_120": _Chip("ampere", 170, 99, matrix=_MMA),
    "sm_121": _Chip("ampere", 48, 99, matrix=_MMA),
    "gfx90a": _Chip("cdna2", 104, 64, 512, _MFMA),
    "gfx942": _Chip("cdna3", 304, 64, 512, _MFMA, sms_per_xcd=38),
    "gfx950": _Chip("cdna4", 256, 160, 512, (16, 16, 32), sms_per_xcd=32),
    "gfx1030": _Chip(PLAIN, 40, 64, 512),
    "gfx1100": _Chip("rdna3", 48, 64, 768, _WMMA),
    "gfx1101": _Chip("rdna3", 30, 64, 768, _WMMA),
    "gfx1102": _Chip("rdna3", 16, 64, 512, _WMMA),
    "gfx1103": _Chip("rdna3", 6, 64, 512, _WMMA),
    "gfx1150": _Chip("rdna3", 8, 64, 512, _WMMA),
    "gfx1151": _Chip("rdna3", 20, 64, 768, _WMMA),
    "gfx1152": _Chip("rdna3", 4, 64, 512, _WMMA),
    "gfx1200": _Chip("rdna4", 16, 64, 768, _WMMA),
    "gfx1201": _Chip("rdna4", 32, 64, 768, _WMMA),
}
_UNKNOWN = _Chip(PLAIN, 32, 64)

INTERPRETER = Arch("interpreter", "interpreter", "interpreter", 1, 32, 1 << 30, profile_for("", ""))


def _card(name: str, num_sms: int, device_name: str = "") -> Arch:
    chip, platform = _CHIPS.get(name, _UNKNOWN), "cuda" if name[:3] == "sm_" else "hip"
    # A partitioned card has fewer XCDs. An SM count that fits no whole number of them is taken as
    # one XCD, which only costs L2 locality.
    is_whole = chip.sms_per_xcd and num_sms % chip.sms_per_xcd == 0
    num_xcds = num_sms // chip.sms_per_xcd if is_whole else 1
    sizes = (num_sms, 64 if re.fullmatch("gfx...", name) else 32, chip.shared_kib << 10)
    profile, registers = profile_for(name, device_name), chip.register_kib << 8
    return Arch(name, platform, chip.generation, *sizes, profile, registers, num_xcds, chip.matrix)


def nvidia(capability: int, num_sms: int, shared_bytes: int, name: str = "") -> Arch:
    """`name` is the device's, as in "NVIDIA H200". It selects the profile."""
    return _card(f"sm_{capability}", num_sms, name)._replace(shared_bytes=shared_bytes)


def amd(target: str, num_sms: int, name: str = "") -> Arch:
    """`target` may carry feature flags, as in "gfx942:sramecc+:xnack-"."""
    return _card(target.split(":")[0], num_sms, name)


def named(name: str, num_sms: int | None = None) -> Arch:
    """A typical card of an architecture. Raises `ValueError` for one that we cannot compile for."""
    plain = name.strip().lower().split(":")[0]
    if not re.fullmatch(r"sm_[1-9][0-9]{1,2}|gfx(?:[6-9]|1[0-9])[0-9][0-9a-f]", plain):
        raise ValueError(f"unknown architecture {name!r}: name one as in gfx950 or sm_89")
    arch = _card(plain, num_sms or _CHIPS.get(plain, _UNKNOWN).num_sms)
    if not arch.is_supported:
        raise ValueError(f"Triton does not support the architecture {arch.name}")
    return arch


_AMD = ("gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1151", "gfx1200", "gfx1201")
TARGETS = {name: named(name) for name in ("sm_80", "sm_86", "sm_89", "sm_90", *_AMD)}
