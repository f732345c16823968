"""Times GPU work by the benchmark's method."""

from __future__ import annotations

import statistics
import time
import timeit
from collections.abc import Callable, Sequence

import torch

from stridewise.core import torch_api
from stridewise.runtime import settings

_FLUSH_BYTES = 256 << 20
_CYCLES_PER_US = 2000  # at or above the clock of any current card
_MAX_DOUBLINGS = 4  # of the sleep. A run that waits for the GPU outlasts any sleep.


def wall_seconds(step: Callable[[], object]) -> float:
    """The wall time of a step, from an idle GPU until the GPU is idle again."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


class Stopwatch:
    """Device time between events, with a cold L2 and the host's work hidden behind a GPU sleep."""

    def __init__(self, device: torch.device, sleep_us: int = 1500) -> None:
        on_gpu = device.type == "cuda"
        self._flush = torch.zeros(_FLUSH_BYTES // 4 * on_gpu, dtype=torch.float32, device=device)
        self._cycles = sleep_us * _CYCLES_PER_US

    def medians(self, runs: Sequence[Callable[[], object]], repeats: int) -> list[float]:
        """The median microseconds of each of `runs`, which take turns."""
        if not self._flush.is_cuda:  # the interpreter
            return [1e6 * timeit.timeit(run, number=1) for run in runs]
        events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        doublings = 0
        with torch.cuda.device(self._flush.device):
            while len(events) < repeats * len(runs):
                start, end = self._queue(runs[len(events) % len(runs)], self._cycles << doublings)
                if doublings < _MAX_DOUBLINGS and start.query():  # the host outlasted the sleep
                    doublings += 1
                else:
                    events.append((start, end))
            events[-1][1].synchronize()
        times = [1000 * start.elapsed_time(end) for start, end in events]
        return [statistics.median(times[i :: len(runs)]) for i in range(len(runs))]

    def _queue(
        self, run: Callable[[], object], cycles: int
    ) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with settings.passing_on():
            self._flush.max()
        torch_api.gpu_sleep(cycles)
        start.record()
        run()
        end.record()
        return start, end
