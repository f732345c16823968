"""What a call costs the host: its wall time on tensors too small to keep the GPU busy."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Collection

import torch
import torch.nn.functional as F

from stridewise.cli.bench.worker import Worker
from stridewise.eager import switch
from stridewise.ops.conv.cases import BENCHMARK
from stridewise.ops.norm.cases import NormCase
from stridewise.runtime.settings import Settings

Calls = dict[str, Callable[[], object]]

PASSED_ON = "sum, passed on by auto"

_ROUNDS = 9
_WARM_UP, _CALLS = 20, 200  # in each round


def _random(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def _convolutions(device: str) -> Calls:
    calls: Calls = {}
    for name, layout in (("last", torch.channels_last), ("first", torch.contiguous_format)):
        x, w = (
            _random(device, *shape).to(memory_format=layout)
            for shape in ((1, 64, 8, 8), (64, 64, 3, 3))
        )
        for label, bias in ((name, None), (f"{name} with bias", x.new_zeros(64))):
            calls[f"conv {label}"] = functools.partial(torch.conv2d, x, w, bias, 1, 1)
    return calls


def _products(device: str) -> Calls:
    x, w, bias = _random(device, 64, 64), _random(device, 64, 64), _random(device, 64)
    return {
        "mm": functools.partial(torch.mm, x, w),
        "linear with bias": functools.partial(F.linear, x, w, bias),
    }


def _norms(device: str) -> Calls:
    calls: Calls = {}
    for kind in ("batch", "group", "instance", "layer", "rms"):
        case = NormCase("", f"{kind}_norm", (2, 64, 8, 8), 8)
        x, _, *parameters = case.operands("first", "bf16", device)
        for label, source in (("", x), (", recording", x.detach().requires_grad_())):
            calls[case.op + label] = functools.partial(case.forward, source, *parameters)
    return calls


def calls_of(families: Collection[str], device: str) -> Calls:
    calls = _convolutions(device) if any(case.family in families for case in BENCHMARK) else {}
    calls |= _products(device) if "gemm" in families else {}
    calls |= _norms(device) if "norm" in families else {}
    return calls | {PASSED_ON: functools.partial(torch.sum, _random(device, 64, 64), 1)}


class _Side:
    def __init__(self, families: Collection[str], ours: Settings | None, device: str) -> None:
        self._calls, self._ours, self._device = calls_of(families, device), ours, device

    def names(self) -> list[str]:
        return list(self._calls)

    def microseconds(self, name: str) -> float:
        if self._ours is not None:
            switch.switch_to(Settings("auto") if name == PASSED_ON else self._ours)
        call = self._calls[name]
        for _ in range(_WARM_UP):
            call()
        self._wait()
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        seconds = time.perf_counter() - start
        self._wait()
        return 1e6 * seconds / _CALLS

    def _wait(self) -> None:
        torch.get_device_module(self._device).synchronize()


def measure(
    families: Collection[str], ours: Settings, device: str = "cuda"
) -> dict[str, dict[str, float]]:
    """Microseconds for stock and for us. The best round counts, since noise only adds time."""
    with (
        Worker(_Side, families, None, device) as stock_side,
        Worker(_Side, families, ours, device) as our_side,
    ):
        sides, names = {"stock": stock_side, "ours": our_side}, stock_side.call(_Side.names)
        our_side.call(_Side.names)  # its start is not to disturb stock's first round
        best = {label: dict.fromkeys(names, float("inf")) for label in sides}
        for name in names * _ROUNDS:
            for label, side in sides.items():
                best[label][name] = min(best[label][name], side.call(_Side.microseconds, name))
    return best
