"""Measures what a process waits for before it runs at full speed, and prints it as JSON.

    python benchmarks/startup.py vae_decoder --layout first

Point STRIDEWISE_CACHE_DIR and TRITON_CACHE_DIR at empty folders for a cold start, and run it again
for a warm one.
"""

from __future__ import annotations

import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import typer
from torch import Tensor

import stridewise
from stridewise.cli.bench.workloads import LATENT_CHANNELS, vae_decoder
from stridewise.runtime.dispatch import planner
from stridewise.runtime.handle import handle_for
from stridewise.runtime.tuning.timing import wall_seconds

# An eighth of image sizes in common use: squares, SDXL's training sizes, and video frames.
LATENTS = [(side, side) for side in (64, 80, 96, 112, 144)]
LATENTS += [(64, 96), (96, 64), (112, 144), (144, 112), (104, 152), (152, 104), (96, 168)]
LATENTS += [(168, 96), (80, 192), (192, 80), (72, 128), (60, 80), (60, 104), (90, 160), (135, 240)]


def _workload(name: str, layout: torch.memory_format) -> Callable[..., object]:
    if name == "vae_decoder":
        decoder: Any = vae_decoder().requires_grad_(False)
        decoder = decoder.to("cuda", torch.bfloat16, memory_format=layout)

        def decode(size: tuple[int, int] = (128, 128)) -> object:
            latent = torch.randn(1, LATENT_CHANNELS, *size, device="cuda", dtype=torch.bfloat16)
            return decoder(latent.to(memory_format=layout))

        return decode
    import torchvision

    model = getattr(torchvision.models, name)().to("cuda", memory_format=layout)
    images = torch.randn(128, 3, 224, 224, device="cuda").to(memory_format=layout)

    def train() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            logits: Tensor = model(images)
        logits.float().square().mean().backward()

    return train


def _further_sizes(decode: Callable[..., object]) -> dict[str, float]:
    """Compiling, and the median planning of those problems that needed no new kernel."""
    handle, solve = handle_for(), planner.solve
    seconds, kernels = handle.compile_seconds, len(handle.kernels)
    planning: dict[str, list[float]] = defaultdict(list)  # by family
    stalls: list[float] = []

    def timed(*arguments: Any) -> Any:
        known, start = len(handle.checked), time.perf_counter()
        plan = solve(*arguments)
        took = time.perf_counter() - start
        (planning[arguments[1].name] if len(handle.checked) == known else stalls).append(took)
        return plan

    planner.solve = timed  # type: ignore[assignment]
    try:
        for size in LATENTS:
            decode(size)
    finally:
        planner.solve = solve
    return {
        "further_kernels": len(handle.kernels) - kernels,
        "further_compile_s": handle.compile_seconds - seconds,
        "further_compile_and_check_s": sum(stalls),
        **{f"{name}_planning_us": 1e6 * statistics.median(t) for name, t in planning.items()},
    }


def main(model: str, layout: str = "first", backend: str = "auto", sizes: bool = False) -> None:
    """MODEL is vae_decoder or one of torchvision's. --sizes then decodes 20 further sizes."""
    step = _workload(model, torch.channels_last if layout == "last" else torch.contiguous_format)
    start = time.perf_counter()
    stridewise.enable(backend=backend)
    first = time.perf_counter() - start + wall_seconds(step)
    report = {
        "model": model,
        "layout": layout,
        "first_step_s": first,
        "steady_step_s": statistics.median(wall_seconds(step) for _ in range(3)),
        "kernels": len(handle_for().kernels),
        "compile_s": handle_for().compile_seconds,
    }
    print(json.dumps(report | (_further_sizes(step) if sizes else {})))


if __name__ == "__main__":
    typer.run(main)
