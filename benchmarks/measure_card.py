"""Measures the peak rates of the card that is here, and writes them to its profile.

    python benchmarks/measure_card.py h200

A file that exists keeps its other figures. `docs/cards.md` says how to measure those.
"""

from __future__ import annotations

import json

import torch
import typer
from json_text import write_json

from stridewise.device.profile import FOLDER
from stridewise.runtime.handle import arch_of
from stridewise.runtime.tuning.timing import Stopwatch

_SIDE = 8192
_COPY_BYTES = 1 << 30  # many times any L2 cache


def main(card: str) -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    a, b, product = torch.randn(3, _SIDE, _SIDE, dtype=torch.bfloat16, device=device)
    source, target = torch.zeros(2, _COPY_BYTES // 4, device=device)
    runs = [lambda: torch.mm(a, b, out=product), lambda: target.copy_(source)]
    for run in runs:
        run()
    product_us, copy_us = Stopwatch(device).medians(runs, 15)

    arch, path = arch_of(device.index), FOLDER / f"{card}.json"
    figures = {
        "architecture": arch.name,
        "device_name": torch.cuda.get_device_name(device),
        "is_default": False,
    }
    known = json.loads(path.read_bytes()) if path.exists() else figures
    if known["device_name"] != figures["device_name"]:
        raise typer.BadParameter(f"{path.name} is the profile of the {known['device_name']}")
    measured = {
        "peak_half_flops_per_us": float(f"{2 * _SIDE**3 / product_us:.3g}"),
        "peak_dram_bytes_per_us": float(f"{2 * _COPY_BYTES / copy_us:.3g}"),
    }
    write_json(path, known | measured)
    print(f"wrote {measured} to {path}")


if __name__ == "__main__":
    typer.run(main)
