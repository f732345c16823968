"""What was measured on each timed card: one file in `profiles/`, as `docs/cards.md` describes."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypedDict

FOLDER = Path(__file__).with_name("profiles")
REFERENCE = "h100"  # an untimed card borrows its rates, of which only the ratios then matter

Table = dict[str, list[dict[str, object]]]  # of tiles: see `ops/common/tiles.py`


@dataclass(frozen=True, eq=False, kw_only=True)  # compared by identity, so that hashing is cheap
class Profile:
    """Every rate is per microsecond: for one SM if its name says so, and else for the card."""

    name: str  # the file's stem; empty for an untimed card
    architecture: str
    device_name: str  # as the driver gives it
    is_default: bool  # whether it also serves the architecture's cards that have no profile
    peak_half_flops_per_us: float  # these two give the floors that the benchmark reports
    peak_dram_bytes_per_us: float
    gemm_flops_per_sm_us: dict[str, float]  # by precision; GEMMs include implicit ones
    gemm_dram_bytes_per_sm_us: float
    gemm_cache_bytes_per_sm_us: float
    attention_flops_per_sm_us: float
    stream_dram_bytes_per_sm_us: float  # reductions, norms and layout ops stream their operands
    stream_cache_bytes_per_sm_us: float
    cached_bytes_per_sm: int  # what stays in L2 from one pass to the next
    dram_latency_us: float
    cache_latency_us: float
    stream_launch_us: float
    repack_launch_us: float
    split_k_launch_us: float  # of the kernel that adds up the partial sums
    cublas_misaligned_flops_per_us: dict[str, float]  # by the bytes in the narrowest access
    # The GEMM family's own memory rate, on a card where convolutions' costs were not fitted to it.
    product_dram_bytes_per_sm_us: float | None = None
    max_short_attention_volume: float = 0  # see `ops/attention/policy.py`
    cublas_rates: dict[str, dict[str, float]] = field(default_factory=dict)  # by the kind of GEMM
    tiles: dict[str, Table] = field(default_factory=dict)  # by family; they override `configs.json`


class _File(TypedDict, total=False):
    """The keys that say which cards a file serves. Its others are fields of `Profile` too."""

    architecture: str
    device_name: str
    is_default: bool


@functools.cache
def _files() -> dict[str, _File]:
    return {path.stem: json.loads(path.read_bytes()) for path in sorted(FOLDER.glob("*.json"))}


@functools.cache
def profile_for(architecture: str, device_name: str) -> Profile:
    """The card's own profile, or else its architecture's default, or else an untimed one. Each of
    these takes the figures that its file leaves out from the next."""
    if device_name:
        base = profile_for(architecture, "")
    else:
        # The reference's file has every field, and not only those that `_File` lists.
        reference = Profile(name="", **_files()[REFERENCE])  # type: ignore[call-arg]
        base = replace(
            reference,
            cublas_misaligned_flops_per_us={},
            cublas_rates={},
            max_short_attention_volume=0,
            tiles={},
        )
    for name, figures in _files().items():
        serves = figures["device_name"] == device_name if device_name else figures.get("is_default")
        if serves and figures["architecture"] == architecture and name != base.name:
            return replace(base, name=name, **figures)
    return base
