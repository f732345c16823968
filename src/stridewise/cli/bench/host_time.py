"""What a call costs the host: its wall time on tensors too small to keep the GPU busy."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Collection

import torch

from stridewise.eager import switch
from stridewise.ops.conv.cases import BENCHMARK
from stridewise.ops.norm.cases import NormCase
from stridewise.runtime.settings import Settings

Calls = dict[str, Callable[[], object]]

_BURSTS, _CALLS = 31, 100


def _convolutions() -> Calls:
    calls: Calls = {}
    for name, layout in (("last", torch.channels_last), ("first", torch.contiguous_format)):
        x, w = (
            torch.randn(shape, device="cuda", dtype=torch.bfloat16).to(memory_format=layout)
            for shape in ((1, 64, 8, 8), (64, 64, 3, 3))
        )
        for label, bias in ((name, None), (f"{name} with bias", x.new_zeros(64))):
            calls[f"conv {label}"] = functools.partial(torch.conv2d, x, w, bias, 1, 1)
    return calls


def _norms() -> Calls:
    calls: Calls = {}
    for kind in ("batch", "group", "instance", "layer", "rms"):
        case = NormCase("", f"{kind}_norm", (2, 64, 8, 8), 8)
        x, _, *parameters = case.operands("first", "bf16", "cuda")
        for label, source in (("", x), (", recording", x.detach().requires_grad_())):
            calls[case.op + label] = functools.partial(case.forward, source, *parameters)
    return calls


def measure(families: Collection[str], ours: Settings) -> dict[str, dict[str, float]]:
    """Microseconds for stock and for us. Call it before anything is enabled, since an installed
    hook slows stock's calls too."""
    calls = _convolutions() if set(families) & {case.family for case in BENCHMARK} else {}
    calls |= _norms() if "norm" in families else {}
    times = {}
    for side, wanted in (("stock", None), ("ours", ours)):
        with switch.restoring():
            switch.switch_to(wanted)
            bursts = [[_burst(call) for call in calls.values()] for _ in range(_BURSTS)]
        times[side] = dict(
            zip(calls, map(statistics.median, zip(*bursts, strict=True)), strict=True)
        )
    return times


def _burst(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    return 1e6 * (time.perf_counter() - start) / _CALLS
